#include <optional>

#include "backends/cpu/runtime/kernels.h"

// Memory bounds these, so a row goes through all of an operation's stages before the next row is read.

namespace whelp::cpu {
namespace {

Split split_rows(const Operand& x, Machine machine) { return {machine.threads, x.rows(), 2 * x.columns()}; }

/// Both gradients: the fused one has the plain one's operands first, and a `dropout`.
Kernel norm_grad(const Instruction& plan, Machine machine, bool centered, const std::optional<DropoutSite>& dropout) {
  using Op = op::ResidualNormGrad;
  const RowRoutines& rows = machine.simd->rows(plan.inputs[Op::kX].dtype);
  const int64_t width = plan.inputs[Op::kX].columns();
  const Split split = split_rows(plan.inputs[Op::kX], machine);
  Scratch scratch;
  const ColumnSums dweight(scratch, split.parts(), width);
  const ColumnSums dbias(scratch, split.parts(), width);
  const ColumnSums branch_sums(scratch, split.parts(), width);
  const bool fused = dropout.has_value();
  const bool drops = fused && plan.outputs[Op::kDbranch];

  const auto run = [=, &rows](const Instruction& call) {
    const Matrix dy(call.inputs[Op::kDy]);
    const Matrix x(call.inputs[Op::kX]);
    const Matrix dx(call.outputs[Op::kDx]);
    const Matrix dbranch(call.outputs[drops ? Op::kDbranch : Op::kDx]);
    const NormStatistics* statistics = data<NormStatistics>(call.inputs[Op::kStatistics]);
    const DropoutKey* key = drops ? data<DropoutKey>(call.inputs[Op::kKey]) : nullptr;

    split.run([&](int part, Range own) {
      NormGradRow row{.weight = data<float>(call.inputs[Op::kWeight]),
                      .centered = centered,
                      .add_to_dx = call.outputs[Op::kDx].accumulate,
                      .dweight = dweight.start(call, part),
                      .dbias = dbias.start(call, part)};
      float* sums = branch_sums.start(call, part);
      for (int64_t r = own.begin; r < own.end; ++r) {
        row.dy = dy.at(r);
        row.x = x.at(r);
        row.statistics = statistics[r];
        row.dx = dx.at(r);
        rows.normalize_grad(row, width);
        if (drops) rows.dropout(dx.at(r), dropout->row(*key, r), dropout->scale(), nullptr, dbranch.at(r), width);
        if (fused) rows.add_to(dbranch.at(r), sums, width);
      }
    });
    dweight.finish(call, *machine.simd, call.outputs[Op::kDweight]);
    dbias.finish(call, *machine.simd, call.outputs[Op::kDbias]);
    if (fused) branch_sums.finish(call, *machine.simd, call.outputs[Op::kBranchSums]);
  };
  return {run, scratch.bytes()};
}

}  // namespace

Kernel prepare(const op::LayerNorm& norm, const Instruction& plan, Machine machine) {
  using Op = op::LayerNorm;
  const auto normalize = machine.simd->rows(plan.inputs[Op::kX].dtype).normalize;
  const Split split = split_rows(plan.inputs[Op::kX], machine);
  return {[=](const Instruction& call) {
    const Matrix x(call.inputs[Op::kX]);
    const float* weight = data<float>(call.inputs[Op::kWeight]);
    const float* bias = data<float>(call.inputs[Op::kBias]);
    const Matrix y(call.outputs[Op::kY]);
    auto* statistics = data<NormStatistics>(call.outputs[Op::kStatistics]);
    split.for_each([&](int, int64_t r) {
      statistics[r] = normalize(x.at(r), weight, bias, norm.epsilon, norm.centered, y.at(r), y.columns());
    });
  }};
}

Kernel prepare(const op::ResidualNorm& fused, const Instruction& plan, Machine machine) {
  using Op = op::ResidualNorm;
  const RowRoutines& rows = machine.simd->rows(plan.inputs[Op::kBranch].dtype);
  const int64_t width = plan.inputs[Op::kBranch].columns();
  const Split split = split_rows(plan.inputs[Op::kBranch], machine);
  return {[=, &rows](const Instruction& call) {
    const Matrix branch(call.inputs[Op::kBranch]);
    const Matrix residual(call.inputs[Op::kResidual]);
    const float* weight = data<float>(call.inputs[Op::kWeight]);
    const float* bias = data<float>(call.inputs[Op::kBias]);
    const DropoutKey* key = data<DropoutKey>(call.inputs[Op::kKey]);
    const Matrix sum(call.outputs[Op::kSum]);
    const Matrix y(call.outputs[Op::kY]);
    auto* statistics = data<NormStatistics>(call.outputs[Op::kStatistics]);
    split.for_each([&](int, int64_t r) {
      if (const DropoutSite& site = fused.dropout; site.active()) {
        rows.dropout(branch.at(r), site.row(*key, r), site.scale(), residual.at(r), sum.at(r), width);
      } else {
        rows.add(branch.at(r), residual.at(r), sum.at(r), width);
      }
      statistics[r] = rows.normalize(sum.at(r), weight, bias, fused.norm.epsilon, fused.norm.centered, y.at(r), width);
    });
  }};
}

Kernel prepare(const op::LayerNormGrad& grad, const Instruction& plan, Machine machine) {
  return norm_grad(plan, machine, grad.centered, std::nullopt);
}

Kernel prepare(const op::ResidualNormGrad& fused, const Instruction& plan, Machine machine) {
  return norm_grad(plan, machine, fused.centered, fused.dropout);
}

}  // namespace whelp::cpu
