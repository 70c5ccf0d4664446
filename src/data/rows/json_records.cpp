#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "data/rows/records.h"
#include "data/rows/rows.h"
#include "io/json.h"

namespace whelp {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

/// Finds where an object ends. Whether it is valid is for the parser to say.
class ObjectScanner {
 public:
  /// How much of the text belongs to the object. It stops early at a problem.
  size_t scan(std::string_view text) {
    for (size_t at = 0; at < text.size(); ++at) {
      const char byte = text[at];
      if (in_string_) {
        if (byte == '\n') problem_ = "a string is not closed on its line (a line end inside one is written \\n)";
        in_string_ = escaped_ || byte != '"';
        escaped_ = !escaped_ && byte == '\\';
      } else if (byte == '"') {
        in_string_ = true;
      } else if (byte == '{' || byte == '[') {
        if (++depth_ > kMaxJsonDepth) problem_ = "it is not closed, or is nested too deeply";
      } else if (byte == '}' || byte == ']') {
        if (--depth_ == 0) return at + 1;
      } else if (byte == '\n') {
        ++line_ends_;
      }
      if (problem_ != nullptr) return at;
    }
    return text.size();
  }

  [[nodiscard]] bool is_open() const { return depth_ > 0; }
  [[nodiscard]] const char* problem() const { return problem_; }
  [[nodiscard]] int64_t line_ends() const { return line_ends_; }

 private:
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  int64_t line_ends_ = 0;
  const char* problem_ = nullptr;
};

class JsonSplitter : public RecordSplitter {
 public:
  JsonSplitter(const Input& input, RecordCallback on_record) : input_(input), on_record_(std::move(on_record)) {}

  void push(std::string_view text) override {
    while (!text.empty()) text.remove_prefix(object_.is_open() || text[0] == '{' ? take_object(text) : skip(text));
  }

  void finish() override {
    if (object_.is_open()) refuse_here("the row is not closed when the file ends");
    if (in_array_) refuse_here("the array is not closed when the file ends");
  }

 private:
  [[noreturn]] void refuse_here(std::string_view cause) const {
    refuse("{}, line {}: not valid JSON: {}; mend it, or give {} to read the file as plain text", input_.name, line_,
           cause, option("format", "text"));
  }

  size_t take_object(std::string_view text) {
    const size_t taken = object_.scan(text);
    if (object_.problem() != nullptr) refuse_here(object_.problem());
    json_.append(text.substr(0, taken));
    if (json_.size() > kMaxRowBytes) {
      refuse("{}, line {}: the row is over {} MiB; {}", input_.name, line_, kMaxRowBytes >> 20, accepted_rows());
    }
    if (!object_.is_open()) {
      on_record_({&input_, line_, std::exchange(json_, {})});
      line_ += std::exchange(object_, {}).line_ends();
    }
    return taken;
  }

  /// What lies between rows. Files that were joined may each have brought an array, or a byte-order mark.
  size_t skip(std::string_view text) {
    constexpr std::string_view kPassed = " \t\r,\xef\xbb\xbf";
    if (text[0] == '\n') {
      ++line_;
    } else if (text[0] == (in_array_ ? ']' : '[')) {
      in_array_ = !in_array_;
    } else if (kPassed.find(text[0]) == std::string_view::npos) {
      refuse("{}, line {}: {} is not a row, which is a JSON object; {}. For plain text give {}", input_.name, line_,
             quote(text.substr(0, text.find('\n')), 40), accepted_rows(), option("format", "text"));
    }
    return 1;
  }

  const Input& input_;
  RecordCallback on_record_;
  ObjectScanner object_;
  std::string json_;
  int64_t line_ = 1;
  bool in_array_ = false;
};

std::string_view after_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpace), text.size()));
}

}  // namespace

std::unique_ptr<RecordSplitter> json_splitter(const Input& input, RecordCallback on_record) {
  return std::make_unique<JsonSplitter>(input, std::move(on_record));
}

bool starts_like_json(std::string_view start) {
  start = after_space(start);
  if (start.starts_with('[')) start = after_space(start.substr(1));
  if (!start.starts_with('{') || !after_space(start.substr(1)).starts_with('"')) return false;
  ObjectScanner object;
  const size_t length = object.scan(start);
  if (object.problem() != nullptr) return false;
  if (object.is_open()) return true;
  const std::string_view rest = after_space(start.substr(length));
  return is_json(start.substr(0, length)) && (rest.empty() || rest.find_first_of("{,]") == 0);
}

}  // namespace whelp
