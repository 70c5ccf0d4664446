#include <cmath>
#include <numeric>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

double silu(double x) { return x / (1 + std::exp(-x)); }
double silu_slope(double x) {
  const double sigmoid = 1 / (1 + std::exp(-x));
  return sigmoid + x * sigmoid * (1 - sigmoid);
}

int32_t position_of(const Array& positions, int64_t token, int64_t length) {
  return positions ? static_cast<int32_t>(positions[token]) : static_cast<int32_t>(token % length);
}

struct Filter {
  Filter(const op::Convolution& settings, const Instruction& call)
      : convolution(settings),
        x(load(call.inputs[op::Convolution::kX])),
        weight(load(call.inputs[op::Convolution::kWeight])),
        bias(load(call.inputs[op::Convolution::kBias])),
        positions(load(call.inputs[op::Convolution::kPositions])) {}

  [[nodiscard]] int reach(int64_t token) const {
    return convolution.reach(static_cast<int32_t>(token % convolution.length),
                             position_of(positions, token, convolution.length));
  }
  /// Before SiLU.
  [[nodiscard]] double sum(const Array& rows, int64_t row, int64_t channel, int reach) const {
    double total = bias ? bias[channel] : 0;
    for (int back = 0; back <= reach; ++back)
      total += weight(channel, convolution.taps - 1 - back) * rows(row - back, channel);
    return total;
  }
  [[nodiscard]] double activate(double sum) const { return convolution.silu ? silu(sum) : sum; }

  op::Convolution convolution;
  Array x, weight, bias, positions;
};

/// Some columns of a row, divided by √(Σ x² / divisor + epsilon).
struct Normalized {
  Normalized(const Array& x, int64_t row, int64_t column, int64_t size, double sum_divisor, double epsilon)
      : first(row * x.columns + column), divisor(sum_divisor) {
    double squares = 0;
    for (int64_t i = 0; i < size; ++i) squares += x[first + i] * x[first + i];
    scale = 1 / std::sqrt(squares / divisor + epsilon);
    for (int64_t i = 0; i < size; ++i) values.push_back(scale * x[first + i]);
  }

  double operator[](int64_t i) const { return values[i]; }

  /// From the gradient of the values.
  void add_gradient(const std::vector<double>& gradient, Array& dx) const {
    const double along = std::inner_product(values.begin(), values.end(), gradient.begin(), 0.0) / divisor;
    for (int64_t i = 0; i < std::ssize(values); ++i) dx[first + i] += scale * (gradient[i] - along * values[i]);
  }

  int64_t first;
  double divisor;
  double scale = 0;
  std::vector<double> values;
};

/// One value head of one token.
struct HeadStep {
  Normalized q, k;
  double query_scale, decay, beta;
  /// The columns of its values in qkv, and in y.
  int64_t value_column, column;
  /// After the decay.
  Array decayed;
  /// v - Sᵀ k
  std::vector<double> errors;

  [[nodiscard]] double state(int64_t i, int64_t j) const { return decayed(i, j) + k[i] * beta * errors[j]; }
};

struct Recurrence {
  Recurrence(const op::DeltaRule& settings, const Instruction& call)
      : rule(settings),
        qkv(load(call.inputs[op::DeltaRule::kQkv])),
        log_decay(load(call.inputs[op::DeltaRule::kLogDecay])),
        beta(load(call.inputs[op::DeltaRule::kBeta])),
        positions(load(call.inputs[op::DeltaRule::kPositions])),
        y(qkv.rows, rule.value_width()) {}

  [[nodiscard]] Array zeros() const { return {rule.key_size, rule.value_size}; }

  /// Takes a token into the state, and fills in its y.
  HeadStep advance(Array& state, int64_t token, int64_t head) {
    const int64_t key_column = head / rule.group() * rule.key_size;
    const auto unit = [&](int64_t column) {
      return Normalized(qkv, token, column, rule.key_size, 1, op::DeltaRule::kEpsilon);
    };
    HeadStep step{.q = unit(key_column),
                  .k = unit(rule.key_width() + key_column),
                  .query_scale = 1 / std::sqrt(rule.key_size),
                  .decay = std::exp(log_decay(token, head)),
                  .beta = beta(token, head),
                  .value_column = int64_t{2} * rule.key_width() + head * rule.value_size,
                  .column = head * rule.value_size,
                  .decayed = state};
    for (double& element : step.decayed.values) element *= step.decay;
    for (int j = 0; j < rule.value_size; ++j) step.errors.push_back(qkv(token, step.value_column + j));
    for_each_element([&](int i, int j) { step.errors[j] -= step.k[i] * step.decayed(i, j); });
    for_each_element([&](int i, int j) {
      state(i, j) = step.state(i, j);
      y(token, step.column + j) += step.query_scale * step.q[i] * state(i, j);
    });
    return step;
  }

