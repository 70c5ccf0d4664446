#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace whelp::jinja {

/// Bytes that came from the caller's data, which numbers its origins as it likes.
struct Mark {
  size_t begin;
  size_t end;
  size_t origin;
};

/// A string that remembers where its parts came from, through whatever a template does to it.
class Text {
 public:
  Text() = default;
  explicit Text(std::string bytes);
  Text(std::string bytes, size_t origin);

  [[nodiscard]] std::string_view view() const { return bytes_; }
  [[nodiscard]] size_t size() const { return bytes_.size(); }
  /// In order, and none is empty.
  [[nodiscard]] const std::vector<Mark>& marks() const { return marks_; }

  void append(std::string_view bytes);
  void append(const Text& other) { append(other, other.view()); }
  /// `part` lies within the view of `other`.
  void append(const Text& other, std::string_view part);
  /// Appends `bytes` in place of that part, whose origin they take.
  void append_for(const Text& other, std::string_view part, std::string_view bytes);
  [[nodiscard]] Text part(std::string_view part) const;

  [[nodiscard]] std::string take() && { return std::move(bytes_); }

 private:
  void add_mark(Mark mark);
  [[nodiscard]] std::vector<Mark>::const_iterator first_mark_from(size_t offset) const;

  std::string bytes_;
  std::vector<Mark> marks_;
};

/// Removes the first character from a text that is not empty. A byte that is not UTF-8 counts as one.
std::string_view pop_character(std::string_view& text);
/// U+FFFD for such a byte.
char32_t code_point_of(std::string_view character);
size_t count_characters(std::string_view text);
/// As Python has it.
bool is_space(char32_t code_point);

enum class Side { left, right, both };
std::string_view stripped(std::string_view text, Side side = Side::both);
std::string_view stripped(std::string_view text, Side side, std::string_view characters);

/// Python's `title` starts a word after whatever is not a letter, and Jinja's after spaces, hyphens and brackets.
enum class Case { lower, upper, capitalized, python_title, jinja_title };
Text in_case(const Text& text, Case wanted);

Text html_escaped(const Text& text);

}  // namespace whelp::jinja
