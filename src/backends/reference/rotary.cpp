#include <algorithm>
#include <array>
#include <cmath>

#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

/// Turns the heads in the first `columns` of a packed row, forwards for a sign of 1 and back for −1.
void rotate(Array& qkv, int64_t columns, const Array& positions, const op::Rotary& rotary, double sign) {
  const int64_t half = std::ssize(rotary.frequencies);
  for (int64_t t = 0; t < qkv.rows; ++t) {
    for (int64_t head = 0; head < columns; head += 2 * half) {
      for (int64_t j = 0; j < half; ++j) {
        const double angle = sign * std::max(positions[t], 0.0) * rotary.frequencies[j];
        const double first = qkv(t, head + j);
        const double second = qkv(t, head + half + j);
        qkv(t, head + j) = first * std::cos(angle) - second * std::sin(angle);
        qkv(t, head + half + j) = second * std::cos(angle) + first * std::sin(angle);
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

}  // namespace

void run(const op::Rotary& rotary, const Instruction& call) {
  std::array parts{load(call.inputs[0]), load(call.inputs[1]), load(call.inputs[2])};
  Array qkv(call.outputs[0]);
  for_each_pair(parts, qkv, [](double part, double& packed) { packed = part; });
  rotate(qkv, parts[0].columns + parts[1].columns, load(call.inputs[op::Rotary::kPositions]), rotary, 1);
  store(qkv, call.outputs[0]);
}

void run(const op::RotaryGrad& grad, const Instruction& call) {
  std::array parts{Array(call.outputs[0]), Array(call.outputs[1]), Array(call.outputs[2])};
  Array dqkv = load(call.inputs[0]);
  rotate(dqkv, parts[0].columns + parts[1].columns, load(call.inputs[1]), grad.rotary, -1);
  for_each_pair(parts, dqkv, [](double& part, double packed) { part = packed; });
  for (size_t i = 0; i < parts.size(); ++i) store(parts[i], call.outputs[i]);
}

}  // namespace whelp::reference
