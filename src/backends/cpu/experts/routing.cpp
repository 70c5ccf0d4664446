#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/cpu/runtime/kernels.h"

// Choosing experts. It is small beside their matmuls, so one thread sorts the choices.

namespace whelp::cpu {
namespace {

using PerExpert = std::array<float, op::Route::kMostExperts>;

/// Keeps the best so far in order. Most experts are turned away by one comparison.
void choose(std::span<float> logits, std::span<int32_t> chosen) {
  std::ranges::replace_if(logits, [](float x) { return std::isnan(x); }, -std::numeric_limits<float>::infinity());
  const auto top_k = static_cast<int32_t>(chosen.size());
  for (int32_t expert = 0; expert < std::ssize(logits); ++expert) {
    int32_t place = std::min(expert, top_k);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
      if (place < top_k) chosen[place] = chosen[place - 1];
    }
    if (place < top_k) chosen[place] = expert;
  }
}

/// What a token's weights are divided by.
float divisor(const op::Route& route, const float* probabilities, const int32_t* chosen) {
  if (!route.normalizes) return 1;
  return std::accumulate(chosen, chosen + route.top_k, 0.F,
                         [&](float sum, int32_t expert) { return sum + probabilities[expert]; });
}

/// A counting sort.
void sort_choices(const Instruction& call) {
  using enum op::Route::Output;
  const std::span chosen(data<const int32_t>(call.outputs[kChosen]), call.outputs[kChosen].elements());
  const std::span offsets(data<int32_t>(call.outputs[kOffsets]), call.outputs[kOffsets].elements());
  auto* choices = data<int32_t>(call.outputs[kChoices]);
  auto* slots = data<int32_t>(call.outputs[kSlots]);

  std::ranges::fill(offsets, 0);
  for (int32_t choice = 0; const int32_t expert : chosen) slots[choice++] = offsets[expert + 1]++;
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (int32_t choice = 0; choice < std::ssize(chosen); ++choice) {
    slots[choice] += offsets[chosen[choice]];
    choices[slots[choice]] = choice;
  }
}

}  // namespace

Kernel prepare(const op::Route& route, const Instruction& plan, Machine machine) {
  using enum op::Route::Output;
  const int64_t experts = plan.inputs[0].columns();
  const auto widen = machine.simd->widen(plan.inputs[0].dtype);
  const RowRoutines& f32 = machine.simd->f32;
  const Split split(machine.threads, plan.inputs[0].rows(), 8 * experts);
  return {[=, &f32](const Instruction& call) {
    split.for_each([&](int, int64_t token) {
      float* weights = data<float>(call.outputs[kWeights]) + token * route.top_k;
      float* probabilities = data<float>(call.outputs[kProbabilities]) + token * experts;
      int32_t* chosen = data<int32_t>(call.outputs[kChosen]) + token * route.top_k;
      PerExpert logits;
      widen(Matrix(call.inputs[0]).at(token), logits.data(), experts);
      const float sum = f32.exponentiate(logits.data(), probabilities, experts).sum;
      f32.narrow(probabilities, 1 / sum, probabilities, experts);

      choose(std::span(logits).first(experts), std::span(chosen, route.top_k));
      const float total = divisor(route, probabilities, chosen);
      for (int j = 0; j < route.top_k; ++j) weights[j] = probabilities[chosen[j]] / total;
      if (!call.outputs[kPicks]) return;
      float* picks = data<float>(call.outputs[kPicks]) + token * experts;
      std::fill_n(picks, experts, 0.F);
      for (int j = 0; j < route.top_k; ++j) picks[chosen[j]] = 1;
    });
    sort_choices(call);
  }};
}

Kernel prepare(const op::RouteGrad& grad, const Instruction& plan, Machine machine) {
  using enum op::RouteGrad::Input;
  const op::Route route = grad.route;
  const int64_t experts = plan.outputs[0].columns();
  const auto narrow = machine.simd->narrow(plan.outputs[0].dtype);
  const Split split(machine.threads, plan.outputs[0].rows(), 8 * experts);
  return {[=](const Instruction& call) {
    split.for_each([&](int, int64_t token) {
      const float* p = data<float>(call.inputs[kProbabilities]) + token * experts;
      PerExpert dp{};
      if (call.inputs[kDprobabilities]) {
        std::copy_n(data<float>(call.inputs[kDprobabilities]) + token * experts, experts, dp.begin());
      }
      if (call.inputs[kDweights]) {
        const float* dweights = data<float>(call.inputs[kDweights]) + token * route.top_k;
        const int32_t* chosen = data<int32_t>(call.inputs[kChosen]) + token * route.top_k;
        const float total = divisor(route, p, chosen);
        float shared = 0;
        for (int j = 0; route.normalizes && j < route.top_k; ++j) shared += dweights[j] * (p[chosen[j]] / total);
        for (int j = 0; j < route.top_k; ++j) dp[chosen[j]] += (dweights[j] - shared) / total;
      }
      const float mean = std::inner_product(p, p + experts, dp.begin(), 0.F);
      for (int64_t e = 0; e < experts; ++e) dp[e] = p[e] * (dp[e] - mean);
      narrow(dp.data(), 1, Matrix(call.outputs[0]).at(token), experts);
    });
  }};
}

}  // namespace whelp::cpu
