#include <algorithm>
#include <charconv>
#include <optional>

#include "io/messages.h"
#include "text/jinja/builtins.h"
#include "text/jinja/conversion.h"

namespace whelp::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

/// A negative one is no limit.
size_t limit_of(const Value& count) { return count.is<None>() ? kNowhere : static_cast<size_t>(count.integer()); }

Value strip(const Text& text, const Call& call) {
  call.takes({"chars"});
  const Side side = call.name == "lstrip" ? Side::left : (call.name == "rstrip" ? Side::right : Side::both);
  const Value characters = call.get(0, "chars", None{});
  if (characters.is<None>()) return text.part(stripped(text.view(), side));
  call.budget.spend_search(text.size(), characters.text().size());
  return text.part(stripped(text.view(), side, characters.text().view()));
}

Items split_words(const Text& text, size_t cuts, Budget& budget) {
  Items words;
  for (std::string_view rest = stripped(text.view(), Side::left); !rest.empty(); rest = stripped(rest, Side::left)) {
    std::string_view word = rest;
    while (!rest.empty()) {
      std::string_view after = rest;
      if (is_space(code_point_of(pop_character(after))) && words.size() < cuts) break;
      rest = after;
    }
    word.remove_suffix(rest.size());
    budget.spend(4);
    words.emplace_back(text.part(word));
  }
  return words;
}

Items split_at(const Text& text, std::string_view separator, size_t cuts, bool from_end, Budget& budget) {
  if (separator.empty()) refuse("an empty separator is not supported");
  budget.spend_search(text.size(), separator.size());
  Items parts;
  std::string_view rest = text.view();
  while (parts.size() < cuts) {
    const size_t cut = from_end ? rest.rfind(separator) : rest.find(separator);
    if (cut == kNowhere) break;
    const std::string_view before = rest.substr(0, cut);
    const std::string_view after = rest.substr(cut + separator.size());
    budget.spend(4);
    parts.emplace_back(text.part(from_end ? after : before));
    rest = from_end ? before : after;
  }
  parts.emplace_back(text.part(rest));
  if (from_end) std::ranges::reverse(parts);
  return parts;
}

Value split(const Text& text, const Call& call) {
  call.takes({"sep", "maxsplit"});
  const Value separator = call.get(0, "sep", None{});
  const size_t cuts = limit_of(call.get(1, "maxsplit", None{}));
  if (!separator.is<None>()) return split_at(text, separator.text().view(), cuts, call.name == "rsplit", call.budget);
  if (call.name == "rsplit" && cuts != kNowhere) refuse("'rsplit' with a limit and no separator is not supported");
  return split_words(text, cuts, call.budget);
}

Value split_lines(const Text& text, const Call& call) {
  constexpr std::u32string_view kLineEnds = U"\n\r\v\f\x1c\x1d\x1e\x85\x2028\x2029";
  call.takes({});
  Items lines;
  for (std::string_view rest = text.view(); !rest.empty();) {
    const std::string_view start = rest;
    size_t length = 0;
    while (!rest.empty() && kLineEnds.find(code_point_of(pop_character(rest))) == kNowhere) {
      length = start.size() - rest.size();
    }
    if (start.substr(length).starts_with("\r\n")) rest.remove_prefix(1);
    call.budget.spend(4);
    lines.emplace_back(text.part(start.substr(0, length)));
  }
  return lines;
}

Value replace(const Text& text, const Call& call) {
  call.takes({"old", "new", "count"});
  const Items parts =
      split_at(text, call.required(0, "old").text().view(), limit_of(call.get(2, "count", None{})), false, call.budget);
  return join(parts, call.required(1, "new").text(), call.budget);
}

bool has_affix(std::string_view text, const Call& call) {
  call.takes({""});
  const Value wanted = call.required(0);
  const auto fits = [&](const Value& affix) {
    call.budget.spend(affix.bulk());
    return call.name == "startswith" ? text.starts_with(affix.text().view()) : text.ends_with(affix.text().view());
  };
  return wanted.is<List>() ? std::ranges::any_of(wanted.as<List>()->items, fits) : fits(wanted);
}

Value search(const Text& text, const Call& call) {
  call.takes({""});
  const Value argument = call.required(0);
  const std::string_view wanted = argument.text().view();
  const std::string_view all = text.view();
  call.budget.spend_search(all.size(), wanted.size());
  if (call.name == "count") return Value::of(split_at(text, wanted, kNowhere, false, call.budget).size() - 1);
  if (call.name == "removeprefix") return text.part(all.substr(all.starts_with(wanted) ? wanted.size() : 0));
  if (call.name == "removesuffix")
    return text.part(all.substr(0, all.size() - (all.ends_with(wanted) ? wanted.size() : 0)));
  const size_t offset = call.name == "rfind" ? all.rfind(wanted) : all.find(wanted);
  if (offset == kNowhere && call.name == "index") refuse("{} is not in the string", quote(wanted));
  return offset == kNowhere ? Value(int64_t{-1}) : Value::of(count_characters(all.substr(0, offset)));
}

