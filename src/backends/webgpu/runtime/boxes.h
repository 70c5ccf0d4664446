#pragma once

#include <array>

#include "backends/webgpu/runtime/lowering.h"

// The work of a matmul is a box with five axes, along which each operand moves at strides of its own. Operands end
// their pieces at different places, so the box is cut into smaller ones that each need only one piece of every operand.

namespace whelp::webgpu {

/// For each sequence and head, m × n sums of k terms.
enum Axis : uint8_t { kSequence, kHead, kM, kN, kK, kAxes };

using PerAxis = std::array<int64_t, kAxes>;
using Box = std::array<Run, kAxes>;

Box box_of(const PerAxis& sizes);
double flops_of(const Box& box);

/// How a tensor, which may be absent, lies along the axes, in elements. No piece ends within a row, so the axis that
/// runs along the rows may go without a stride.
struct View {
  const Operand& tensor;
  PerAxis strides;
  int64_t start = 0;

  [[nodiscard]] int64_t first_in(const Box& box) const;
};

/// Cuts wherever a piece ends, and so that no kernel runs for too long. The terms of each sum stay in order.
std::vector<Box> cut(const Box& box, std::initializer_list<View> views);

/// Binds the piece that holds a box, with the parameters NAME_start, NAME_sequence, NAME_head, NAME_m, NAME_n, NAME_k.
void bind_view(Kernel& kernel, const std::string& name, const View& view, const Box& box);

}  // namespace whelp::webgpu
