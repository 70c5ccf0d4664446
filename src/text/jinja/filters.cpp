#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "io/messages.h"
#include "text/jinja/builtins.h"
#include "text/jinja/conversion.h"
#include "text/jinja/operators.h"

namespace whelp::jinja {
namespace {

Value generator(Items items) { return {std::move(items), List::Kind::generator}; }

/// The call that the argument at `place` names, with those after it.
Call inner_call(const Call& call, size_t place) {
  return {call.positional[place].text().view(), call.budget,
          Items(call.positional.begin() + static_cast<ptrdiff_t>(place) + 1, call.positional.end()), call.keywords};
}

/// Follows a path such as "function.name". None is the value itself.
Value follow(Value value, const Value& path, Budget& budget) {
  if (!path.is<String>()) return path.is<None>() ? value : item(value, path, budget);
  for (std::string_view rest = path.text().view();;) {
    const std::string_view name = rest.substr(0, rest.find('.'));
    int64_t index = 0;
    const bool is_index =
        std::from_chars(name.data(), name.data() + name.size(), index).ptr == name.data() + name.size();
    budget.spend_bytes(name.size());
    value = item(value, is_index ? Value(index) : Value::of(name), budget);
    if (name.size() == rest.size()) return value;
    rest.remove_prefix(name.size() + 1);
  }
}

std::string indentation(const Value& width, Budget& budget) {
  return std::string((width.is<String>() ? width : calculate("*", Value::of(" "), width, budget)).text().view());
}

Value tojson(const Value& subject, const Call& call) {
  call.takes({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{call.get(0, "ensure_ascii", false).is_true(), call.get(3, "sort_keys", false).is_true()};
  if (const Value indent = call.get(1, "indent", None{}); !indent.is<None>()) {
    style.indent = indentation(indent, call.budget);
    style.after_item = ",";
  }
  if (const Value separators = call.get(2, "separators", None{}); !separators.is<None>()) {
    style.after_item = item(separators, int64_t{0}, call.budget).text().view();
    style.after_key = item(separators, int64_t{1}, call.budget).text().view();
  }
  call.budget.spend_bytes(style.indent.value_or("").size() + style.after_item.size() + style.after_key.size());
  return to_json(subject, style, call.budget);
}

Value indent(const Value& subject, const Call& call) {
  call.takes({"width", "first", "blank"});
  const std::string margin = indentation(call.get(0, "width", int64_t{4}), call.budget);
  const bool first = call.get(1, "first", false).is_true();
  const bool blank = call.get(2, "blank", false).is_true();
  const Value lines = call_method(calculate("+", subject, Value::of("\n"), call.budget), {"splitlines", call.budget});
  const Items& items = lines.as<List>()->items;
  Text text;
  for (const Value& line : items) {
    call.budget.spend_bytes(margin.size());
    if (&line != items.data()) text.append("\n");
    if (&line == items.data() ? first : blank || line.is_true()) text.append(margin);
    text.append(line.text());
  }
  return text;
}

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  text = stripped(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

Value to_number(const Value& subject, const Call& call) {
  call.takes({"default"});
  if (subject.is<Undefined>()) subject.refuse_as("a number");
  call.budget.spend(subject.bulk());
  const std::string_view text = subject.is<String>() ? subject.text().view() : "";
  const std::optional<double> real = subject.is_number() ? subject.number() : parse_number<double>(text);
  if (call.name == "float") return real ? Value(*real) : call.get(0, "default", 0.0);
  if (subject.is_integer()) return subject.integer();
  if (const auto whole = parse_number<int64_t>(text)) return *whole;
  if (!real || !std::isfinite(*real)) return call.get(0, "default", int64_t{0});
  if (std::abs(*real) >= 0x1p63) refuse("an integer needs more than 64 bits");
  return static_cast<int64_t>(*real);
}

Value length(const Value& subject, Budget& budget) {
  if (!subject.is<String>()) return Value::of(subject.sequence(budget)->items.size());
  budget.spend(subject.bulk());
  return Value::of(count_characters(subject.text().view()));
}

Value select(const Items& items, const Call& call) {
  const size_t paths = call.name.ends_with("attr") ? 1 : 0;
  const Value path = paths > 0 ? call.required(0) : None{};
  const auto test = call.positional.size() > paths ? std::optional(inner_call(call, paths)) : std::nullopt;
  Items kept;
  for (const Value& each : items) {
    const Value value = follow(each, path, call.budget);
    if ((test ? apply_test(value, *test) : value.is_true()) == call.name.starts_with("select")) kept.push_back(each);
  }
  return generator(std::move(kept));
}

/// Items with the keys that order them or tell them apart. `place` is that of the argument `case_sensitive`.
Entries with_keys(const Items& items, const Value& path, const Call& call, size_t place) {
  const bool keeps_case = call.get(place, "case_sensitive", false).is_true();
  Entries keyed;
  for (const Value& each : items) {
    const Value key = follow(each, path, call.budget);
    keyed.emplace_back(key.is<String>() && !keeps_case ? call_method(key, {"lower", call.budget}) : key, each);
  }
  return keyed;
}

Items sorted(Entries keyed, bool falling, Budget& budget) {
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return falling ? less(b.first, a.first, budget) : less(a.first, b.first, budget);
  });
  Items items;
  for (auto& entry : keyed) items.push_back(std::move(entry.second));
  return items;
}

Value dictsort(const Value& subject, const Call& call) {
  call.takes({"case_sensitive", "by", "reverse"});
  const int64_t by = equal(call.get(1, "by", {}), Value::of("value"), call.budget) ? 1 : 0;
  return sorted(with_keys(pairs_of(subject, call.budget), by, call, 0), call.get(2, "reverse", false).is_true(),
                call.budget);
}

Value unique(const Entries& keyed, Budget& budget) {
  Entries seen;
  Items items;
  for (const auto& [key, value] : keyed) {
    if (find(seen, key, budget) != nullptr) continue;
    seen.emplace_back(key, None{});
    items.push_back(value);
  }
  return generator(std::move(items));
}

Items attributes(const Items& items, const Value& path, const Value& otherwise, Budget& budget) {
  Items values;
  for (const Value& each : items) {
    const Value value = follow(each, path, budget);
    values.push_back(value.is<Undefined>() && !otherwise.is<None>() ? otherwise : value);
  }
  return values;
}

// NOLINTBEGIN(misc-no-recursion): each level of `map` takes an argument from the next, and they are few
Value map(const Items& items, const Call& call) {
  if (call.positional.empty()) {
    call.takes({"attribute", "default"});
    return generator(attributes(items, call.required(0, "attribute"), call.get(1, "default", None{}), call.budget));
  }
  if (call.positional.size() > kMaxNesting) refuse("'map' has more than {} arguments", kMaxNesting);
  const Call filter = inner_call(call, 0);
  Items values;
  for (const Value& each : items) values.push_back(apply_filter(each, filter));
  return generator(std::move(values));
}

std::optional<Value> list_filter(const Value& subject, const Call& call) {
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  std::shared_ptr<const List> list;
  const auto items = [&]() -> const Items& {
    list = subject.sequence(budget);
    budget.spend(list->items.size() * (1 + call.positional.size() + call.keywords.size()));
    return list->items;
  };
  const auto items_if_any = [&] { return subject.is_true() ? items() : Items(); };

  if (name == "list") return items();
  if (name == "reverse") return generator(slice(items(), None{}, None{}, int64_t{-1}, budget).as<List>()->items);
  if (name == "map") return map(items_if_any(), call);
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr")
    return select(items_if_any(), call);
  if (name == "join") {
    call.takes({"d", "attribute"});
    const Value separator = to_string(call.get(0, "d", {}), budget);
    return join(attributes(items(), call.get(1, "attribute", None{}), None{}, budget), separator.text(), budget);
  }
  if (name == "sum") {
    call.takes({"attribute", "start"});
    Value sum = call.get(1, "start", int64_t{0});
    for (const Value& each : attributes(items(), call.get(0, "attribute", None{}), None{}, budget)) {
      sum = calculate("+", std::move(sum), each, budget);
    }
    return sum;
  }
  if (name == "sort") {
    call.takes({"reverse", "case_sensitive", "attribute"});
    return sorted(with_keys(items(), call.get(2, "attribute", None{}), call, 1),
                  call.get(0, "reverse", false).is_true(), budget);
  }
  if (name != "unique" && name != "min" && name != "max") return std::nullopt;
  call.takes({"case_sensitive", "attribute"});
  Entries keyed = with_keys(items(), call.get(1, "attribute", None{}), call, 0);
  if (name == "unique") return unique(keyed, budget);
  return keyed.empty() ? Value() : sorted(std::move(keyed), name == "max", budget)[0];
}

std::optional<Value> string_filter(const Value& subject, const Call& call) {
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  if (name == "string") return to_string(subject, budget);
  if (name == "trim") return call_method(to_string(subject, budget), {"strip", budget, call.positional, call.keywords});
  if (name == "lower" || name == "upper" || name == "capitalize" || name == "replace") {
    return call_method(to_string(subject, budget), call);
  }
  if (name == "indent") return indent(subject, call);
  if (name != "title" && name != "safe" && name != "escape" && name != "e") return std::nullopt;
  const Value string = to_string(subject, budget);
  budget.spend(6 * string.bulk());
  if (name == "title") return in_case(string.text(), Case::jinja_title);
  return Value(name == "safe" || string.as<String>()->is_markup ? string.text() : html_escaped(string.text()), true);
}

}  // namespace

Value apply_filter(const Value& subject, const Call& call) {
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  if (name == "length" || name == "count") return length(subject, budget);
  if (name == "tojson") return tojson(subject, call);
  if (name == "default" || name == "d") {
    call.takes({"default_value", "boolean"});
    const bool lacks = call.get(1, "boolean", false).is_true() ? !subject.is_true() : subject.is<Undefined>();
    return lacks ? call.get(0, "default_value", Value::of("")) : subject;
  }
  if (name == "first" || name == "last") {
    const auto list = subject.sequence(budget);
    return list->items.empty() ? Value() : (name == "first" ? list->items.front() : list->items.back());
  }
  if (name == "items") return generator(subject.is<Undefined>() ? Items() : pairs_of(subject, budget));
  if (name == "dictsort") return dictsort(subject, call);
  if (name == "int" || name == "float") return to_number(subject, call);
  if (name == "abs") return calculate(subject.number() < 0 ? "-" : "+", int64_t{0}, subject, budget);
  if (name == "reverse" && subject.is<String>()) return slice(subject, None{}, None{}, int64_t{-1}, budget);
  if (auto result = string_filter(subject, call)) return std::move(*result);
  if (auto result = list_filter(subject, call)) return std::move(*result);
  refuse("the filter {} is not supported", quote(name));
}
// NOLINTEND(misc-no-recursion)

}  // namespace whelp::jinja
