#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "graph/functions.h"
#include "graph/primitives.h"
#include "io/messages.h"
#include "nn/activations.h"
#include "nn/call.h"
#include "whelp/nn.h"

// The functions of each element: the primitives and the activations, by the names that their tables give them.

namespace whelp::nn {
namespace {

using Formula = std::function<whelp::Value(const std::vector<ValueOrNumber>&)>;

/// The shape that the inputs are broadcast to.
Rows common_rows(const Call& call) {
  Rows common;
  for (int which = 0; which < std::ssize(call.step.inputs); ++which) {
    common = {std::max(common.count, call.rows(which).count), std::max(common.width, call.rows(which).width)};
  }
  std::vector<std::string> shapes;
  bool all_fit = true;
  for (int which = 0; which < std::ssize(call.step.inputs); ++which) {
    const auto [count, width] = call.rows(which);
    all_fit &= (count == common.count || call.input(which).is_uniform) && (width == common.width || width == 1);
    shapes.push_back(describe(call.rows(which)));
  }
  call.require(all_fit, "it takes shapes that are equal or can be broadcast, not {}", fmt::join(shapes, " and "));
  return common;
}

/// Without `details`, they say which operands are numbers.
Value record(std::string function, const std::vector<Operand>& operands, Formula formula,
             const std::optional<std::string>& details = {}) {
  if (std::ranges::none_of(operands, [](const Operand& operand) { return operand.value.has_value(); })) {
    refuse("{}: it needs a value among its operands, and has only numbers", function);
  }
  Call call(std::move(function));
  // Python's doubles and C++'s floats must give the same model.
  std::vector<std::optional<float>> numbers;
  std::string pattern;
  for (const auto& [value, number] : operands) {
    if (value) call.take(*value);
    numbers.push_back(value ? std::nullopt : std::optional(static_cast<float>(number)));
    pattern += value ? "x " : detail(*numbers.back()) + ' ';
  }
  for (const std::optional<float>& number : numbers) {
    call.require(std::isfinite(number.value_or(0)), "a number must be finite, not {}", number.value_or(0));
  }
  const Rows rows = common_rows(call);
  call.step.is_uniform = true;
  for (int which = 0; which < std::ssize(call.step.inputs); ++which)
    call.step.is_uniform &= call.input(which).is_uniform;

  // What is broadcast later stays in f32.
  call.step.is_operand = call.step.is_uniform || rows.width == 1;
  const auto build = [numbers, formula = std::move(formula), keeps_type = call.step.is_operand](const Site& site) {
    std::vector<ValueOrNumber> arguments;
    arguments.reserve(numbers.size());
    for (int input = 0; const std::optional<float>& number : numbers) {
      arguments.push_back(number ? ValueOrNumber(*number) : site.inputs[input++]->operand());
    }
    return keeps_type ? formula(arguments) : cast(formula(arguments), site.pass().precision);
  };
  return call.gives(rows, build, details.value_or(pattern));
}

Value record_scalar(const ScalarInfo& scalar, const std::vector<Operand>& operands) {
  const Formula formula = [function = scalar.function](const std::vector<ValueOrNumber>& arguments) {
    return apply_scalar(function, arguments);
  };
  // Stored checksums have these three forms.
  const bool has_number = !operands.front().value || !operands.back().value;
  if (scalar.function == Scalar::add && !has_number) return record("sum", operands, formula, "");
  if (scalar.function != Scalar::multiply) return record(std::string(scalar.name), operands, formula);
  if (!has_number) return record("product", operands, formula, "");
  const std::vector scaled = operands.front().value ? operands : std::vector{operands.back(), operands.front()};
  return record("scaling", scaled, formula, detail(static_cast<float>(scaled.back().number)));
}

Value record_activation(const Activation& activation, const std::vector<Operand>& operands) {
  const Formula formula = [&activation](const std::vector<ValueOrNumber>& arguments) {
    const whelp::Value x = arguments.front().value;
    return arguments.size() == 1 ? activation(x)
                                 : activation.argument->formula(x, static_cast<float>(arguments.back().number));
  };
  if (activation.name == "gelu_tanh") return record("gelu", operands, formula, "");
  std::vector<Operand> all = operands;
  if (activation.argument && all.size() == 1) all.emplace_back(activation.argument->usual);
  if (all.size() > 1 && all.back().value) refuse("{}: {} must be a number", activation.name, activation.argument->name);
  return record(std::string(activation.name), all, formula);
}

const ScalarInfo* find_scalar(std::string_view name) {
  const auto found = std::ranges::find(scalar_functions(), name, &ScalarInfo::name);
  return found == scalar_functions().end() ? nullptr : &*found;
}

const Activation& activation_named(std::string_view name) {
  const Activation* found = find_activation(name);
  if (found == nullptr) refuse("there is no activation {}: use {}", quote(name), fmt::join(activation_names(), ", "));
  return *found;
}

}  // namespace

std::vector<FunctionInfo> elementwise_functions() {
  std::vector<FunctionInfo> functions;
  for (const ScalarInfo& scalar : scalar_functions()) {
    functions.push_back({std::string(scalar.name), std::string(scalar.meaning), {"a", "b", "c"}});
    functions.back().operands.resize(scalar.arguments);
  }
  for (const std::string_view name : activation_names()) {
    if (find_scalar(name) != nullptr) continue;
    const Activation& activation = activation_named(name);
    functions.push_back({std::string(name), std::string(activation.help), {"x"}});
    if (!activation.argument) continue;
    functions.back().operands.emplace_back(activation.argument->name);
    functions.back().last_default = activation.argument->usual;
  }
  return functions;
}

Value elementwise(std::string_view function, const std::vector<Operand>& operands) {
  const auto require_operands = [&](int least, int most) {
    if (std::ssize(operands) >= least && std::ssize(operands) <= most) return;
    refuse("{} takes {}, not {}", function, counted(most, "operand"), operands.size());
  };
  if (const ScalarInfo* scalar = find_scalar(function)) {
    require_operands(scalar->arguments, scalar->arguments);
    return record_scalar(*scalar, operands);
  }
  const Activation* activation = find_activation(function);
  if (activation == nullptr) refuse("there is no function {}: elementwise_functions() lists them", quote(function));
  require_operands(1, activation->argument ? 2 : 1);
  return record_activation(*activation, operands);
}

Value activation(std::string_view name, const Value& x) { return elementwise(activation_named(name).name, {x}); }

Value gated_activation(std::string_view name, const Value& gate_up) {
  Call call("gated_activation", gate_up);
  call.require(gate_up.width() % 2 == 0, "a width of {} has no two halves", gate_up.width());
  const Activation& activation = activation_named(name);
  const int64_t width = gate_up.width() / 2;
  const auto build = [&activation, width](const Site& site) {
    const bool is_gelu = activation.name == "gelu_tanh";
    if ((is_gelu || activation.name == "silu") && site.pass().stacked && site.columns(0).is_whole()) {
      return swiglu(site[0], {is_gelu});
    }
    const std::vector<whelp::Value> halves = site.columns(0).split({width, width});
    return (is_gelu ? gelu_tanh_formula(halves[0]) : activation(halves[0])) * halves[1];
  };
  return call.gives({call.rows().count, width}, build, std::string(activation.name));
}

Value gelu(const Value& x) { return activation("gelu_tanh", x); }

Value silu_gate(const Value& gate, const Value& up) {
  const Formula formula = [](const std::vector<ValueOrNumber>& both) {
    return silu_gate(both[0].value, both[1].value);
  };
  return record("silu_gate", {gate, up}, formula, "");
}

Value operator+(const Operand& a, const Operand& b) { return elementwise("add", {a, b}); }
Value operator-(const Operand& a, const Operand& b) { return elementwise("subtract", {a, b}); }
Value operator*(const Operand& a, const Operand& b) { return elementwise("multiply", {a, b}); }
Value operator/(const Operand& a, const Operand& b) { return elementwise("divide", {a, b}); }
Value operator-(const Value& x) { return x * -1; }

}  // namespace whelp::nn
