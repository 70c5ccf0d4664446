#include <fmt/format.h>

#include <array>
#include <cmath>

#include "backends/cases.h"

namespace whelp::testing {
namespace {

Value linear(Trial& t, Value x, int64_t outputs, bool flipped = false) {
  const Trial::Spread spread{0, 1 / std::sqrt(static_cast<double>(x.columns()))};
  const Value weight = t.hidden_weight(flipped ? Shape{outputs, x.columns()} : Shape{x.columns(), outputs}, spread);
  return matmul(x, weight, {.transpose_b = flipped, .bias = t.weight({outputs})});
}

}  // namespace

Cases fp8_product_cases() {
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

Cases fp8_block_cases() {
  Cases cases;
  for (const auto [rows, width] : {std::array<int64_t, 2>{37, 48}, {300, 144}, {130, 384}}) {
    for (const float rate : {0.0F, 0.3F}) {
      cases.push_back({fmt::format("fp8_block_{}x{}_{}", rows, width, rate), [=](Trial& t) {
                         const Value branch = dropout(linear(t, t.activation({rows, 16}), width), rate);
                         const Value x = t.activation({rows, width}) + branch;
                         const Value weight = t.wide_weight({width}, {1, 0.3});
                         const Value normal = layer_norm(x, weight, t.wide_weight({width}));
                         return gelu(x + linear(t, gelu(linear(t, normal, 2 * width)), width));
                       }});
    }
  }
  return cases;
}

}  // namespace whelp::testing
