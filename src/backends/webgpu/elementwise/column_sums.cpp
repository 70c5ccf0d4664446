#include "backends/webgpu/elementwise/column_sums.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// As in the shader.
constexpr int64_t kSide = 16;
/// Enough to fill a large GPU.
constexpr int64_t kWorkgroups = 1024;

int64_t column_tiles(int64_t columns) { return ceil_div(columns / lanes_for(columns), kSide); }

/// `sums` has a row for each group of rows.
Kernel group_sums(Slice values, Slice sums, int64_t columns, bool accumulate) {
  const int64_t groups = sums.elements() / columns;
  return {.shader = "column_sums",
          .constants = {{"VECTORIZED", lanes_for(columns) > 1}, {"ACCUMULATE", accumulate}},
          .buffers = {{"values", values}, {"sums", sums}},
          .parameters = {{"rows", values.elements() / columns},
                         {"vectors", columns / lanes_for(columns)},
                         {"groups", groups}},
          .workgroups = groups * column_tiles(columns)};
}

}  // namespace

Kernel add_parts(Slice parts, Slice sums, bool accumulate) {
  return group_sums(parts, sums, sums.elements(), accumulate);
}

void sum_columns(Lowering& out, const Operand& values, const Operand& sums, const NormalFactor& factor) {
  const int64_t columns = sums.elements();
  for (const Run& rows : runs(values.elements() / columns, {&values, &factor.x, &factor.statistics})) {
    const int64_t groups = std::clamp<int64_t>(kWorkgroups / column_tiles(columns), 1, ceil_div(rows.count, 4 * kSide));
    const Slice parts = out.scratch(groups * columns);
    Kernel& first = out.kernels.emplace_back(group_sums(rows.of(values), parts, columns, false));
    first.buffers.insert({{"x", rows.of(factor.x)}, {"statistics", rows.of(factor.statistics)}});
    out.kernels.push_back(add_parts(parts, whole(sums), sums.accumulate || rows.first > 0));
  }
}

void lower(Lowering& out, const op::SumRows&, const Instruction& call) {
  sum_columns(out, call.inputs[0], call.outputs[0]);
}

}  // namespace whelp::webgpu
