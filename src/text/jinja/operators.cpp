#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/conversion.h"

namespace whelp::jinja {
namespace {

[[noreturn]] void overflow() { refuse("an integer needs more than 64 bits"); }

int64_t power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1 && __builtin_mul_overflow(result, base, &result)) overflow();
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) overflow();
  }
  return result;
}

int64_t on_integers(std::string_view name, int64_t a, int64_t b) {
  if (name == "**") return power(a, b);
  if (name == "//" || name == "%") {
    const int64_t remainder = b == -1 ? 0 : a % b;
    const bool rounds_down = remainder != 0 && (remainder < 0) != (b < 0);
    if (name == "%") return rounds_down ? remainder + b : remainder;
    if (b != -1) return a / b - (rounds_down ? 1 : 0);
  }
  int64_t result = 0;  // what is left of "//" is by −1, and so a product
  if (name == "+"   ? __builtin_add_overflow(a, b, &result)
      : name == "-" ? __builtin_sub_overflow(a, b, &result)
                    : __builtin_mul_overflow(a, b, &result)) {
    overflow();
  }
  return result;
}

double on_floats(std::string_view name, double a, double b) {
  if (name == "+") return a + b;
  if (name == "-") return a - b;
  if (name == "*") return a * b;
  if (name == "/") return a / b;
  if (name == "**") return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return name == "%" ? remainder : std::round((a - remainder) / b);
}

Value joined(Value left, const Value& right, Budget& budget) {
  budget.spend(right.bulk());
  // A chain of + grows one string.
  if (Text* text = left.own_text(); text != nullptr && !left.as<String>()->is_markup) {
    text->append(right.text());
    return left;
  }
  budget.spend(left.bulk());
  Text text = left.text();
  text.append(right.text());
  return text;
}

Value added_strings(Value left, const Value& right, Budget& budget) {
  const auto is_markup = [](const Value& value) { return value.is<String>() && value.as<String>()->is_markup; };
  if (!is_markup(left) && !is_markup(right)) return joined(std::move(left), right, budget);
  const auto safe = [&](const Value& value) { return is_markup(value) ? value : Value(html_escaped(value.text())); };
  return {joined(safe(left), safe(right), budget).text(), true};
}

Value repeated(const Value& value, int64_t count, Budget& budget) {
  Text text;
  Items items;
  const List* list = value.as<List>();
  for (; count > 0; --count) {
    budget.spend(value.bulk());
    if (list == nullptr) text.append(value.text());
    if (list != nullptr) items.insert(items.end(), list->items.begin(), list->items.end());
  }
  return list != nullptr ? Value(std::move(items), list->kind) : Value(std::move(text));
}

bool contains(const Value& container, const Value& wanted, Budget& budget) {
  if (container.is<String>()) {
    budget.spend_search(container.text().size(), wanted.text().size());
    return container.text().view().find(wanted.text().view()) != std::string::npos;
  }
  if (const auto* dict = container.as<Dict>()) return find(dict->entries, wanted, budget) != nullptr;
  const auto list = container.sequence(budget);
  return std::ranges::any_of(list->items, [&](const Value& each) { return equal(each, wanted, budget); });
}

Value loop_attribute(const Loop& loop, std::string_view name) {
  const Items& items = loop.over->items;
  if (name == "index0") return Value::of(loop.index);
  if (name == "index") return Value::of(loop.index + 1);
  if (name == "first") return loop.index == 0;
  if (name == "last") return loop.index + 1 == items.size();
  if (name == "length") return Value::of(items.size());
  if (name == "revindex") return Value::of(items.size() - loop.index);
  if (name == "revindex0") return Value::of(items.size() - loop.index - 1);
  if (name == "depth" || name == "depth0") return int64_t{name == "depth" ? 1 : 0};
  if (name == "previtem" && loop.index > 0) return items[loop.index - 1];
  if (name == "nextitem" && loop.index + 1 < items.size()) return items[loop.index + 1];
  return Undefined{name};
}

/// The places that a slice picks.
struct Picks {
  int64_t first;
  int64_t step;
  int64_t count;
};

Picks picks_of(int64_t size, const Value& start, const Value& stop, const Value& stride) {
  const int64_t step = stride.is<None>() ? 1 : std::clamp(stride.integer(), -size - 1, size + 1);
  if (step == 0) refuse("a slice has a step of 0");
  const int64_t low = step < 0 ? -1 : 0;
  const int64_t high = size + low;
  const auto place = [&](const Value& bound, int64_t otherwise) {
    if (bound.is<None>()) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), low, high);
  };
  const int64_t first = place(start, step < 0 ? high : low);
  const int64_t distance = (place(stop, step < 0 ? low : high) - first) * (step < 0 ? -1 : 1);
  return {first, step, distance > 0 ? (distance - 1) / std::abs(step) + 1 : 0};
}

