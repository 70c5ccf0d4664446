#include "text/bpe/oniguruma.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <utility>

#include "core/error.h"
#include "io/ascii.h"
#include "io/messages.h"
#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

constexpr int kMaxDepth = 64;
constexpr size_t kMaxNeighboursBytes = 1 << 16;
constexpr int kUnbounded = 1 << 30;

struct NamedClass {
  /// Of its escape, if it has one.
  char letter;
  std::string_view name;
  std::string_view members;
};
constexpr std::string_view kWordMembers = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
// clang-format off
constexpr auto kNamedClasses = std::to_array<NamedClass>({
    {'w', "word", kWordMembers}, {'s', "space", R"(\p{White_Space})"}, {'d', "digit", R"(\p{Nd})"},
    {'h', "xdigit", "0-9A-Fa-f"}, {0, "alpha", R"(\p{Alphabetic})"}, {0, "alnum", R"(\p{Alphabetic}\p{Nd})"},
    {0, "upper", R"(\p{Uppercase})"}, {0, "lower", R"(\p{Lowercase})"}, {0, "blank", R"(\p{Zs}\t)"},
    {0, "cntrl", R"(\p{Cc})"}, {0, "punct", R"(\p{P})"}, {0, "letter", R"(\p{L})"}, {0, "mark", R"(\p{M})"},
    {0, "number", R"(\p{N})"}, {0, "punctuation", R"(\p{P})"}, {0, "symbol", R"(\p{S})"}});
/// The properties with long names that are not scripts, and that both know.
constexpr auto kBinaryProperties = std::to_array<std::string_view>({
    "any", "ascii", "alphabetic", "uppercase", "lowercase", "white_space", "ideographic", "emoji", "emoji_presentation",
    "extended_pictographic"});
// clang-format on

std::string literal(char32_t code_point) { return fmt::format(R"(\x{{{:x}}})", uint32_t{code_point}); }

/// A part of a pattern, with the sets of Glushkov's construction. A set is a row of "|X", where X matches a character.
struct Part {
  std::string pattern;
  /// What an attempt may read first, and last.
  std::string first;
  std::string last;
  /// What is sure to be a whole match.
  std::string whole;
  bool may_be_empty = true;
  /// It can be empty wherever it stands.
  bool is_optional = true;
};

class Translator {
 public:
  explicit Translator(std::string_view regex) : rest_(regex) {}

  TranslatedPattern translate() && {
    Part all = alternatives({});
    if (!rest_.empty()) refuse("a parenthesis closes nothing");
    if (!is_local_ || all.may_be_empty) return {std::move(all.pattern)};
    return {std::move(all.pattern), "(*FAIL)" + neighbours_, "(*FAIL)" + all.whole};
  }

 private:
  struct Mode {
    bool ignores_case = false;
    bool dot_is_any = false;
    int depth = 0;
  };

  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  char32_t take_character() {
    if (rest_.empty()) refuse("it ends too soon");
    const auto [code_point, length] = first_character(rest_);
    rest_.remove_prefix(length);
    return code_point;
  }

  std::string_view take_until(std::string_view end) {
    const std::string_view text = rest_.substr(0, rest_.find(end));
    rest_.remove_prefix(text.size());
    if (!take(end)) refuse("{} is missing", quote(end));
    return text;
  }

  std::optional<int> take_number(int base = 10, size_t most_digits = 8) {
    int number = 0;
    const std::string_view digits = rest_.substr(0, rest_.starts_with('-') ? 0 : most_digits);
    const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    if (parsed.ec != std::errc{}) return std::nullopt;
    rest_.remove_prefix(parsed.ptr - rest_.data());
    return number;
  }

  [[noreturn]] static void refuse_at(std::string_view text) { refuse("it cannot read {}", quote(text, 12)); }

  void note_neighbours(const Part& left, const Part& right) {
    if (left.last.empty() || right.first.empty() || !is_local_) return;
    neighbours_ += fmt::format("|(?:{})(?:{})", left.last.substr(1), right.first.substr(1));
    is_local_ = neighbours_.size() <= kMaxNeighboursBytes;
  }

  // NOLINTBEGIN(misc-no-recursion): kMaxDepth deep at most
  Part alternatives(Mode mode) {
    if (++mode.depth > kMaxDepth) refuse("it is nested over {} deep", kMaxDepth);
    Part any = sequence(mode);
    while (take("|")) {
      const Part next = sequence(mode);
      any = {any.pattern + '|' + next.pattern,
             any.first + next.first,
             any.last + next.last,
             any.whole + next.whole,
             any.may_be_empty || next.may_be_empty,
             any.is_optional || next.is_optional};
    }
    return any;
  }

