#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "io/messages.h"
#include "text/jinja/limits.h"
#include "text/jinja/text.h"
#include "text/unicode/utf8.h"

namespace whelp::jinja {
namespace {

using Kind = Token::Kind;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_word(char letter) {
  return is_digit(letter) || letter == '_' || ((letter | 32) >= 'a' && (letter | 32) <= 'z');
}

/// Every line ends in "\n", but for the last, which ends in nothing.
std::string with_plain_line_ends(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Token> run() && {
    while (read_data(next_tag())) {
      const char opening = rest_[1];
      take(at(2) == '-' || at(2) == '+' ? 3 : 2);
      if (opening == '#') {
        skip_comment();
      } else if (const size_t length = opening == '%' ? length_of_word_tag(rest_, "raw") : 0) {
        read_raw(length);
      } else {
        read_tag(opening == '%');
      }
    }
    add(Kind::end, {});
    return std::move(tokens_);
  }

 private:
  [[nodiscard]] char at(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }
  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }
  void skip_space() { take(rest_.size() - stripped(rest_, Side::left).size()); }
  void add(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  [[nodiscard]] size_t next_tag() const {
    size_t start = rest_.find('{');
    while (start != std::string::npos && at(start + 1) != '{' && at(start + 1) != '%' && at(start + 1) != '#') {
      start = rest_.find('{', start + 1);
    }
    return start;
  }

  /// Reads up to the tag that starts there, and tells whether there is one.
  bool read_data(size_t tag) {
    const bool starts_line = rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view data = take(tag);
    if (at(2) == '-') {
      data = stripped(data, Side::right);
    } else if (!rest_.empty() && at(1) != '{' && at(2) != '+') {
      const size_t last_line = data.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && stripped(data.substr(last_line)).empty()) data = data.substr(0, last_line);
    }
    if (!data.empty()) add(Kind::data, data);
    return !rest_.empty();
  }

  /// `sign` is the character before the end of a block or comment.
  void trim_after(char sign) {
    if (sign == '-') skip_space();
    if (sign != '+') accept("\n");
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == std::string::npos) refuse("a comment is never closed");
    const char sign = end > 0 ? rest_[end - 1] : ' ';
    take(end + 2);
    trim_after(sign);
  }

  /// Of the rest of a tag that holds only this word; 0 for any other.
  static size_t length_of_word_tag(std::string_view text, std::string_view word) {
    std::string_view rest = stripped(text, Side::left);
    if (!rest.starts_with(word)) return 0;
    rest = stripped(rest.substr(word.size()), Side::left);
    if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
    return rest.starts_with("%}") ? text.size() - rest.size() + 2 : 0;
  }

  void read_raw(size_t opening) {
    if (take(opening).ends_with("-%}")) skip_space();
    for (size_t tag = rest_.find("{%"); tag != std::string::npos; tag = rest_.find("{%", tag + 2)) {
      const size_t start = at(tag + 2) == '-' || at(tag + 2) == '+' ? 3 : 2;
      if (const size_t length = length_of_word_tag(rest_.substr(tag + start), "endraw")) {
        read_data(tag);
        const std::string_view closing = take(start + length);
        return trim_after(closing[closing.size() - 3]);
      }
    }
    refuse("'raw' is never closed");
  }

  void read_tag(bool is_block) {
    add(is_block ? Kind::begin_block : Kind::begin_print, {});
    const int first_line = line_;
    for (int braces = 0;;) {
      skip_space();
      if (rest_.empty()) {
        line_ = first_line;
        refuse("a tag is never closed");
      }
      const char sign = at(0);
      const size_t signs = sign == '-' || (is_block && sign == '+') ? 1 : 0;
      if (braces <= 0 && rest_.substr(signs).starts_with(is_block ? "%}" : "}}")) {
        add(Kind::end_tag, take(signs + 2));
        if (is_block || signs > 0) trim_after(sign);
        return;
      }
      braces += sign == '{' ? 1 : (sign == '}' ? -1 : 0);
      read_token();
    }
  }

  void read_token() {
    if (at(0) == '\'' || at(0) == '"') return read_string();
    if (is_digit(at(0))) return read_number();
    size_t length = 0;
    while (is_word(at(length))) ++length;
    if (length > 0) return add(Kind::name, take(length));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(pair)) return add(Kind::symbol, pair);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(at(0)) == std::string::npos) {
      refuse("unexpected {}", quote(pop_character(rest_)));
    }
    add(Kind::symbol, take(1));
  }

  void read_number() {
    const auto after_digits = [&](size_t offset) {
      while (is_digit(at(offset)) || (at(offset) == '_' && is_digit(at(offset + 1)))) ++offset;
      return offset;
    };
    size_t length = after_digits(0);
    const bool is_index = tokens_.back().kind == Kind::symbol && tokens_.back().text == ".";
    if (!is_index && at(length) == '.' && is_digit(at(length + 1))) length = after_digits(length + 1);
    const size_t exponent = length + (at(length + 1) == '-' || at(length + 1) == '+' ? 2 : 1);
    if (!is_index && (at(length) | 32) == 'e' && is_digit(at(exponent))) length = after_digits(exponent);
    add(Kind::number, take(length));
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const std::string_view closing = take(1);
    const int first_line = line_;
    std::string text;
    while (!accept(closing)) {
      if (rest_.empty()) {
        line_ = first_line;
        refuse("a string is never closed");
      }
      if (accept("\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    add(Kind::string, text);
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kSpelled = "abfnrtv\\'\"";
    constexpr std::string_view kMeant = "\a\b\f\n\r\t\v\\'\"";
    const char letter = at(0);
    if (const size_t index = kSpelled.find(letter); index != std::string::npos) {
      text += kMeant[index];
      take(1);
    } else if (letter == 'x' || letter == 'u' || letter == 'U' || letter == 'N') {
      const size_t wanted = letter == 'x' ? 2 : (letter == 'u' ? 4 : 8);
      const std::string_view digits = take(1 + wanted).substr(1);
      uint32_t code = 0;
      const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr;
      if (end != digits.data() + wanted || code > 0x10ffff || code >> 11 == 0xd800 >> 11) {
        refuse("the escape '\\{}' before {} is not supported", letter, quote(digits));
      }
      append_utf8(text, code);
    } else if (letter >= '0' && letter <= '7') {
      uint32_t code = 0;
      for (int i = 0; i < 3 && at(0) >= '0' && at(0) <= '7'; ++i) code = 8 * code + (take(1)[0] - '0');
      append_utf8(text, code);
    } else if (!accept("\n")) {
      text += '\\';
    }
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  if (source.size() > kMaxTemplateBytes) refuse("it has more than {} bytes", kMaxTemplateBytes);
  if (const auto offset = find_invalid_utf8(source)) {
    line += static_cast<int>(std::ranges::count(source.substr(0, *offset), '\n'));
    refuse("byte {} is not UTF-8", *offset);
  }
  const std::string text = with_plain_line_ends(source);
  return Lexer(text, line).run();
}

}  // namespace whelp::jinja
