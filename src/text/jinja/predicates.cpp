#include <array>

#include "io/messages.h"
#include "text/jinja/builtins.h"
#include "text/jinja/conversion.h"
#include "text/jinja/operators.h"

// What Jinja calls tests, as in `x is string`.

namespace whelp::jinja {
namespace {

/// Each operator, with its other names.
constexpr std::array<std::array<std::string_view, 3>, 7> kComparisons = {{{"==", "eq", "equalto"},
                                                                          {"!=", "ne", "ne"},
                                                                          {"<", "lt", "lessthan"},
                                                                          {"<=", "le", "le"},
                                                                          {">", "gt", "greaterthan"},
                                                                          {">=", "ge", "ge"},
                                                                          {"in", "in", "in"}}};

bool leaves(const Value& subject, const Value& divisor, int64_t remainder, Budget& budget) {
  return equal(calculate("%", subject, divisor, budget), remainder, budget);
}

bool is_in_case(const Value& subject, Case wanted, Budget& budget) {
  const Value string = to_string(subject, budget);
  const Text& text = string.text();
  budget.spend(text.size());
  const Case other = wanted == Case::lower ? Case::upper : Case::lower;
  return in_case(text, wanted).view() == text.view() && in_case(text, other).view() != text.view();
}

bool is_same(const Value& a, const Value& b, Budget& budget) {
  if (a.is<List>() || a.is<Dict>()) return a.as<List>() == b.as<List>() && a.as<Dict>() == b.as<Dict>();
  return a.type() == b.type() && equal(a, b, budget);
}

}  // namespace

bool apply_test(const Value& subject, const Call& call) {
  const std::string_view name = call.name;
  if (name == "defined" || name == "undefined") return subject.is<Undefined>() == (name == "undefined");
  if (name == "none") return subject.is<None>();
  if (name == "string") return subject.is<String>();
  if (name == "mapping") return subject.is<Dict>();
  if (name == "boolean") return subject.is<bool>();
  if (name == "true" || name == "false") return subject.is<bool>() && subject.is_true() == (name == "true");
  if (name == "number") return subject.is_number();
  if (name == "integer") return subject.is<int64_t>();
  if (name == "float") return subject.is<double>();
  if (name == "callable") return subject.is<Macro>() || subject.is<Builtin>() || subject.is<Undefined>();
  if (name == "iterable" || name == "sequence") {
    if (const auto* list = subject.as<List>()) return name == "iterable" || list->kind != List::Kind::generator;
    return subject.is<String>() || subject.is<Dict>() || subject.is<Undefined>();
  }
  if (name == "odd" || name == "even") return leaves(subject, int64_t{2}, name == "odd" ? 1 : 0, call.budget);
  if (name == "divisibleby") return leaves(subject, call.required(0, "num"), 0, call.budget);
  if (name == "lower") return is_in_case(subject, Case::lower, call.budget);
  if (name == "upper") return is_in_case(subject, Case::upper, call.budget);
  if (name == "sameas") return is_same(subject, call.required(0, "other"), call.budget);
  for (const auto& [symbol, brief, whole] : kComparisons) {
    if (name == symbol || name == brief || name == whole)
      return compare(symbol, subject, call.required(0), call.budget);
  }
  refuse("the test {} is not supported", quote(name));
}

}  // namespace whelp::jinja
