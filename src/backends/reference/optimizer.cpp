#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

using Op = op::Update;

/// One tensor in one step.
struct Tensor {
  Array p, g, m, v;
  double t, lr, decay;
};

/// Calls `rule` for each tensor, unless the step is skipped, and stores what it leaves.
template <typename Rule>
void for_each_tensor(const op::Update& update, const Instruction& call, Rule rule) {
  if (load(call.inputs[Op::kFoundInf])[0] != 0) return;
  const double factor = load(call.inputs[Op::kFactor])[0];
  const double lr = load(call.inputs[Op::kLearningRate])[0] * update.lr_factor;
  Array count = load(call.inputs[Op::kCount]);
  const double t = count ? ++count[0] : 0;
  store(count, call.inputs[Op::kCount]);

  for (size_t index = 0; index < update.weight_decay.size(); ++index) {
    const auto operands = updated_tensor(call, index);
    Tensor x{load(operands[Op::kWeight]),
             load(operands[Op::kGradient]),
             load(operands[Op::kM]),
             load(operands[Op::kV]),
             t,
             lr,
             update.weight_decay[index]};
    for (double& g : x.g.values) g *= factor;
    rule(x);
    store(x.p, operands[Op::kWeight]);
    store(x.p, operands[Op::kCopy]);
    store(x.m, operands[Op::kM]);
    store(x.v, operands[Op::kV]);
  }
}

/// Updates both moments of an element, and returns m̂ / (√v̂ + ε).
double adam_direction(Tensor& x, int64_t i, const AdamWRule& rule) {
  x.m[i] = rule.beta1 * x.m[i] + (1 - rule.beta1) * x.g[i];
  x.v[i] = rule.beta2 * x.v[i] + (1 - rule.beta2) * x.g[i] * x.g[i];
  const double correction1 = 1 - std::pow(rule.beta1, x.t);
  const double correction2 = 1 - std::pow(rule.beta2, x.t);
  if (rule.raw_epsilon) return std::sqrt(correction2) / correction1 * x.m[i] / (std::sqrt(x.v[i]) + rule.epsilon);
  return x.m[i] / correction1 / (std::sqrt(x.v[i] / correction2) + rule.epsilon);
}

double norm_of(std::span<const double> x) { return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0)); }

}  // namespace

void run(const op::AdamW& adamw, const Instruction& call) {
  for_each_tensor(adamw, call, [&](Tensor& x) {
    for (int64_t i = 0; i < x.p.size(); ++i) {
      x.p[i] = x.p[i] * (1 - x.lr * x.decay) - x.lr * adam_direction(x, i, adamw.rule);
    }
  });
}

void run(const op::Sgd& sgd, const Instruction& call) {
  const SgdRule& rule = sgd.rule;
  for_each_tensor(sgd, call, [&](Tensor& x) {
    for (int64_t i = 0; i < x.p.size(); ++i) {
      const double g = x.g[i] + x.decay * x.p[i];
      double direction = g;
      if (x.m) {
        x.m[i] = x.t == 1 ? g : rule.momentum * x.m[i] + (1 - rule.dampening) * g;
        direction = rule.nesterov ? g + rule.momentum * x.m[i] : x.m[i];
      }
      x.p[i] -= x.lr * direction;
    }
  });
}

void run(const op::Adagrad& adagrad, const Instruction& call) {
  for_each_tensor(adagrad, call, [&](Tensor& x) {
    for (int64_t i = 0; i < x.p.size(); ++i) {
      const double g = x.g[i] + x.decay * x.p[i];
      x.v[i] += g * g;
      x.p[i] -= x.lr * g / (std::sqrt(x.v[i]) + adagrad.rule.epsilon);
    }
  });
}

void run(const op::Lamb& lamb, const Instruction& call) {
  const AdamWRule moments{lamb.rule.beta1, lamb.rule.beta2, lamb.rule.epsilon};
  for_each_tensor(lamb, call, [&](Tensor& x) {
    std::vector<double> u(x.p.size());
    for (int64_t i = 0; i < x.p.size(); ++i) u[i] = adam_direction(x, i, moments) + x.decay * x.p[i];
    const double p_norm = norm_of(x.p.values);
    const double u_norm = norm_of(u);
    const double trust = p_norm > 0 && u_norm > 0 ? std::min<double>(p_norm / u_norm, op::Lamb::kMaxTrust) : 1;
    for (int64_t i = 0; i < x.p.size(); ++i) x.p[i] -= x.lr * trust * u[i];
  });
}

void run(const op::MuonDirections& muon, const Instruction& call) {
  Array directions(call.outputs[0]);
  int64_t at = 0;
  for_each_tensor(muon, call, [&](Tensor& x) {
    for (int64_t i = 0; i < x.g.size(); ++i) {
      x.m[i] = std::lerp(x.g[i], x.m[i], muon.momentum);
      directions[at++] = muon.nesterov ? std::lerp(x.g[i], x.m[i], muon.momentum) : x.m[i];
    }
  });
  const int64_t size = directions.size() / call.outputs[0].shape[0];
  for (int64_t first = 0; first < directions.size(); first += size) {
    const std::span matrix = std::span(directions.values).subspan(first, size);
    const double norm = std::max<double>(norm_of(matrix), op::MuonDirections::kEpsilon);
    for (double& value : matrix) value /= norm;
  }
  store(directions, call.outputs[0]);
}

void run(const op::MuonStep& muon, const Instruction& call) {
  const Array directions = load(call.inputs[Op::kDirections]);
  int64_t at = 0;
  for_each_tensor(muon, call, [&](Tensor& x) {
    for (double& p : x.p.values) p = p * (1 - x.lr * x.decay) - x.lr * muon.gain * directions[at++];
  });
}

}  // namespace whelp::reference