  template <typename Visitor>
  void for_each_element(Visitor visit) const {
    for (int i = 0; i < rule.key_size; ++i) {
      for (int j = 0; j < rule.value_size; ++j) visit(i, j);
    }
  }

  /// Calls visit(first token, end, value head).
  template <typename Visitor>
  void for_each_document(Visitor visit) const {
    for (int64_t first = 0, end = 1; first < qkv.rows; first = end++) {
      while (end < qkv.rows &&
             !op::DeltaRule::starts_document(end % rule.length, position_of(positions, end, rule.length)))
        ++end;
      for (int head = 0; head < rule.value_heads; ++head) visit(first, end, head);
    }
  }

  op::DeltaRule rule;
  Array qkv, log_decay, beta, positions, y;
};

/// Calls visit(the head's first element, its RMSNorm without the weight).
template <typename Visitor>
void for_each_head(const Array& x, int64_t size, double epsilon, Visitor visit) {
  for (int64_t first = 0; first < x.size(); first += size) {
    visit(first, Normalized(x, 0, first, size, static_cast<double>(size), epsilon));
  }
}

}  // namespace

void run(const op::Convolution& convolution, const Instruction& call) {
  const Filter filter(convolution, call);
  Array y(call.outputs[0]);
  for (int64_t token = 0; token < y.rows; ++token) {
    for (int64_t c = 0; c < y.columns; ++c)
      y(token, c) = filter.activate(filter.sum(filter.x, token, c, filter.reach(token)));
  }
  store(y, call.outputs[0]);
}

void run(const op::ConvolutionGrad& grad, const Instruction& call) {
  using Op = op::ConvolutionGrad;
  const Filter filter(grad.convolution, call);
  const Array dy = load(call.inputs[Op::kDy]);
  Array dx(dy.rows, dy.columns);
  Array dweight(dy.columns, grad.convolution.taps);
  Array dbias(1, dy.columns);
  for (int64_t token = 0; token < dy.rows; ++token) {
    const int reach = filter.reach(token);
    for (int64_t c = 0; c < dy.columns; ++c) {
      const double dsum =
          dy(token, c) * (grad.convolution.silu ? silu_slope(filter.sum(filter.x, token, c, reach)) : 1);
      dbias[c] += dsum;
      for (int back = 0; back <= reach; ++back) {
        const int tap = grad.convolution.taps - 1 - back;
        dx(token - back, c) += dsum * filter.weight(c, tap);
        dweight(c, tap) += dsum * filter.x(token - back, c);
      }
    }
  }
  store(dx, call.outputs[Op::kDx]);
  store(dweight, call.outputs[Op::kDweight]);
  store(dbias, call.outputs[Op::kDbias]);
}

void run(const op::CachedConvolution& cached, const Instruction& call) {
  using Op = op::CachedConvolution;
  const Filter filter(cached.convolution, call);
  const int64_t length = cached.convolution.length;
  const int kept = cached.convolution.taps - 1;
  Array pool = load(call.inputs[Op::kPool]);
  Array y(call.outputs[0]);
  for (int64_t sequence = 0; sequence < y.rows / length; ++sequence) {
    const op::SlotUse use = slot_use<Op>(call, sequence, length);
    if (use.tokens == 0) continue;
    Array rows(kept + use.tokens, y.columns);
    for (int64_t i = 0; use.continues && i < pool.columns; ++i) rows[i] = pool(use.read, i);
    for (int64_t t = 0; t < use.tokens; ++t) {
      for (int64_t c = 0; c < y.columns; ++c) {
        rows(kept + t, c) = filter.x(sequence * length + t, c);
        y(sequence * length + t, c) = filter.activate(filter.sum(rows, kept + t, c, kept));
      }
    }
    for (int64_t i = 0; i < pool.columns; ++i) pool(use.written, i) = rows(use.tokens, i);
  }
  store(pool, call.inputs[Op::kPool]);
  store(y, call.outputs[0]);
}

void run(const op::DeltaRule& rule, const Instruction& call) {
  Recurrence recurrence(rule, call);
  recurrence.for_each_document([&](int64_t first, int64_t end, int head) {
    Array state = recurrence.zeros();
    for (int64_t token = first; token < end; ++token) recurrence.advance(state, token, head);
  });
  store(recurrence.y, call.outputs[0]);
}

