#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

/// The first token that `token` sees.
int64_t first_seen(int64_t token, int64_t length, const Array& positions) {
  const int64_t t = token % length;
  return token - (positions ? std::clamp<int64_t>(static_cast<int64_t>(positions[token]), 0, t) : t);
}

/// One head of one token.
struct Place {
  int64_t token;
  /// Its row among head vectors, its first neuron, and that neuron's row of the state.
  int64_t vector, first_neuron, state_row;
  int64_t neurons;
};

template <typename Visitor>
void for_each_head(const Array& keys, int heads, int64_t length, Visitor visit) {
  const int64_t neurons = keys.columns / heads;
  for (int64_t t = 0; t < keys.rows; ++t) {
    for (int64_t h = 0; h < heads; ++h) {
      visit(Place{t, t * heads + h, h * neurons, t / length * keys.columns + h * neurons, neurons});
    }
  }
}

double score(const Array& queries, const Place& at, const Array& keys, int64_t key_row) {
  double sum = 0;
  for (int64_t i = at.first_neuron; i < at.first_neuron + at.neurons; ++i)
    sum += queries(at.token, i) * keys(key_row, i);
  return sum;
}

void add_recalled(Array& o, const Array& q, const Place& at, const Array& state) {
  for (int64_t i = 0; state && i < at.neurons; ++i) {
    for (int64_t d = 0; d < o.columns; ++d)
      o(at.vector, d) += q(at.token, at.first_neuron + i) * state(at.state_row + i, d);
  }
}

void add_to_state(Array& state, const Array& q, const Array& x, const Place& at) {
  for (int64_t i = 0; i < at.neurons; ++i) {
    for (int64_t d = 0; d < x.columns; ++d)
      state(at.state_row + i, d) += q(at.token, at.first_neuron + i) * x(at.token, d);
  }
}

Array unpacked(const Operand& codes, const Operand& block_scales, int64_t block) {
  Array values = load(codes);
  const Array scales = load(block_scales);
  for (int64_t i = 0; scales && i < values.size(); ++i) values[i] *= scales[i / block];
  return values;
}

}  // namespace

void run(const op::LinearAttention& attention, const Instruction& call) {
  using Op = op::LinearAttention;
  const Array q = load(call.inputs[Op::kKeys]);
  const Array x = load(call.inputs[Op::kValues]);
  const Array positions = load(call.inputs[Op::kPositions]);
  const Array state = load(call.inputs[Op::kState]);
  Array o(call.outputs[Op::kO]);
  Array scores(call.outputs[Op::kScores]);
  for_each_head(q, attention.heads, attention.length, [&](const Place& at) {
    for (int64_t s = first_seen(at.token, attention.length, positions); s < at.token; ++s) {
      const double weight = scores(at.vector, s % attention.length) = score(q, at, q, s);
      for (int64_t d = 0; d < x.columns; ++d) o(at.vector, d) += weight * x(s, d);
    }
    add_recalled(o, q, at, state);
  });
  store(o, call.outputs[Op::kO]);
  store(scores, call.outputs[Op::kScores]);
}

void run(const op::LinearAttentionGrad& grad, const Instruction& call) {
  using Op = op::LinearAttentionGrad;
  const int64_t length = grad.attention.length;
  const Array q = load(call.inputs[Op::kKeys]);
  const Array x = load(call.inputs[Op::kValues]);
  const Array positions = load(call.inputs[Op::kPositions]);
  const Array state = load(call.inputs[Op::kState]);
  const Array scores = load(call.inputs[Op::kScores]);
  const Array d_o = load(call.inputs[Op::kDo]);
  Array dq(call.outputs[Op::kDkeys]);
  Array dx(call.outputs[Op::kDvalues]);
  for_each_head(q, grad.attention.heads, length, [&](const Place& at) {
    for (int64_t s = first_seen(at.token, length, positions); s < at.token; ++s) {
      double dscore = 0;
      for (int64_t d = 0; d < x.columns; ++d) {
        dscore += d_o(at.vector, d) * x(s, d);
        dx(s, d) += scores(at.vector, s % length) * d_o(at.vector, d);
      }
      for (int64_t i = at.first_neuron; i < at.first_neuron + at.neurons; ++i) {
        dq(at.token, i) += dscore * q(s, i);
        dq(s, i) += dscore * q(at.token, i);
      }
    }
    for (int64_t i = 0; state && i < at.neurons; ++i) {
      for (int64_t d = 0; d < x.columns; ++d)
        dq(at.token, at.first_neuron + i) += d_o(at.vector, d) * state(at.state_row + i, d);
    }
  });
  store(dq, call.outputs[Op::kDkeys]);
  store(dx, call.outputs[Op::kDvalues]);
}