/// Fields are empty, or have a number or a name.
Value format(const Text& text, const Call& call) {
  Text result;
  size_t next = 0;
  for (std::string_view rest = text.view(); !rest.empty();) {
    const bool is_doubled = rest.starts_with("{{") || rest.starts_with("}}");
    if (is_doubled || rest[0] != '{') {
      result.append(text, rest.substr(0, 1));
      rest.remove_prefix(is_doubled ? 2 : 1);
      continue;
    }
    const size_t end = rest.find('}');
    const std::string_view field = rest.substr(1, end - 1);
    if (end == kNowhere || field.find_first_of(":!.[") != kNowhere)
      refuse("the format {} is not supported", quote(field));
    size_t place = field.empty() ? next++ : kNowhere;
    std::from_chars(field.data(), field.data() + field.size(), place);
    call.budget.spend(1 + call.keywords.size());
    print(result, call.required(place, field), call.budget);
    rest.remove_prefix(end + 1);
  }
  return result;
}

std::optional<Value> string_method(const Text& text, const Call& call) {
  const std::string_view name = call.name;
  if (name == "strip" || name == "lstrip" || name == "rstrip") return strip(text, call);
  if (name == "startswith" || name == "endswith") return has_affix(text.view(), call);
  if (name == "split" || name == "rsplit") return split(text, call);
  if (name == "splitlines") return split_lines(text, call);
  if (name == "replace") return replace(text, call);
  if (name == "format") return format(text, call);
  if (name == "join") return join(call.required(0).sequence(call.budget)->items, text, call.budget);
  if (name == "lower") return in_case(text, Case::lower);
  if (name == "upper") return in_case(text, Case::upper);
  if (name == "capitalize") return in_case(text, Case::capitalized);
  if (name == "title") return in_case(text, Case::python_title);
  if (name == "isspace") return text.size() > 0 && stripped(text.view()).empty();
  for (const std::string_view each : {"find", "rfind", "index", "count", "removeprefix", "removesuffix"}) {
    if (name == each) return search(text, call);
  }
  return std::nullopt;
}

std::optional<Value> dict_method(const Value& object, const Call& call) {
  const Entries& entries = object.as<Dict>()->entries;
  if (call.name == "get") {
    const Value* found = find(entries, call.required(0), call.budget);
    return found != nullptr ? *found : call.get(1, {}, None{});
  }
  if (call.name == "copy") return object;
  if (call.name == "items") return pairs_of(object, call.budget);
  if (call.name != "keys" && call.name != "values") return std::nullopt;
  Items items;
  for (const auto& [key, value] : entries) items.push_back(call.name == "keys" ? key : value);
  return items;
}

std::optional<Value> list_method(const Items& items, const Call& call) {
  if (call.name != "count" && call.name != "index") return std::nullopt;
  call.takes({""});
  const auto matches = [&, wanted = call.required(0)](const Value& each) { return equal(each, wanted, call.budget); };
  if (call.name == "count") return int64_t{std::ranges::count_if(items, matches)};
  const auto found = std::ranges::find_if(items, matches);
  if (found == items.end()) refuse("'index' finds no such item in the list");
  return int64_t{found - items.begin()};
}

}  // namespace

bool has_method(const Value& object, std::string_view name) {
  if (object.is<Dict>())
    return name == "items" || name == "keys" || name == "values" || name == "get" || name == "copy";
  return object.is<String>() && (name == "strip" || name == "split" || name == "startswith" || name == "title");
}

Value call_method(const Value& object, const Call& call) {
  if (object.is<Undefined>()) object.refuse_as("an object");
  call.budget.spend(object.bulk());
  std::optional<Value> result;
  if (object.is<String>()) result = string_method(object.text(), call);
  if (object.is<Dict>()) result = dict_method(object, call);
  if (object.is<List>()) result = list_method(object.as<List>()->items, call);
  if (object.is<Loop>() && call.name == "cycle" && !call.positional.empty()) {
    result = call.positional[object.as<Loop>()->index % call.positional.size()];
  }
  if (!result) refuse("the method {} is not supported on a value of type {}", quote(call.name), object.type());
  return *result;
}

}  // namespace whelp::jinja
