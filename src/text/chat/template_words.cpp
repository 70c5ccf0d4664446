#include "text/chat/template_words.h"

#include <algorithm>

#include "text/jinja/text.h"

namespace whelp {
namespace {

bool is_name_byte(char c) { return c == '_' || (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z'); }

std::string_view leading_name(std::string_view text) {
  return text.substr(0, std::ranges::find_if_not(text, is_name_byte) - text.begin());
}

/// "<...>", "[...]" or "/name"; empty if the text starts with none.
std::string_view leading_marker(std::string_view text) {
  constexpr size_t kLongest = 48;
  text = text.substr(0, kLongest);
  if (text[0] == '/') return text.substr(0, 1 + leading_name(text.substr(1)).size());
  if (text[0] != '<' && text[0] != '[') return {};
  const size_t close = text.find(text[0] == '<' ? '>' : ']');
  return close == std::string_view::npos ? std::string_view() : text.substr(0, close + 1);
}

bool is_quote(char c) { return c == '\'' || c == '"'; }

}  // namespace

TemplateWords::TemplateWords(std::string_view jinja) {
  for (size_t at = 0; at < jinja.size();) {
    const std::string_view name = leading_name(jinja.substr(at));
    if (name.empty()) {
      if (const std::string_view marker = leading_marker(jinja.substr(at)); marker.size() > 3) markers_.emplace(marker);
      ++at;
      continue;
    }
    const char before = at > 0 ? jinja[at - 1] : ' ';
    at += name.size();
    names_.emplace(name);
    if (before == '.') attributes_.emplace(name);
    if (is_quote(before) && at < jinja.size() && is_quote(jinja[at])) strings_.emplace(name);
  }
}

size_t TemplateWords::substance(std::string_view text) const {
  size_t bytes = 0;
  while (!text.empty()) {
    if (const std::string_view marker = leading_marker(text); !marker.empty() && markers_.contains(marker)) {
      text.remove_prefix(marker.size());
    } else if (const std::string_view letter = jinja::pop_character(text);
               !jinja::is_space(jinja::code_point_of(letter))) {
      bytes += letter.size();
    }
  }
  return bytes;
}

}  // namespace whelp