void run(const op::KeyValueSums& sums, const Instruction& call) {
  const Array q = load(call.inputs[0]);
  const Array x = load(call.inputs[1]);
  Array state(call.outputs[0]);
  for_each_head(q, sums.heads, sums.length, [&](const Place& at) { add_to_state(state, q, x, at); });
  store(state, call.outputs[0]);
}

void run(const op::ForgetState& forget, const Instruction& call) {
  Array state = load(call.inputs[0]);
  const Array positions = load(call.inputs[1]);
  const int64_t size = state.size() / (positions.size() / forget.length);
  for (int64_t i = 0; i < state.size(); ++i) state[i] = positions[i / size * forget.length] == 0 ? 0 : state[i];
  store(state, call.outputs[0]);
}

void run(const op::PackState& pack, const Instruction& call) {
  Array values = load(call.inputs[0]);
  Array scales(call.outputs[op::PackState::kScales]);
  for (int64_t first = 0; first < values.size(); first += pack.block) {
    const std::span block = std::span(values.values).subspan(first, std::min(pack.block, values.size() - first));
    const float scale = CodeRange{}.scale_for(largest_magnitude(block));
    scales[first / pack.block] = scale;
    for (double& value : block) value = code_of(static_cast<float>(value), scale, {});
  }
  store(values, call.outputs[op::PackState::kCodes]);
  store(scales, call.outputs[op::PackState::kScales]);
}

void run(const op::UnpackState& unpack, const Instruction& call) {
  store(unpacked(call.inputs[0], call.inputs[1], unpack.block), call.outputs[0]);
}

void run(const op::RecurrentStep& step, const Instruction& call) {
  using Op = op::RecurrentStep;
  const Array q = load(call.inputs[Op::kKeys]);
  const Array x = load(call.inputs[Op::kValues]);
  Array state = unpacked(call.inputs[Op::kState], call.inputs[Op::kScales], step.block);
  Array o(call.outputs[0]);
  for_each_head(q, step.heads, 1, [&](const Place& at) { add_recalled(o, q, at, state); });

  if (!call.inputs[Op::kScales]) {
    for_each_head(q, step.heads, 1, [&](const Place& at) { add_to_state(state, q, x, at); });
    store(state, call.inputs[Op::kState]);
  } else {
    Array keys = load(call.inputs[Op::kRecentKeys]);
    Array values = load(call.inputs[Op::kRecentValues]);
    const Array counts = load(call.inputs[Op::kRecentCount]);
    const int64_t window = keys.rows / q.rows;
    for_each_head(q, step.heads, 1, [&](const Place& at) {
      const int64_t next =
          at.token * window + std::clamp(static_cast<int64_t>(counts[at.token]), int64_t{0}, window - 1);
      for (int64_t s = at.token * window; s < next; ++s) {
        const double weight = score(q, at, keys, s);
        for (int64_t d = 0; d < x.columns; ++d) o(at.vector, d) += weight * values(s, d);
      }
      for (int64_t i = at.first_neuron; i < at.first_neuron + at.neurons; ++i) keys(next, i) = q(at.token, i);
      for (int64_t d = 0; d < x.columns; ++d) values(next, d) = x(at.token, d);
    });
    store(keys, call.inputs[Op::kRecentKeys]);
    store(values, call.inputs[Op::kRecentValues]);
  }
  store(o, call.outputs[0]);
}

}  // namespace whelp::reference
