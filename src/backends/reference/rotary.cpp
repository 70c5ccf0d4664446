#include <algorithm>
#include <array>
#include <cmath>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

/// Rotates the heads of queries and keys in packed rows, forwards for a sign of 1 and back for −1. `Op` names the
/// inputs.
template <typename Op>
void rotate(Array& qkv, int64_t width, const op::Rotary& rope, const Instruction& call, double sign) {
  const Array positions = load(call.inputs[Op::kPositions]);
  const Array lengths = load(call.inputs[Op::kLengths]);
  const int64_t pairs = std::ssize(rope.frequencies);
  for (int64_t t = 0; t < qkv.rows; ++t) {
    const double position = std::max(positions[t], 0.0);
    const bool is_long = std::max(position + 1, lengths ? lengths[t] : 0) > rope.original_context;
    const auto& frequencies = is_long && !rope.long_frequencies.empty() ? rope.long_frequencies : rope.frequencies;
    const double growth = 1 + rope.query_growth * std::log1p(std::floor(position / rope.original_context));
    for (int64_t head = 0; head < (qkv.columns + width) / 2; head += rope.head_size) {
      const double scale = head < width ? rope.scale * growth : rope.scale;
      for (int64_t j = 0; j < pairs; ++j) {
        const double angle = sign * position * frequencies[j];
        const double first = qkv(t, head + j) * scale;
        const double second = qkv(t, head + pairs + j) * scale;
        qkv(t, head + j) = first * std::cos(angle) - second * std::sin(angle);
        qkv(t, head + pairs + j) = second * std::cos(angle) + first * std::sin(angle);
      }
    }
  }
}

/// Calls visit(an element of a part, the same element of the packed rows).
template <typename Visitor>
void for_each_pair(std::array<Array, 3>& parts, Array& qkv, Visitor visit) {
  int64_t start = 0;
  for (Array& part : parts) {
    for (int64_t i = 0; i < part.size(); ++i) visit(part[i], qkv(i / part.columns, start + i % part.columns));
    start += part.columns;
  }
}

int64_t query_width(const op::QkRotary& rotary) { return rotary.heads * rotary.rope.head_size; }

/// Calls visit(a token, a head's first column, 0 for queries or 1 for keys, what its RMSNorm multiplies by).
template <typename Visitor>
void for_each_normed_head(const op::QkRotary& rotary, const Array& qkv, Visitor visit) {
  const int64_t size = rotary.rope.head_size;
  for (int64_t t = 0; t < qkv.rows; ++t) {
    for (int64_t first = 0; first < (rotary.heads + rotary.kv_heads) * size; first += size) {
      double squares = 0;
      for (int64_t d = 0; d < size; ++d) squares += qkv(t, first + d) * qkv(t, first + d);
      visit(t, first, first < query_width(rotary) ? 0 : 1,
            1 / std::sqrt(squares / static_cast<double>(size) + rotary.epsilon));
    }
  }
}

}  // namespace

void run(const op::Rotary& rotary, const Instruction& call) {
  std::array parts{load(call.inputs[0]), load(call.inputs[1]), load(call.inputs[2])};
  Array qkv(call.outputs[0]);
  for_each_pair(parts, qkv, [](double part, double& packed) { packed = part; });
  rotate<op::Rotary>(qkv, parts[0].columns, rotary, call, 1);
  store(qkv, call.outputs[0]);
}

void run(const op::RotaryGrad& grad, const Instruction& call) {
  std::array parts{Array(call.outputs[0]), Array(call.outputs[1]), Array(call.outputs[2])};
  Array dqkv = load(call.inputs[0]);
  rotate<op::RotaryGrad>(dqkv, parts[0].columns, grad.rotary, call, -1);
  for_each_pair(parts, dqkv, [](double& part, double packed) { part = packed; });
  for (size_t i = 0; i < parts.size(); ++i) store(parts[i], call.outputs[i]);
}

void run(const op::QkRotary& rotary, const Instruction& call) {
  using Op = op::QkRotary;
  Array qkv = load(call.inputs[Op::kQkv]);
  const std::array weights{load(call.inputs[Op::kQueryWeight]), load(call.inputs[Op::kKeyWeight])};
  if (weights[0]) {
    for_each_normed_head(rotary, qkv, [&](int64_t t, int64_t first, int kind, double scale) {
      for (int64_t d = 0; d < weights[kind].size(); ++d) qkv(t, first + d) *= scale * weights[kind][d];
    });
  }
  rotate<Op>(qkv, query_width(rotary), rotary.rope, call, 1);
  store(qkv, call.outputs[0]);
}

void run(const op::QkRotaryGrad& grad, const Instruction& call) {
  using Op = op::QkRotaryGrad;
  Array dqkv = load(call.inputs[Op::kDy]);
  rotate<Op>(dqkv, query_width(grad.rotary), grad.rotary.rope, call, -1);
  const std::array weights{load(call.inputs[Op::kQueryWeight]), load(call.inputs[Op::kKeyWeight])};
  const int64_t size = weights[0].size();
  std::array dweights{Array(1, size), Array(1, size)};
  if (weights[0]) {
    const Array qkv = load(call.inputs[Op::kQkv]);
    for_each_normed_head(grad.rotary, qkv, [&](int64_t t, int64_t first, int kind, double scale) {
      const auto normal = [&](int64_t d) { return qkv(t, first + d) * scale; };
      double along_normal = 0;
      for (int64_t d = 0; d < size; ++d) {
        dweights[kind][d] += dqkv(t, first + d) * normal(d);
        along_normal += dqkv(t, first + d) * weights[kind][d] * normal(d) / static_cast<double>(size);
      }
      for (int64_t d = 0; d < size; ++d) {
        dqkv(t, first + d) = scale * (dqkv(t, first + d) * weights[kind][d] - normal(d) * along_normal);
      }
    });
  }
  store(dqkv, call.outputs[Op::kDqkv]);
  store(dweights[0], call.outputs[Op::kDqueryWeight]);
  store(dweights[1], call.outputs[Op::kDkeyWeight]);
}

}  // namespace whelp::reference
