#include <cmath>
#include <numeric>

#include "backends/reference/kernels.h"
#include "device/expert_sizes.h"

namespace whelp::reference {
namespace {

using op::TokenSide;

int64_t integer(double value) { return static_cast<int64_t>(value); }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// The indices up to `count` by their keys, and in their own order where those are equal.
template <typename Key>
std::vector<int64_t> sorted_indices(int64_t count, Key key) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::stable_sort(indices, {}, key);
  return indices;
}

/// What a token's weights are divided by.
double divisor(const op::Route& route, const Array& probabilities, const Array& chosen, int64_t token) {
  if (!route.normalizes) return 1;
  double sum = 0;
  for (int j = 0; j < route.top_k; ++j) sum += probabilities(token, integer(chosen(token, j)));
  return sum;
}

void store_routes(const Array& chosen, const Instruction& call) {
  using enum op::Route::Output;
  Array offsets(call.outputs[kOffsets]);
  Array choices(call.outputs[kChoices]);
  Array slots(call.outputs[kSlots]);
  for (int64_t slot = 0; const int64_t choice : sorted_indices(chosen.size(), [&](int64_t i) { return chosen[i]; })) {
    choices[slot] = static_cast<double>(choice);
    slots[choice] = static_cast<double>(slot++);
    ++offsets[integer(chosen[choice]) + 1];
  }
  std::partial_sum(offsets.values.begin(), offsets.values.end(), offsets.values.begin());
  store(offsets, call.outputs[kOffsets]);
  store(choices, call.outputs[kChoices]);
  store(slots, call.outputs[kSlots]);
}

/// Calls visit(expert, row of the matmul's input, row of its result) for each slot.
template <typename Visitor>
void for_each_slot(const op::ExpertMatmul& matmul, const Instruction& call, Visitor visit) {
  const ExpertSizes sizes(call);
  const Array offsets = load(call.inputs[op::Routes::kOffsets]);
  const Array choices = load(call.inputs[op::Routes::kChoices]);
  for (int64_t expert = 0; expert < sizes.experts; ++expert) {
    for (int64_t slot = integer(offsets[expert]); slot < integer(offsets[expert + 1]); ++slot) {
      const int64_t token = integer(choices[slot]) / sizes.top_k;
      visit(expert, matmul.tokens == TokenSide::input ? token : slot,
            matmul.tokens == TokenSide::output ? token : slot);
    }
  }
}

}  // namespace

void run(const op::Route& route, const Instruction& call) {
  using enum op::Route::Output;
  const Array logits = load(call.inputs[0]);
  Array weights(call.outputs[kWeights]);
  Array probabilities(call.outputs[kProbabilities]);
  Array picks(logits.rows, logits.columns);
  Array chosen(call.outputs[kChosen]);
  for (int64_t t = 0; t < logits.rows; ++t) {
    const std::vector<int64_t> best =
        sorted_indices(logits.columns, [&](int64_t e) { return std::isnan(logits(t, e)) ? HUGE_VAL : -logits(t, e); });
    const auto odds = [&](int64_t e) { return std::exp(logits(t, e) - logits(t, best.front())); };
    double sum = 0;
    for (int64_t e = 0; e < logits.columns; ++e) sum += odds(e);
    for (int64_t e = 0; e < logits.columns; ++e) probabilities(t, e) = odds(e) / sum;
    for (int j = 0; j < route.top_k; ++j) {
      chosen(t, j) = static_cast<double>(best[j]);
      picks(t, best[j]) = 1;
    }
    const double total = divisor(route, probabilities, chosen, t);
    for (int j = 0; j < route.top_k; ++j) weights(t, j) = probabilities(t, best[j]) / total;
  }
  store(weights, call.outputs[kWeights]);
  store(probabilities, call.outputs[kProbabilities]);
  store(picks, call.outputs[kPicks]);
  store(chosen, call.outputs[kChosen]);
  store_routes(chosen, call);
}