void run(const op::DeltaRuleGrad& grad, const Instruction& call) {
  using Op = op::DeltaRuleGrad;
  Recurrence recurrence(grad.rule, call);
  const Array dy = load(call.inputs[Op::kDy]);
  Array dqkv(call.outputs[Op::kDqkv]);
  Array dlog_decay(call.outputs[Op::kDlogDecay]);
  Array dbeta(call.outputs[Op::kDbeta]);
  recurrence.for_each_document([&](int64_t first, int64_t end, int head) {
    Array state = recurrence.zeros();
    std::vector<HeadStep> steps;
    for (int64_t token = first; token < end; ++token) steps.push_back(recurrence.advance(state, token, head));

    Array dstate = recurrence.zeros();
    for (int64_t token = end - 1; token >= first; --token) {
      const HeadStep& step = steps[token - first];
      std::vector<double> dq(grad.rule.key_size);
      std::vector<double> dk(grad.rule.key_size);
      recurrence.for_each_element([&](int i, int j) {
        const double scaled = step.query_scale * dy(token, step.column + j);
        dq[i] += scaled * step.state(i, j);
        dstate(i, j) += scaled * step.q[i];
        dk[i] += dstate(i, j) * step.beta * step.errors[j];
        dbeta(token, head) += dstate(i, j) * step.k[i] * step.errors[j];
        dqkv(token, step.value_column + j) += dstate(i, j) * step.k[i] * step.beta;
      });
      recurrence.for_each_element([&](int i, int j) {
        const double dv = dqkv(token, step.value_column + j);
        dk[i] -= dv * step.decayed(i, j);
        dstate(i, j) -= dv * step.k[i];
        dlog_decay(token, head) += dstate(i, j) * step.decayed(i, j);
        dstate(i, j) *= step.decay;
      });
      step.q.add_gradient(dq, dqkv);
      step.k.add_gradient(dk, dqkv);
    }
  });
  store(dqkv, call.outputs[Op::kDqkv]);
  store(dlog_decay, call.outputs[Op::kDlogDecay]);
  store(dbeta, call.outputs[Op::kDbeta]);
}

void run(const op::CachedDeltaRule& cached, const Instruction& call) {
  using Op = op::CachedDeltaRule;
  Recurrence recurrence(cached.rule, call);
  const int64_t length = cached.rule.length;
  Array pool = load(call.inputs[Op::kPool]);
  for (int64_t sequence = 0; sequence < recurrence.y.rows / length; ++sequence) {
    const op::SlotUse use = slot_use<Op>(call, sequence, length);
    for (int head = 0; use.tokens > 0 && head < cached.rule.value_heads; ++head) {
      Array state = recurrence.zeros();
      const int64_t start = head * state.size();
      for (int64_t i = 0; use.continues && i < state.size(); ++i) state[i] = pool(use.read, start + i);
      for (int64_t t = 0; t < use.tokens; ++t) recurrence.advance(state, sequence * length + t, head);
      for (int64_t i = 0; i < state.size(); ++i) pool(use.written, start + i) = state[i];
    }
  }
  store(pool, call.inputs[Op::kPool]);
  store(recurrence.y, call.outputs[0]);
}

void run(const op::GatedNorm& norm, const Instruction& call) {
  using Op = op::GatedNorm;
  const Array weight = load(call.inputs[Op::kWeight]);
  const Array gate = load(call.inputs[Op::kGate]);
  Array y(call.outputs[0]);
  for_each_head(load(call.inputs[Op::kX]), weight.size(), norm.epsilon, [&](int64_t first, const Normalized& normal) {
    for (int64_t i = 0; i < weight.size(); ++i) y[first + i] = silu(gate[first + i]) * weight[i] * normal[i];
  });
  store(y, call.outputs[0]);
}

void run(const op::GatedNormGrad& grad, const Instruction& call) {
  using Op = op::GatedNormGrad;
  const Array weight = load(call.inputs[Op::kWeight]);
  const Array gate = load(call.inputs[Op::kGate]);
  const Array dy = load(call.inputs[Op::kDy]);
  Array dx(dy.rows, dy.columns);
  Array dgate(dy.rows, dy.columns);
  Array dweight(1, weight.size());
  const Array x = load(call.inputs[Op::kX]);
  for_each_head(x, weight.size(), grad.norm.epsilon, [&](int64_t first, const Normalized& normal) {
    std::vector<double> dnormal;
    for (int64_t i = 0; i < weight.size(); ++i) {
      const double dweighted = dy[first + i] * silu(gate[first + i]);
      dnormal.push_back(dweighted * weight[i]);
      dweight[i] += dweighted * normal[i];
      dgate[first + i] = dy[first + i] * silu_slope(gate[first + i]) * weight[i] * normal[i];
    }
    normal.add_gradient(dnormal, dx);
  });
  store(dx, call.outputs[Op::kDx]);
  store(dgate, call.outputs[Op::kDgate]);
  store(dweight, call.outputs[Op::kDweight]);
}

}  // namespace whelp::reference
