#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

// Errors and notices carry the options that they mention as data, so that each front end can spell them as its own
// users write them.

namespace whelp {

struct OptionMention {
  /// The name alone, a switch that is on or off, or the option with a value. A token is a value that needs no quotes:
  /// a number, or a placeholder such as FILE.
  enum class Form : uint8_t { name, on, off, text, token };

  /// With underscores, as in "batch_size".
  std::string name;
  Form form = Form::name;
  std::string value;

  bool operator==(const OptionMention&) const = default;
};

struct CommandMention {
  /// As in "export".
  std::string name;
  /// Its first argument, or empty.
  std::string path;
  std::vector<OptionMention> options;

  bool operator==(const CommandMention&) const = default;
};

/// What each front end has words of its own for.
enum class Term : uint8_t {
  data,          ///< the argument that names the data
  data_sources,  ///< what that argument takes
  invocation,    ///< one use of whelp: a command, or a call
};

using Mention = std::variant<OptionMention, CommandMention, Term>;

class Notice;

/// A message or a part of one. Its mentions are kept apart from its text, so no text can pass for one.
class Phrase {
 public:
  /// A mention, and where text() spells it.
  struct Span {
    size_t offset = 0;
    size_t size = 0;
    Mention mention;

    bool operator==(const Span&) const = default;
  };

  Phrase() = default;
  Phrase(std::string text) : text_(std::move(text)) {}
  Phrase(std::string_view text) : text_(text) {}
  Phrase(const char* text) : text_(text) {}
  Phrase(const Notice& notice);
  Phrase(Mention mention, std::string text) : text_(std::move(text)), spans_{{0, text_.size(), std::move(mention)}} {}

  /// With each mention spelled plainly, as in `lora = 16`.
  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }
  [[nodiscard]] bool empty() const { return text_.empty(); }

  /// The text, with each mention as `spell` gives it, which takes each of the three kinds.
  template <typename Spell>
  [[nodiscard]] std::string spelled(Spell spell) const {
    std::string result;
    size_t done = 0;
    for (const Span& span : spans_) {
      result.append(text_, done, span.offset - done).append(std::visit(spell, span.mention));
      done = span.offset + span.size;
    }
    return result.append(text_, done);
  }

  Phrase& operator+=(Phrase more) {
    for (Span& span : more.spans_) spans_.push_back({text_.size() + span.offset, span.size, std::move(span.mention)});
    text_ += more.text_;
    return *this;
  }
  friend Phrase operator+(Phrase first, Phrase second) {
    first += std::move(second);
    return first;
  }
  bool operator==(const Phrase&) const = default;

 private:
  std::string text_;
  std::vector<Span> spans_;
};

/// What a NoticeCallback is given: a view of a phrase's text, and the phrase for a callback that spells its mentions.
class Notice : public std::string_view {
 public:
  Notice(Phrase message) : Notice(std::make_shared<const Phrase>(std::move(message))) {}
  Notice(std::string text) : Notice(Phrase(std::move(text))) {}
  Notice(std::string_view text) : Notice(Phrase(text)) {}
  Notice(const char* text) : Notice(Phrase(text)) {}

  [[nodiscard]] const Phrase& message() const { return *message_; }

 private:
  explicit Notice(std::shared_ptr<const Phrase> message)
      : std::string_view(message->text()), message_(std::move(message)) {}

  std::shared_ptr<const Phrase> message_;
};

inline Phrase::Phrase(const Notice& notice) : Phrase(notice.message()) {}

}  // namespace whelp
