#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "io/messages.h"

namespace whelp::jinja {
namespace {

/// Of a list or dict that holds this.
int depth_around(const Value& value) {
  const List* list = value.is<Loop>() ? value.as<Loop>()->over.get() : value.as<List>();
  const int depth = list != nullptr ? list->depth : (value.is<Dict>() ? value.as<Dict>()->depth : 0);
  if (depth == kMaxNesting) refuse("it nests lists and dicts more than {} levels deep", kMaxNesting);
  return depth + 1;
}

}  // namespace

Value::Value(Items items, List::Kind kind) {
  int depth = 1;
  for (const Value& item : items) depth = std::max(depth, depth_around(item));
  data_ = std::make_shared<const List>(List{std::move(items), kind, depth});
}

Value::Value(Entries entries) {
  int depth = 1;
  for (const auto& [key, value] : entries) depth = std::max({depth, depth_around(key), depth_around(value)});
  data_ = std::make_shared<const Dict>(Dict{std::move(entries), depth});
}

const Text& Value::text() const {
  if (const auto* string = as<String>()) return string->text;
  refuse_as("a string");
}

int64_t Value::integer() const {
  if (const auto* whole = as<int64_t>()) return *whole;
  if (const auto* flag = as<bool>()) return *flag ? 1 : 0;
  refuse_as("an integer");
}

double Value::number() const {
  if (const auto* real = as<double>()) return *real;
  if (!is_integer()) refuse_as("a number");
  return static_cast<double>(integer());
}

std::shared_ptr<const List> Value::sequence(Budget& budget) const {
  if (const auto* list = std::get_if<std::shared_ptr<const List>>(&data_)) return *list;
  Items items;
  if (const auto* dict = as<Dict>()) {
    budget.spend(bulk());
    for (const auto& entry : dict->entries) items.push_back(entry.first);
  } else if (is<String>()) {
    budget.spend(4 * text().size());
    for (std::string_view rest = text().view(); !rest.empty();) items.emplace_back(text().part(pop_character(rest)));
  } else if (!is<Undefined>()) {
    refuse_as("a list");
  }
  return std::get<std::shared_ptr<const List>>(Value(std::move(items)).data_);
}

bool Value::is_true() const {
  if (const auto* flag = as<bool>()) return *flag;
  if (is_number()) return number() != 0;
  if (is<String>()) return text().size() > 0;
  if (const auto* list = as<List>()) return !list->items.empty() || list->kind == List::Kind::generator;
  if (const auto* dict = as<Dict>()) return !dict->entries.empty();
  return !is_nothing();
}

std::string_view Value::type() const {
  constexpr std::array<std::string_view, std::variant_size_v<decltype(data_)>> kNames = {
      "undefined", "none", "bool", "int", "float", "str", "list", "dict", "namespace", "loop", "macro", "function"};
  return kNames[data_.index()];
}

size_t Value::bulk() const {
  if (const auto* string = as<String>()) return Budget::steps_for(string->text.size()) + string->text.marks().size();
  if (const auto* list = as<List>()) return 1 + list->items.size();
  return is<Dict>() ? 1 + as<Dict>()->entries.size() : 1;
}

void Value::refuse_as(std::string_view wanted) const {
  if (const auto* undefined = as<Undefined>(); undefined != nullptr && !undefined->name.empty()) {
    refuse("{} is undefined", quote(undefined->name));
  }
  refuse("it needs {}, but has a value of type {}", wanted, type());
}

Value Value::borrowed() const {
  const auto* string = std::get_if<std::shared_ptr<String>>(&data_);
  if (string == nullptr) return *this;
  Value result;
  result.data_ = std::shared_ptr<String>(std::shared_ptr<void>(), string->get());
  return result;
}

Text* Value::own_text() {
  auto* string = std::get_if<std::shared_ptr<String>>(&data_);
  return string != nullptr && string->use_count() == 1 ? &(*string)->text : nullptr;
}

// NOLINTBEGIN(misc-no-recursion): as deep as values nest
bool equal(const Value& a, const Value& b, Budget& budget) {
  budget.spend(std::min(a.bulk(), b.bulk()));
  if (a.is<String>() && b.is<String>()) return a.text().view() == b.text().view();
  if (a.is_integer() && b.is_integer()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.type() != b.type()) return false;
  if (const auto* list = a.as<List>()) {
    const List& other = *b.as<List>();
    if (list->kind != other.kind || list->items.size() != other.items.size()) return false;
    for (size_t i = 0; i < other.items.size(); ++i) {
      if (!equal(list->items[i], other.items[i], budget)) return false;
    }
    return true;
  }
  if (const auto* dict = a.as<Dict>()) {
    if (a.bulk() != b.bulk()) return false;
    for (const auto& [key, value] : dict->entries) {
      const Value* other = find(b.as<Dict>()->entries, key, budget);
      if (other == nullptr || !equal(value, *other, budget)) return false;
    }
    return true;
  }
  return a.is<Namespace*>() ? *a.as<Namespace*>() == *b.as<Namespace*>() : a.is_nothing();
}

bool less(const Value& a, const Value& b, Budget& budget) {
  budget.spend(std::min(a.bulk(), b.bulk()));
  if (a.is<String>()) return a.text().view() < b.text().view();
  if (a.is<List>() && b.is<List>()) {
    const Items& left = a.as<List>()->items;
    const Items& right = b.as<List>()->items;
    for (size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
      if (!equal(left[i], right[i], budget)) return less(left[i], right[i], budget);
    }
    return left.size() < right.size();
  }
  return a.is_integer() && b.is_integer() ? a.integer() < b.integer() : a.number() < b.number();
}

const Value* find(const Entries& entries, const Value& key, Budget& budget) {
  if (key.is<String>()) return find(entries, key.text().view(), budget);
  for (const auto& [name, value] : std::views::reverse(entries)) {
    if (equal(name, key, budget)) return &value;
  }
  return nullptr;
}
// NOLINTEND(misc-no-recursion)

const Value* find(const Entries& entries, std::string_view key, Budget& budget) {
  budget.spend(entries.size() * Budget::steps_for(key.size()) / 8);
  for (const auto& [name, value] : std::views::reverse(entries)) {
    if (name.is<String>() && name.text().view() == key) return &value;
  }
  return nullptr;
}

void assign(Entries& entries, Value key, Value value, Budget& budget) {
  if (const Value* old = find(entries, key, budget)) {
    *const_cast<Value*>(old) = std::move(value);
  } else {
    entries.emplace_back(std::move(key), std::move(value));
  }
}

}  // namespace whelp::jinja