void run(const op::RouteGrad& grad, const Instruction& call) {
  using enum op::RouteGrad::Input;
  const Array p = load(call.inputs[kProbabilities]);
  const Array chosen = load(call.inputs[kChosen]);
  const Array dweights = load(call.inputs[kDweights]);
  Array dp = call.inputs[kDprobabilities] ? load(call.inputs[kDprobabilities]) : Array(p.rows, p.columns);
  Array dlogits(call.outputs[0]);
  for (int64_t t = 0; t < p.rows; ++t) {
    const double total = divisor(grad.route, p, chosen, t);
    for (int j = 0; dweights && j < grad.route.top_k; ++j) {
      const int64_t expert = integer(chosen(t, j));
      dp(t, expert) += dweights(t, j) / total;
      for (int i = 0; grad.route.normalizes && i < grad.route.top_k; ++i) {
        dp(t, integer(chosen(t, i))) -= dweights(t, j) * p(t, expert) / (total * total);
      }
    }
    double mean = 0;
    for (int64_t e = 0; e < p.columns; ++e) mean += p(t, e) * dp(t, e);
    for (int64_t e = 0; e < p.columns; ++e) dlogits(t, e) = p(t, e) * (dp(t, e) - mean);
  }
  store(dlogits, call.outputs[0]);
}

void run(const op::ExpertMatmul& matmul, const Instruction& call) {
  using enum op::ExpertMatmul::Input;
  const Array x = load(call.inputs[kX]);
  const Array matrices = load(call.inputs[kMatrices]);
  const Array scales = load(call.inputs[kScales]);
  Array y(call.outputs[0]);
  const int64_t n = y.columns;
  const int64_t k = x.columns;
  for_each_slot(matmul, call, [&](int64_t expert, int64_t from, int64_t to) {
    for (int64_t j = 0; j < n; ++j) {
      double sum = 0;
      for (int64_t l = 0; l < k; ++l) {
        sum += x(from, l) * (matmul.transposed ? matrices(expert * k + l, j) : matrices(expert * n + j, l));
      }
      y(to, j) += matmul.factor * sum * (scales ? scales[expert * n + j] : 1);
    }
  });
  store(y, call.outputs[0]);
}

void run(const op::ExpertMatricesGrad& grad, const Instruction& call) {
  const Array x = load(call.inputs[op::ExpertMatricesGrad::kX]);
  const Array dy = load(call.inputs[op::ExpertMatricesGrad::kDy]);
  Array dmatrices(call.outputs[0]);
  for_each_slot(grad.matmul, call, [&](int64_t expert, int64_t from, int64_t to) {
    for (int64_t j = 0; j < dy.columns; ++j) {
      const double factor = grad.matmul.factor * dy(to, j);
      for (int64_t l = 0; l < x.columns; ++l) dmatrices(expert * dy.columns + j, l) += factor * x(from, l);
    }
  });
  store(dmatrices, call.outputs[0]);
}

void run(const op::ExpertSwiGlu&, const Instruction& call) {
  const Array choices = load(call.inputs[op::Routes::kChoices]);
  const Array gate_up = load(call.inputs[op::ExpertSwiGlu::kGateUp]);
  const Array weights = load(call.inputs[op::ExpertSwiGlu::kWeights]);
  Array y(call.outputs[0]);
  for (int64_t slot = 0; slot < y.rows; ++slot) {
    for (int64_t c = 0; c < y.columns; ++c) {
      const double gate = gate_up(slot, c);
      y(slot, c) = weights[integer(choices[slot])] * gate * sigmoid(gate) * gate_up(slot, y.columns + c);
    }
  }
  store(y, call.outputs[0]);
}

void run(const op::ExpertSwiGluGrad&, const Instruction& call) {
  using Op = op::ExpertSwiGluGrad;
  const Array choices = load(call.inputs[op::Routes::kChoices]);
  const Array gate_up = load(call.inputs[Op::kGateUp]);
  const Array weights = load(call.inputs[Op::kWeights]);
  const Array dy = load(call.inputs[Op::kDy]);
  Array dgate_up(call.outputs[Op::kDgateUp]);
  Array dweights(call.outputs[Op::kDweights]);
  for (int64_t slot = 0; slot < dy.rows; ++slot) {
    const int64_t choice = integer(choices[slot]);
    for (int64_t c = 0; c < dy.columns; ++c) {
      const double gate = gate_up(slot, c);
      const double up = gate_up(slot, dy.columns + c);
      const double opening = sigmoid(gate);
      dgate_up(slot, c) = weights[choice] * dy(slot, c) * up * opening * (1 + gate * (1 - opening));
      dgate_up(slot, dy.columns + c) = weights[choice] * dy(slot, c) * gate * opening;
      dweights[choice] += dy(slot, c) * gate * opening * up;
    }
  }
  store(dgate_up, call.outputs[Op::kDgateUp]);
  store(dweights, call.outputs[Op::kDweights]);
}

}  // namespace whelp::reference
