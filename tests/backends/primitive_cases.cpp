#include <fmt/format.h>

#include <array>

#include "backends/cases.h"

namespace whelp::testing {
namespace {

/// On a vector and a part of one, with arguments where the function is smooth.
Case scalar_case(const ScalarInfo& info) {
  return {std::string(info.name), [info](Trial& t) {
            const Shape shape{5, 44};
            const bool is_for_positives = info.function == Scalar::log || info.function == Scalar::sqrt ||
                                          info.function == Scalar::rsqrt || info.function == Scalar::pow ||
                                          info.function == Scalar::divide;
            std::vector<ValueOrNumber> arguments;
            Value sum;
            for (int i = 0; i < info.arguments; ++i) {
              const Value x = t.activation(shape, is_for_positives ? Trial::Spread{2, 0.3} : Trial::Spread{0, 2});
              arguments.emplace_back(info.function == Scalar::where && i == 0 ? greater(x, 0) : x);
              sum = sum ? sum + x : x;
            }
            const Value y = apply_scalar(info.function, arguments);
            t.observe(y);
            // Finite differences see through stop_gradient, and an argument may have no gradient of its own.
            if (info.function == Scalar::stop_gradient) return Value{};
            return info.function == Scalar::greater || info.function == Scalar::where ? y * sum : y;
          }};
}

void add_shaped_cases(Cases& cases, int64_t rows, int64_t columns) {
  const Shape shape{rows, columns};
  const auto add = [&](const char* name, const std::function<Value(Trial&)>& build) {
    cases.push_back({fmt::format("{}_{}x{}", name, rows, columns), build});
  };
  add("silu_gate", [=](Trial& t) {
    const Value gate = t.computed(shape, {0, 3});
    return silu_gate(gate, t.activation(shape));
  });
  add("stacked_gate", [=](Trial& t) {
    const std::vector<Value> halves = split(t.computed({rows, 2 * columns}), std::array{columns, columns});
    return pow(relu(halves[0]), 2) * halves[1];
  });
  add("broadcasts", [=](Trial& t) {
    const Value x = t.computed(shape, {1, 0.3});
    const Value scaled = x * t.f32_weight({columns}, {1, 0.3});
    const Value shifted = scaled + t.activation({rows, 1});
    return shifted * t.f32_weight({1}, {2, 0.1});
  });
  add("row_statistics", [=](Trial& t) {
    const Value x = t.activation(shape, {1, 1});
    const Value mean = row_mean(x);
    return broadcast(mean + row_max(x), {mean.dtype(), shape});
  });
  add("slices_and_concat", [=](Trial& t) {
    const Value x = t.computed({rows, 3 * columns});
    const Value first = slice(x, 0, 2 * columns);
    return concat(std::array{-slice(x, 2 * columns, columns), first, t.activation({rows, 8})});
  });
}

}  // namespace

Cases primitive_cases() {
  Cases cases;
  for (const ScalarInfo& info : scalar_functions()) cases.push_back(scalar_case(info));
  for (const auto [rows, columns] : {std::array<int64_t, 2>{1, 1}, {1, 24}, {37, 131}, {301, 72}, {5, 4104}}) {
    add_shaped_cases(cases, rows, columns);
  }
  cases.push_back({"softmax", [](Trial& t) { return softmax(t.computed({9, 40}, {100, 1})); }});
  cases.push_back({"whole_powers", [](Trial& t) {
                     const Value x = t.activation({3, 7}, {-2, 0.2});
                     return pow(x, 3) + pow(x, -2) + pow(x * 0.5, 9);
                   }});
  // Where gradients accumulate, its first and last terms are added to the variable in place.
  cases.push_back({"a_weight_inside_and_outside_a_formula", [](Trial& t) {
                     const Value weight = t.f32_weight({8}, {1, 0.3});
                     const Value x = t.activation({5, 8}) * weight;
                     return x * sigmoid(weight) + weight;
                   }});
  cases.push_back({"limits", [](Trial& t) {
                     const Value x = t.activation({9, 40}, {0, 300});
                     t.observe(tanh(x) + erf(x) + exp(-abs(x)));
                     t.observe(pow(relu(x), 1.5) + sin(x));
                     return silu_gate(x, t.activation({9, 40}));
                   }});
  cases.push_back({"more_operands_than_a_kernel_takes", [](Trial& t) {
                     Value sum = t.activation({6, 16});
                     for (int term = 0; term < 9; ++term) sum = sum + t.activation({6, 16}) * 0.5;
                     return sum;
                   }});
  return cases;
}

}  // namespace whelp::testing
