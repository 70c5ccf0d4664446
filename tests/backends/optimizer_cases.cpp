#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cases.h"

namespace whelp::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value number(Trial& t, double value) { return t.input({DType::f32, {1}}, {value}); }

/// How a step begins.
struct Situation {
  const char* name;
  double max_norm;
  /// 0 for none.
  double loss_scale;
  int steps_taken;
  /// Put in the last place of the last gradient.
  double stray = 0.5;
};

constexpr std::array<Situation, 8> kSituations{{{"first_step", 1, 0, 0},
                                                {"clipped", 1, 0, 9},
                                                {"under_the_limit", 1000, 0, 3000},
                                                {"unclipped", 0, 0, 2},
                                                {"unscaled", 3, 48, 5},
                                                {"infinite", 1, 4, 2, -kInfinity},
                                                {"nan", 0, 0, 2, NAN},
                                                {"squares_overflow", 1, 0, 2, 1e25}}};

Clipping observed_clipping(Trial& t, std::span<const Value> gradients, const Situation& situation) {
  const Value scale = situation.loss_scale != 0 ? number(t, situation.loss_scale) : Value{};
  const Clipping clipping = gradient_clip(gradients, situation.max_norm, scale);
  for (const Value value : {clipping.factor, clipping.norm, clipping.found_inf}) t.observe(value);
  return clipping;
}

UpdateInputs update_inputs(Trial& t, const Situation& situation, const std::vector<Shape>& shapes) {
  UpdateInputs inputs;
  std::vector<Value> gradients;
  const double moved = situation.steps_taken > 0 ? 1 : 0;
  for (const Shape& shape : shapes) {
    const TensorType type{DType::f32, shape};
    const int64_t size = type.elements();
    std::vector<double> gradient = t.random_normal(size, {0, 0.1 * std::max(situation.loss_scale, 1.0)});
    if (&shape == &shapes.back()) gradient.back() = situation.stray;
    auto& tensor = inputs.tensors.emplace_back();
    tensor.gradient = gradients.emplace_back(t.variable(type, gradient));
    // LAMB's trust has special cases for weights of zeros, and for large ones.
    tensor.weight = t.variable(type, t.random_normal(size, {0, size == 5 ? 0 : 0.05 + 50 * (size == 7)}));
    tensor.m = t.variable(type, t.random_normal(size, {0, 0.01 * moved}));
    tensor.v = t.variable(type, t.random_normal(size, {1e-3 * moved, 1e-4 * moved}));
    if (size_of(t.rounding()) == 2 && &shape != &shapes.front()) {
      tensor.copy = t.variable({t.rounding(), shape}, t.random_normal(size, {0, 1}));
    }
  }
  inputs.clipping = observed_clipping(t, gradients, situation);
  inputs.learning_rate = number(t, 0.04);
  inputs.count = t.variable({DType::i32, {1}}, {static_cast<double>(situation.steps_taken)});
  return inputs;
}

template <typename Kind>
void add_rule(Cases& cases, const char* name, decltype(Kind::rule) rule) {
  for (const Situation& situation : kSituations) {
    cases.push_back({fmt::format("{}_{}", name, situation.name), [=](Trial& t) {
                       update(Kind{{{0, 0, 0, 0.5F, 0.25F}, 0.5F}, rule},
                              update_inputs(t, situation, {{1}, {5}, {7}, {4096}, {100003}}));
                       return Value{};
                     }});
  }
}

void add_muon(Cases& cases, int64_t rows, int64_t columns, bool nesterov) {
  for (const Situation& situation : kSituations) {
    cases.push_back({fmt::format("muon_{}x{}_{}", rows, columns, situation.name), [=](Trial& t) {
                       const op::Update common{{0, 0.5F, 0.25F}, 0.5F};
                       const UpdateInputs inputs =
                           update_inputs(t, situation, {{rows, columns}, {3, rows, columns}, {rows, columns}});
                       const DType dtype = t.dtype() == DType::f16 ? DType::f32 : t.dtype();
                       const Value directions = muon_directions({common, 0.9, nesterov}, inputs, dtype, rows);
                       t.observe(directions);
                       muon_step({common, 20}, inputs, directions);
                       return Value{};
                     }});
  }
}

/// Gradients of the trial's own type, and one in f32.
Value unscale_clip(Trial& t, const Situation& situation, bool stray_is_first) {
  std::vector<Value> gradients;
  for (const int64_t size : {100003, 1, 7, 4096}) {
    std::vector<double> values = t.random_normal(size, {0, 0.1 * std::max(situation.loss_scale, 1.0)});
    if (size == 100003) (stray_is_first ? values.front() : values.back()) = situation.stray;
    gradients.push_back(t.variable({size == 7 ? DType::f32 : t.rounding(), {size}}, values));
  }
  scale_in_place(observed_clipping(t, gradients, situation).factor, gradients);
  return {};
}

}  // namespace

Cases clip_cases() {
  Cases cases;
  for (const Situation& situation : kSituations) {
    for (const bool first : {true, false}) {
      cases.push_back({fmt::format("unscale_clip_{}_{}", situation.name, first ? "first" : "last"),
                       [=](Trial& t) { return unscale_clip(t, situation, first); }});
    }
  }
  // The first is finite only once it is unscaled, in f16 the second only before, and the third would go uphill.
  for (const Situation& situation : {Situation{"huge_scale", 1, 0x1p60, 0, 0x1p70},
                                     {"small_scale", 0, 0.25, 0, 32768},
                                     {"negative_scale", 1, -2, 0}}) {
    cases.push_back(
        {fmt::format("unscale_clip_{}", situation.name), [=](Trial& t) { return unscale_clip(t, situation, false); }});
  }
  cases.push_back({"clip_of_nothing", [](Trial& t) {
                     observed_clipping(t, {}, {"", 1, 8});
                     return Value{};
                   }});
  for (const auto [found_inf, scale, tracker] :
       {std::array<double, 3>{0, 64, 0}, {0, 64, 1}, {0, 64, 2}, {0, 64, 7}, {1, 64, 2}, {1, 2, 0}, {0, 0x1p24, 2}}) {
    cases.push_back({fmt::format("update_loss_scale_{}_{}_{}", found_inf, scale, tracker), [=](Trial& t) {
                       const Value flag = number(t, found_inf);
                       const Value variable = t.variable({DType::f32, {1}}, {scale});
                       update_loss_scale({3, 0.25F}, flag, variable, t.variable({DType::i32, {1}}, {tracker}));
                       return Value{};
                     }});
  }
  return cases;
}

Cases optimizer_cases() {
  Cases cases;
  add_rule<op::AdamW>(cases, "adamw", {});
  add_rule<op::AdamW>(cases, "adamw_raw_epsilon", {0, 0.9, 1e-2, true});
  add_rule<op::Sgd>(cases, "sgd", {});
  add_rule<op::Sgd>(cases, "sgd_dampened", {0.8, 0.3});
  add_rule<op::Sgd>(cases, "sgd_nesterov", {0.8, 0, true});
  add_rule<op::Adagrad>(cases, "adagrad", {1e-3});
  add_rule<op::Lamb>(cases, "lamb", {});
  add_muon(cases, 3, 7, true);
  add_muon(cases, 200, 96, false);
  return cases;
}

}  // namespace whelp::testing
