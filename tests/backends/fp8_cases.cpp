#include <fmt/format.h>

#include <array>
#include <cmath>
#include <utility>

#include "backends/cases.h"

namespace whelp::testing {
namespace {

Value linear(Trial& t, Value x, int64_t outputs, bool flipped = false) {
  const Trial::Spread spread{0, 1 / std::sqrt(static_cast<double>(x.columns()))};
  const Value weight = t.hidden_weight(flipped ? Shape{outputs, x.columns()} : Shape{x.columns(), outputs}, spread);
  return matmul(x, weight, {.transpose_b = flipped, .bias = t.weight({outputs})});
}

/// Its codes, and then what they stand for.
std::pair<Value, Value> frozen_matrix(Trial& t, const Shape& shape) {
  const Value codes = t.frozen_weight({DType::e4m3, shape}, {0, 60});
  Graph& graph = codes.graph();
  graph.parameters.push_back({.name = graph.name_of(codes.id()).name,
                              .shape = shape,
                              .hidden = HiddenLayout::outputs_by_inputs,
                              .value = codes.id()});
  const Value matrix = graph.declare({t.dtype(), shape});
  graph.append(op::FromFp8{}, {codes, t.variable({DType::f32, {1}}, {0x1p-9})}, {matrix});
  return {codes, matrix};
}

}  // namespace

Cases fp8_matmul_cases() {
  Cases cases;
  for (const auto [m, n, k] : {std::array<int64_t, 3>{1, 16, 16}, {37, 48, 144}, {300, 272, 128}}) {
    for (const bool flipped : {false, true}) {
      cases.push_back({fmt::format("fp8_linear_{}x{}x{}{}", m, n, k, flipped ? "_flipped" : ""),
                       [=](Trial& t) { return linear(t, t.activation({m, k}), n, flipped); }});
    }
  }
  cases.push_back({"fp8_saturation", [](Trial& t) { return linear(t, t.activation({40, 32}, {0, 50}), 16); }});
  return cases;
}

Cases frozen_fp8_cases() {
  Cases cases;
  for (const auto [m, n, k] : {std::array<int64_t, 3>{1, 16, 16}, {37, 48, 144}, {300, 272, 128}, {70, 400, 528}}) {
    cases.push_back({fmt::format("fp8_frozen_matrix_{}x{}", n, k), [=](Trial& t) {
                       const auto [codes, matrix] = frozen_matrix(t, {n, k});
                       const Value transposed = codes.graph().declare({DType::e4m3, {k, n}});
                       codes.graph().append(op::TransposeFp8{}, {codes}, {transposed});
                       t.observe(transposed);
                       t.observe(matrix);
                       return Value{};
                     }});
    cases.push_back({fmt::format("fp8_frozen_linear_{}x{}x{}", m, n, k), [=](Trial& t) {
                       const Value x = t.activation({m, k});
                       return matmul(x, frozen_matrix(t, {n, k}).second, {.transpose_b = true});
                     }});
  }
  return cases;
}

Cases fp8_block_cases() {
  Cases cases;
  for (const auto [rows, width] : {std::array<int64_t, 2>{37, 48}, {300, 144}, {130, 384}}) {
    for (const float probability : {0.0F, 0.3F}) {
      cases.push_back({fmt::format("fp8_block_{}x{}_{}", rows, width, probability), [=](Trial& t) {
                         const Value branch = dropout(linear(t, t.activation({rows, 16}), width), probability);
                         const Value x = t.activation({rows, width}) + branch;
                         const Value weight = t.f32_weight({width}, {1, 0.3});
                         const Value normal = layer_norm(x, weight, t.f32_weight({width}));
                         return gelu(x + linear(t, gelu(linear(t, normal, 2 * width)), width));
                       }});
    }
  }
  return cases;
}

}  // namespace whelp::testing