Text characters_of(const Text& text, Picks picks) {
  std::string_view rest = text.view();
  for (int64_t i = 0; i < picks.first; ++i) pop_character(rest);
  const std::string_view from_first = rest;
  for (int64_t i = 0; i < picks.count; ++i) pop_character(rest);
  return text.part(from_first.substr(0, from_first.size() - rest.size()));
}

}  // namespace

Value calculate(std::string_view name, Value left, const Value& right, Budget& budget) {
  if (name == "+" && left.is<String>()) return added_strings(std::move(left), right, budget);
  if (name == "~") {
    return joined(left.is<String>() ? std::move(left) : to_string(left, budget), to_string(right, budget), budget);
  }
  if (name == "+" && left.is<List>()) {
    if (!right.is<List>()) right.refuse_as("a list");
    budget.spend(left.bulk() + right.bulk());
    Items items = left.as<List>()->items;
    items.insert(items.end(), right.as<List>()->items.begin(), right.as<List>()->items.end());
    return {std::move(items), left.as<List>()->kind};
  }
  if (name == "*" && (left.is<String>() || left.is<List>())) return repeated(left, right.integer(), budget);
  if (name == "*" && (right.is<String>() || right.is<List>())) return repeated(right, left.integer(), budget);
  if (name == "%" && left.is<String>()) refuse("formatting a string with '%' is not supported");

  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (name[0] == '/' || name == "%")) refuse("it divides by zero");
  if (!left.is_integer() || !right.is_integer() || name == "/" || (name == "**" && b < 0)) return on_floats(name, a, b);
  return on_integers(name, left.integer(), right.integer());
}

bool compare(std::string_view name, const Value& left, const Value& right, Budget& budget) {
  if (name == "==" || name == "!=") return equal(left, right, budget) == (name == "==");
  if (name == "in" || name == "not in") return contains(right, left, budget) == (name == "in");
  const bool is_strictly_so = name[0] == '<' ? less(left, right, budget) : less(right, left, budget);
  return is_strictly_so || (name.size() == 2 && equal(left, right, budget));
}

Value attribute(const Value& object, std::string_view name, Budget& budget) {
  if (object.is<Undefined>()) object.refuse_as("an object");
  if (const auto* loop = object.as<Loop>()) return loop_attribute(*loop, name);
  if (has_method(object, name)) return Builtin{name};
  const Value* found = nullptr;
  if (const auto* dict = object.as<Dict>()) found = find(dict->entries, name, budget);
  if (const auto* space = object.as<Namespace*>()) found = find((*space)->entries, name, budget);
  return found != nullptr ? *found : Undefined{name};
}

Value item(const Value& object, const Value& key, Budget& budget) {
  if (object.is<Undefined>()) object.refuse_as("an object");
  if (object.is<Dict>() || object.is<Namespace*>()) {
    const Entries& entries = object.is<Dict>() ? object.as<Dict>()->entries : (*object.as<Namespace*>())->entries;
    const Value* found = find(entries, key, budget);
    return found != nullptr ? *found : Value();
  }
  if (object.is<Loop>() && key.is<String>()) {
    Value found = loop_attribute(*object.as<Loop>(), key.text().view());
    return found.is<Undefined>() ? Value() : found;
  }
  const List* list = object.as<List>();
  if (!key.is_integer() || (list == nullptr && !object.is<String>())) return {};
  if (list == nullptr) budget.spend(object.bulk());
  const auto size = static_cast<int64_t>(list != nullptr ? list->items.size() : count_characters(object.text().view()));
  const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  return list != nullptr ? list->items[index] : characters_of(object.text(), {index, 1, 1});
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget) {
  if (object.is<String>()) {
    budget.spend(object.bulk());
    const Picks picks = picks_of(static_cast<int64_t>(count_characters(object.text().view())), start, stop, step);
    if (picks.step == 1) return characters_of(object.text(), picks);
  } else if (!object.is<List>()) {
    object.refuse_as("a list or a string");
  }
  const auto list = object.sequence(budget);
  const Picks picks = picks_of(std::ssize(list->items), start, stop, step);
  budget.spend(picks.count);
  Items items;
  for (int64_t i = 0; i < picks.count; ++i) items.push_back(list->items[picks.first + i * picks.step]);
  return object.is<String>() ? join(items, Text(), budget) : Value(std::move(items), list->kind);
}

}  // namespace whelp::jinja
