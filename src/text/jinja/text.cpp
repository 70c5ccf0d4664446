#include "text/jinja/text.h"

#include <utf8proc.h>

#include <algorithm>

#include "text/jinja/limits.h"
#include "text/unicode/utf8.h"

namespace whelp::jinja {
namespace {

void check_size(size_t bytes) {
  if (bytes > kMaxTextBytes) refuse("it makes a text of more than {} bytes", kMaxTextBytes);
}

std::string_view last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && text.size() - start < 4 && continues_character(text[start])) --start;
  return text.substr(start);
}

template <typename Predicate>
std::string_view strip_if(std::string_view text, Side side, const Predicate& goes) {
  for (std::string_view rest = text; side != Side::right && !rest.empty() && goes(pop_character(rest));) text = rest;
  while (side != Side::left && !text.empty() && goes(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return text;
}

bool has_case(char32_t code_point) {
  const auto letter = static_cast<utf8proc_int32_t>(code_point);
  return utf8proc_tolower(letter) != letter || utf8proc_toupper(letter) != letter;
}

/// Of the letters that change their length or depend on their place, these are the ones that living languages use.
std::string recased(char32_t before, char32_t letter, char32_t after, bool raise, bool all) {
  if (raise && letter == U'ß') return all ? "SS" : "Ss";
  if (!raise && letter == U'İ') return "i\u0307";
  if (!raise && letter == U'Σ' && has_case(before) && !has_case(after)) return "ς";
  const auto change = raise ? utf8proc_toupper : utf8proc_tolower;
  std::string bytes;
  append_utf8(bytes, change(static_cast<utf8proc_int32_t>(letter)));
  return bytes;
}

}  // namespace

Text::Text(std::string bytes) : bytes_(std::move(bytes)) { check_size(size()); }

Text::Text(std::string bytes, size_t origin) : Text(std::move(bytes)) { add_mark({0, size(), origin}); }

void Text::append(std::string_view bytes) {
  check_size(size() + bytes.size());
  bytes_ += bytes;
}

void Text::append(const Text& other, std::string_view part) {
  const size_t start = size();
  append(part);
  const size_t begin = part.data() - other.bytes_.data();
  const size_t end = begin + part.size();
  for (auto mark = other.first_mark_from(begin); mark != other.marks_.end() && mark->begin < end; ++mark) {
    add_mark({start + std::max(mark->begin, begin) - begin, start + std::min(mark->end, end) - begin, mark->origin});
  }
}

void Text::append_for(const Text& other, std::string_view part, std::string_view bytes) {
  append(bytes);
  const size_t begin = part.data() - other.bytes_.data();
  const auto mark = other.first_mark_from(begin);
  if (mark != other.marks_.end() && mark->begin <= begin) add_mark({size() - bytes.size(), size(), mark->origin});
}

Text Text::part(std::string_view part) const {
  Text result;
  result.append(*this, part);
  return result;
}

void Text::add_mark(Mark mark) {
  if (mark.begin == mark.end) return;
  if (!marks_.empty() && marks_.back().end == mark.begin && marks_.back().origin == mark.origin) {
    marks_.back().end = mark.end;
  } else {
    marks_.push_back(mark);
  }
}

std::vector<Mark>::const_iterator Text::first_mark_from(size_t offset) const {
  return std::ranges::upper_bound(marks_, offset, {}, &Mark::end);
}

std::string_view pop_character(std::string_view& text) {
  const bool is_ascii = static_cast<unsigned char>(text[0]) < 0x80;
  const std::string_view character = text.substr(0, is_ascii ? 1 : std::max<size_t>(1, first_character(text).length));
  text.remove_prefix(character.size());
  return character;
}

char32_t code_point_of(std::string_view character) {
  const Character first = first_character(character);
  return first.length == character.size() ? first.code_point : 0xfffd;
}

size_t count_characters(std::string_view text) {
  size_t count = 0;
  for (; !text.empty(); ++count) pop_character(text);
  return count;
}

bool is_space(char32_t code_point) {
  if (code_point <= ' ') return code_point >= 0x1c || (code_point >= '\t' && code_point <= '\r');
  if (code_point >= 0x2000 && code_point <= 0x200a) return true;
  return code_point >= 0x85 &&
         std::u32string_view(U"\x85\xa0\x1680\x2028\x2029\x202f\x205f\x3000").find(code_point) != std::string::npos;
}

std::string_view stripped(std::string_view text, Side side) {
  return strip_if(text, side, [](std::string_view character) { return is_space(code_point_of(character)); });
}

std::string_view stripped(std::string_view text, Side side, std::string_view characters) {
  return strip_if(text, side, [&](std::string_view one) { return characters.find(one) != std::string::npos; });
}

Text in_case(const Text& text, Case wanted) {
  Text result;
  char32_t before = ' ';
  for (std::string_view rest = text.view(); !rest.empty();) {
    const std::string_view character = pop_character(rest);
    const char32_t letter = code_point_of(character);
    const bool raise = wanted == Case::upper || (wanted == Case::capitalized && result.size() == 0) ||
                       (wanted == Case::python_title && !has_case(before)) ||
                       (wanted == Case::jinja_title &&
                        (is_space(before) || std::u32string_view(U"-({[<").find(before) != std::string::npos));
    const char32_t after = rest.empty() ? U' ' : first_character(rest).code_point;
    result.append_for(
        text, character,
        recased(before, letter, after, raise, wanted != Case::capitalized && wanted != Case::python_title));
    before = letter;
  }
  return result;
}

Text html_escaped(const Text& text) {
  Text result;
  for (std::string_view rest = text.view(); !rest.empty();) {
    const std::string_view character = pop_character(rest);
    switch (character[0]) {
      case '&': result.append_for(text, character, "&amp;"); break;
      case '<': result.append_for(text, character, "&lt;"); break;
      case '>': result.append_for(text, character, "&gt;"); break;
      case '"': result.append_for(text, character, "&#34;"); break;
      case '\'': result.append_for(text, character, "&#39;"); break;
      default: result.append(text, character);
    }
  }
  return result;
}

}  // namespace whelp::jinja
