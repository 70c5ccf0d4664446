#include "text/bpe/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "text/unicode/utf8.h"

namespace whelp::bpe {
namespace {

struct CodeRange {
  char32_t first;
  char32_t last;
};

// clang-format off
/// The letters and numbers that came with Unicode 17.
constexpr auto kNewLetters = std::to_array<CodeRange>({
    {0x88f, 0x88f}, {0xc5c, 0xc5c}, {0xcdc, 0xcdc}, {0xa7ce, 0xa7cf}, {0xa7d2, 0xa7d2}, {0xa7d4, 0xa7d4},
    {0xa7f1, 0xa7f1}, {0x10940, 0x10959}, {0x10ec5, 0x10ec7}, {0x11db0, 0x11de9}, {0x16ea0, 0x16ed3},
    {0x16ff2, 0x16ff6}, {0x187f8, 0x187ff}, {0x18d09, 0x18df2}, {0x1e6c0, 0x1e6ff}, {0x2b73a, 0x2b73f},
    {0x2cea2, 0x2cead}, {0x323b0, 0x33479}});

/// What NFC has learned to reorder or compose since Unicode 9.
constexpr auto kNewToNfc = std::to_array<CodeRange>({
    {0x7fd, 0x7fd}, {0x897, 0x89f}, {0x8ca, 0x8d3}, {0x9fe, 0x9fe}, {0xc3c, 0xc3c}, {0xd3b, 0xd3c}, {0xeba, 0xeba},
    {0x1715, 0x1715}, {0x1abf, 0x1aeb}, {0x1df6, 0x1dfa}, {0xa82c, 0xa82c}, {0x105c0, 0x105ff}, {0x10d24, 0x10d6d},
    {0x10eab, 0x10f85}, {0x11070, 0x11070}, {0x1133b, 0x1133b}, {0x11380, 0x113ff}, {0x1145e, 0x1145e},
    {0x11839, 0x1183a}, {0x11900, 0x11a99}, {0x11d42, 0x11d97}, {0x11f41, 0x11f42}, {0x16100, 0x1613f},
    {0x16d40, 0x16d7f}, {0x16ff0, 0x16ff1}, {0x1e08f, 0x1e6f5}});

/// Letters in circles and squares, which are symbols and yet alphabetic; and the two joiners.
constexpr auto kWordSymbols = std::to_array<CodeRange>({
    {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}});
// clang-format on

constexpr CodeRange kHangulJamo{0x1100, 0x11ff};
constexpr CodeRange kHangulSyllables{0xac00, 0xd7a3};
constexpr char32_t kFirstCombining = 0x300;
constexpr char32_t kNextLine = 0x85;

bool holds(CodeRange range, char32_t code_point) { return range.first <= code_point && code_point <= range.last; }

bool holds(std::span<const CodeRange> ranges, char32_t code_point) {
  const auto range = std::ranges::lower_bound(ranges, code_point, {}, &CodeRange::last);
  return range != ranges.end() && range->first <= code_point;
}

/// Most text lies below the first of them, or in the wide gap that holds Chinese and Japanese.
bool is_new_letter(char32_t code_point) {
  const bool is_between_them = code_point > kNewLetters[2].last && code_point < kNewLetters[3].first;
  return code_point >= kNewLetters[0].first && !is_between_them && holds(kNewLetters, code_point);
}

const utf8proc_property_t& property(char32_t code_point) {
  return *utf8proc_get_property(static_cast<utf8proc_int32_t>(code_point));
}

bool is_between(char32_t code_point, utf8proc_category_t first, utf8proc_category_t last) {
  const int kind = property(code_point).category;
  return first <= kind && kind <= last;
}

bool is_mark(char32_t code_point) { return is_between(code_point, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME); }

constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

void decompose(char32_t code_point, std::vector<utf8proc_int32_t>& points) {
  std::array<utf8proc_int32_t, 4> parts{};  // no canonical decomposition is longer
  const auto count =
      utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code_point), parts.data(), parts.size(), kCompose, nullptr);
  points.insert(points.end(), parts.begin(), parts.begin() + std::clamp<ptrdiff_t>(count, 0, parts.size()));
}

/// Empties `points`. The marks are sorted here, because utf8proc takes quadratic time over a long run of them.
void compose(std::vector<utf8proc_int32_t>& points, std::string& text) {
  const auto order = [](utf8proc_int32_t point) { return property(point).combining_class; };
  for (auto marks = points.begin(); marks != points.end();) {
    const auto end = std::ranges::find(marks, points.end(), 0, order);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, order);
    marks = end == points.end() ? end : end + 1;
  }
  const auto count = utf8proc_normalize_utf32(points.data(), std::ssize(points), kCompose);
  for (ptrdiff_t i = 0; i < count; ++i) append_utf8(text, points[i]);
  points.clear();
}

}  // namespace

Category category_beyond_ascii(char32_t code_point) {
  const int kind = property(code_point).category;
  if (code_point == kNextLine || (kind >= UTF8PROC_CATEGORY_ZS && kind <= UTF8PROC_CATEGORY_ZP))
    return Category::kSpace;
  const bool letter = kind >= UTF8PROC_CATEGORY_LU && kind <= UTF8PROC_CATEGORY_LO;
  const bool number = kind >= UTF8PROC_CATEGORY_ND && kind <= UTF8PROC_CATEGORY_NO;
  if (!(letter || number) || is_new_letter(code_point)) return Category::kOther;
  return letter ? Category::kLetter : Category::kNumber;
}

bool is_word_character(char32_t code_point) {
  if (is_new_letter(code_point)) return false;
  return is_between(code_point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         property(code_point).category == UTF8PROC_CATEGORY_PC || holds(kWordSymbols, code_point);
}

bool is_settled(char32_t code_point) {
  if (code_point < kFirstCombining || holds(kHangulSyllables, code_point)) return true;
  if (is_mark(code_point) || holds(kHangulJamo, code_point)) return false;
  const utf8proc_property_t& about = property(code_point);
  if (about.decomp_seqindex == UINT16_MAX || about.decomp_type != 0) return true;
  std::string text;
  append_utf8(text, code_point);
  return to_nfc(text) == text;
}

std::string to_nfc(std::string_view text) {
  std::string result;
  std::vector<utf8proc_int32_t> points;
  while (!text.empty()) {
    const auto [code_point, length] = first_character(text);
    if (holds(kNewToNfc, code_point)) {
      compose(points, result);
      result += text.substr(0, length);
    } else {
      decompose(code_point, points);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  compose(points, result);
  return result;
}

}  // namespace whelp::bpe
