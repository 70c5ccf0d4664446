#include <algorithm>

#include "backends/webgpu/gemm/teams.h"
#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// As in shaders/gemv.wgsl.
constexpr int64_t kRowsPerTeam = 4;

}  // namespace

void lower(Lowering& out, const op::FusedGemv& fused, const Instruction& call) {
  using Op = op::FusedGemv;
  const Operand& x = call.inputs[op::Gemv::kX];
  const Operand& matrix = call.inputs[op::Gemv::kMatrix];
  const Operand& other = call.inputs[Op::kOther];
  const Operand& result = call.outputs[0];
  const int64_t lanes = std::min(lanes_for(x.columns()), lanes_for(result.columns()));
  const int64_t vectors = x.columns() / lanes;
  for (const Run& columns : runs(matrix.rows(), {&matrix})) {
    for (const Run& rows : runs(x.rows(), {&x, &other, &result})) {
      const int64_t row_groups = ceil_div(rows.count, kRowsPerTeam);
      const int64_t team = team_size(row_groups * columns.count / lanes, vectors);
      out.kernels.push_back({.shader = "gemv",
                             .constants = {{"VECTORIZED", lanes > 1}, {"COLUMNS", lanes}},
                             .buffers = {{"x", rows.of(x)},
                                         {"matrix", columns.of(matrix)},
                                         {"scales", whole(call.inputs[op::Gemv::kScales])},
                                         {"bias", whole(call.inputs[op::Gemv::kBias])},
                                         {"norm_weight", whole(call.inputs[Op::kNormWeight])},
                                         {"norm_bias", whole(call.inputs[Op::kNormBias])},
                                         {"other", rows.of(other)},
                                         {"result", rows.of(result)}},
                             .parameters = {{"rows", rows.count},
                                            {"vectors", vectors},
                                            {"stride", columns.total / lanes},
                                            {"first_column", columns.first / lanes},
                                            {"columns", columns.count / lanes},
                                            {"team", team},
                                            {"normalizes", fused.norm.has_value()},
                                            {"centered", fused.norm && fused.norm->centered},
                                            {"epsilon", fused.norm ? fused.norm->epsilon : 0},
                                            {"finish", static_cast<int>(fused.finish)}},
                             .workgroups = row_groups * ceil_div(columns.count / lanes * team, kGemvThreads),
                             .flops = 2 * static_cast<double>(rows.count * columns.count * x.columns())});
    }
  }
}

void lower(Lowering& out, const op::Gemv&, const Instruction& call) {
  lower(out, op::FusedGemv{}, as_fused_gemv(call));
}

}  // namespace whelp::webgpu
