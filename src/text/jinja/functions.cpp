#include <algorithm>
#include <array>
#include <ctime>

#include "io/messages.h"
#include "text/jinja/builtins.h"
#include "text/jinja/conversion.h"
#include "text/jinja/dates.h"

namespace whelp::jinja {
namespace {

Value range(const Call& call) {
  constexpr size_t kMaxItems = 100'000;  // as in Jinja's sandbox
  call.takes({"", "", ""});
  const bool has_start = call.positional.size() > 1;
  const int64_t stop = call.required(has_start ? 1 : 0).integer();
  const int64_t step = call.get(2, {}, int64_t{1}).integer();
  if (step == 0) refuse("a range has a step of 0");
  Items items;
  for (int64_t i = has_start ? call.positional[0].integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxItems) refuse("a range has more than {} items", kMaxItems);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  call.budget.spend(items.size());
  return items;
}

Value dict(const Call& call) {
  Entries entries;
  for (const Value& source : call.positional) {
    if (!source.is<Dict>()) source.refuse_as("a dict");
    call.budget.spend(source.bulk());
    entries = source.as<Dict>()->entries;
  }
  for (const auto& [name, value] : call.keywords) assign(entries, Value::of(name), value, call.budget);
  return entries;
}

Value strftime_now(const Call& call, std::string_view date) {
  call.takes({"format"});
  const std::string format(call.required(0, "format").text().view());
  const std::tm time = time_of(date);
  std::array<char, 1024> text{};
  call.budget.spend_bytes(format.size() + text.size());
  return Value::of(std::string_view(text.data(), std::strftime(text.data(), text.size(), format.c_str(), &time)));
}

}  // namespace

void Call::takes(std::initializer_list<std::string_view> parameters) const {
  if (positional.size() > parameters.size()) {
    refuse("{} with {} is not supported", quote(name), counted(std::ssize(positional), "argument"));
  }
  for (const auto& [keyword, value] : keywords) {
    if (std::ranges::find(parameters, keyword) == parameters.end()) {
      refuse("the argument {} of {} is not supported", quote(keyword), quote(name));
    }
  }
}

Value Call::get(size_t place, std::string_view keyword, Value otherwise) const {
  if (place < positional.size()) return positional[place];
  for (const auto& [given, value] : keywords) {
    if (given == keyword) return value;
  }
  return otherwise;
}

Value Call::required(size_t place, std::string_view keyword) const {
  Value value = get(place, keyword, {});
  if (place >= positional.size() && value.is<Undefined>()) refuse("{} lacks an argument", quote(name));
  return value;
}

bool is_function(std::string_view name) {
  return name == "range" || name == "dict" || name == "namespace" || name == "raise_exception" ||
         name == "strftime_now";
}

Value call_function(const Call& call, std::string_view date) {
  if (call.name == "range") return range(call);
  if (call.name == "dict" || call.name == "namespace") return dict(call);
  if (call.name == "strftime_now") return strftime_now(call, date);
  if (call.name == "raise_exception") {
    const Value message = to_string(call.required(0, "message"), call.budget);
    refuse("it rejects the conversation: {}", quote(message.text().view(), 400));
  }
  refuse("the function {} is not supported", quote(call.name));
}

Value join(std::span<const Value> items, const Text& separator, Budget& budget) {
  Text text;
  for (const Value& item : items) {
    budget.spend(Budget::steps_for(separator.size()) + separator.marks().size());
    if (&item != items.data()) text.append(separator);
    print(text, item, budget);
  }
  return text;
}

Items pairs_of(const Value& dict, Budget& budget) {
  if (!dict.is<Dict>()) dict.refuse_as("a dict");
  budget.spend(4 * dict.bulk());
  Items pairs;
  for (const auto& [key, value] : dict.as<Dict>()->entries) pairs.emplace_back(Items{key, value}, List::Kind::tuple);
  return pairs;
}

}  // namespace whelp::jinja