  Part sequence(Mode mode) {
    Part all;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      const Part next = repeated(item(mode));
      note_neighbours(all, next);
      all = {all.pattern + next.pattern,
             all.first + (all.may_be_empty ? next.first : ""),
             next.last + (next.may_be_empty ? all.last : ""),
             (next.is_optional ? all.whole : "") + (all.is_optional ? next.whole : ""),
             all.may_be_empty && next.may_be_empty,
             all.is_optional && next.is_optional};
    }
    return all;
  }

  struct Repeat {
    int least;
    int most;
    /// "?" for lazy, "+" for possessive.
    std::string_view manner;
  };

  std::optional<Repeat> take_repeat() {
    const auto manner = [&] { return take("?") ? "?" : (take("+") ? "+" : ""); };
    if (take("?")) return Repeat{0, 1, manner()};
    if (take("*")) return Repeat{0, kUnbounded, manner()};
    if (take("+")) return Repeat{1, kUnbounded, manner()};
    const std::string_view start = rest_;
    if (take("{")) {
      const std::optional<int> least = take_number();
      const bool is_range = take(",");
      const std::optional<int> most = is_range ? take_number() : least;
      // Any other sign after the braces is a repeat of its own.
      if ((least || most) && take("}")) {
        return Repeat{least.value_or(0), most.value_or(kUnbounded), is_range && take("?") ? "?" : ""};
      }
    }
    rest_ = start;
    return std::nullopt;
  }

  Part repeated(Part part) {
    for (bool is_first = true; const std::optional<Repeat> repeat = take_repeat(); is_first = false) {
      const auto [least, most, manner] = *repeat;
      if (least > 1 && part.may_be_empty) refuse("it asks for {} copies of what may be empty", least);
      part.pattern = fmt::format("{}{{{},{}}}{}", is_first ? part.pattern : "(?:" + part.pattern + ")", least,
                                 most == kUnbounded ? "" : std::to_string(most), manner);
      if (most > 1) note_neighbours(part, part);
      if (least > 1 || most == 0 || manner == "+") part.whole.clear();
      part.may_be_empty = part.may_be_empty || least == 0;
      part.is_optional = (part.is_optional || least == 0) && manner != "+";
    }
    return part;
  }

  static Part one_of(const std::string& characters, Mode mode) {
    // Where case is ignored, the two differ on these.
    for (const char* cased : {"{lu}", "{ll}", "{lt}", "case}", "&&"}) {
      if (mode.ignores_case && characters.find(cased) != std::string::npos) {
        refuse("it ignores case in a class that names a case or has '&&'");
      }
    }
    const std::string set = mode.ignores_case ? "|(?i:" + characters + ")" : "|" + characters;
    return {characters, set, set, set, false, false};
  }

  /// Before an end, a cut would change what it says.
  static Part end_anchor(std::string pattern) {
    return {.pattern = std::move(pattern), .first = "|(?s:.)", .is_optional = false};
  }

  /// What depends on the text before it allows no cut at all.
  Part looking_back(std::string pattern) {
    is_local_ = false;
    return {std::move(pattern)};
  }

  Part item(Mode mode) {
    if (take("(")) return group(mode);
    if (take("[")) return one_of(bracket(mode.depth), mode);
    if (take(".")) return one_of(mode.dot_is_any ? R"(\p{Any})" : R"([^\n])", mode);
    if (take("$")) return end_anchor("(?m:$)");
    if (take("^")) return looking_back("(?m:^)");
    const std::string_view start = rest_;
    if (take_repeat()) refuse_at(start);
    if (!take("\\")) return one_of(literal(take_character()), mode);

    const std::string escape(start.substr(0, 2));
    if (take("z") || take("Z")) return end_anchor(escape);
    if (take("A")) return looking_back(escape);
    if (!rest_.starts_with('0')) {
      if (const std::optional<int> group = take_number()) return looking_back(fmt::format(R"(\g{{{}}})", *group));
    }
    // Outside brackets, the superscripts and fractions of Latin-1 count as parts of words.
    const std::string word = fmt::format(R"({}\xb2\xb3\xb9\xbc-\xbe)", kWordMembers);
    if (take("w") || take("p{Word}")) return one_of("[" + word + "]", mode);
    if (take("W") || take("P{Word}")) return one_of("[^" + word + "]", mode);
    if (take("b") || take("B")) {
      return looking_back(fmt::format("(?(?<{0}[{1}])(?![{1}])|(?=[{1}]))", escape[1] == 'b' ? '=' : '!', word));
    }
    return one_of(escaped(), mode);
  }

  Part group(Mode mode) {
    std::string opening = "(";
    bool is_closed = true;
    if (take("?")) {
      const std::string_view start = rest_;
      for (bool on = true; take("i") || take("m") || take("-");) {
        const char letter = start[start.size() - rest_.size() - 1];
        if (letter == '-') on = false;
        if (letter == 'i') mode.ignores_case = on;
        if (letter == 'm') mode.dot_is_any = on;
      }
      // Options with no colon hold for all that follows in the enclosing group, with its alternatives.
      is_closed = rest_.size() == start.size() || !take(")");
      if (!is_closed || take(":")) {
        opening = mode.ignores_case ? "(?i:" : "(?-i:";
      } else if (take("=") || take("!") || take(">") || take("<=") || take("<!")) {
        opening = "(?" + std::string(start.substr(0, start.size() - rest_.size()));
      } else if (take("<")) {
        take_until(">");
      } else {
        refuse_at("(?" + std::string(start));
      }
    }
    Part part = alternatives(mode);
    if (is_closed && !take(")")) refuse("a parenthesis is not closed");
    part.pattern = opening + part.pattern + ')';
    if (opening.starts_with("(?<")) return looking_back(part.pattern);
    if (opening == "(?=" || opening == "(?!")
      return {.pattern = part.pattern, .first = part.first, .is_optional = false};
    if (opening == "(?>") return {part.pattern, part.first, part.last, "", part.may_be_empty, false};
    return part;
  }

  /// After "[". PCRE2_ALT_EXTENDED_CLASS reads nested brackets and "&&" alike.
  std::string bracket(int depth) {
    if (depth > kMaxDepth) refuse("it is nested over {} deep", kMaxDepth);
    std::string set = take("^") ? "[^" : "[";
    for (const size_t empty = set.size(); set.size() == empty || !take("]");) {
      if (take("[:")) {
        const bool negated = take("^");
        const std::string_view name = take_until(":]");
        set += name == "punct" ? fmt::format(R"([{}\p{{P}}\p{{S}}])", negated ? "^" : "") : property(name, negated);
      } else if (take("[")) {
        set += bracket(depth + 1);
      } else if (take("&&")) {
        set += "&&";
      } else if (set.size() > empty && set.back() != '-' && take("-")) {
        set += '-';
      } else {
        set += take("\\") ? escaped() : literal(take_character());
      }
    }
    return set + ']';
  }
  // NOLINTEND(misc-no-recursion)

  static std::string property(std::string_view name, bool negated) {
    const std::string key = lower_case(name);
    const auto* const named = std::ranges::find(kNamedClasses, key, &NamedClass::name);
    if (named != kNamedClasses.end()) return fmt::format("[{}{}]", negated ? "^" : "", named->members);
    // A general category has one letter or two.
    const bool is_script = (key.size() > 2 || key == "yi") && std::ranges::count(kBinaryProperties, key) == 0;
    return fmt::format(R"(\{}{{{}{}}})", negated ? 'P' : 'p', is_script ? "sc:" : "", key);
  }

  /// After a backslash: a character, or a class of them.
  std::string escaped() {
    const std::string start = '\\' + std::string(rest_.substr(0, 12));
    if (take("p{") || take("P{")) {
      const bool negated = (start[1] == 'P') != take("^");
      return property(take_until("}"), negated);
    }
    if (take("x") || take("u")) {
      const bool is_braced = start[1] == 'x' && take("{");
      const bool is_byte = start[1] == 'x' && !is_braced;
      const std::optional<int> code = take_number(16, is_braced ? 8 : (is_byte ? 2 : 4));
      if (!code || (is_braced && !take("}")) || (is_byte && *code >= 0x80)) refuse_at(start);
      return literal(*code);
    }
    const char32_t letter = take_character();
    for (const NamedClass& named : kNamedClasses) {
      if (named.letter != 0 && (letter | 0x20U) == static_cast<char32_t>(named.letter))
        return property(named.name, letter < 'a');
    }
    if (const size_t at = std::u32string_view(U"tnvfrae").find(letter); at != std::u32string_view::npos) {
      return literal(U"\t\n\v\f\r\a\x1b"[at]);
    }
    if ((letter | 0x20U) - 'a' < 26 || letter - '0' < 10) refuse_at(start);
    return literal(letter);
  }

  std::string_view rest_;
  std::string neighbours_;
  /// Whether `neighbours_` tells all that an attempt looks at.
  bool is_local_ = true;
};

}  // namespace

TranslatedPattern translate_regex(std::string_view regex) {
  if (regex.size() > kLongestPattern) refuse("it has over {} bytes", kLongestPattern);
  return Translator(regex).translate();
}

std::string escape_regex(std::string_view text) {
  std::string regex;
  for (const char byte : text) {
    if (std::string_view(R"(\^$.|?*+()[{)").find(byte) != std::string_view::npos) regex += '\\';
    regex += byte;
  }
  return regex;
}

}  // namespace whelp::bpe
