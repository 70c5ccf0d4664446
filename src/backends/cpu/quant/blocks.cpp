#include "backends/cpu/gemm/block_gemm.h"

namespace whelp::cpu {

/// Writing the weights bounds it.
Kernel prepare(const op::DequantizeBlocks&, const Instruction& plan, Machine machine) {
  const int64_t k = plan.outputs[0].columns();
  const auto dequantize = machine.blocks->to(plan.outputs[0].dtype);
  const auto narrow = machine.simd->narrow(plan.outputs[0].dtype);
  const Split split(machine.threads, plan.outputs[0].rows(), k);
  Scratch scratch;
  const Scratch::Arrays widened = scratch.reserve(split.parts(), k);

  const auto run = [=](const Instruction& call) {
    const Matrix y(call.outputs[0]);
    split.for_each([&](int part, int64_t row) {
      void* weights = y.at(row);
      auto matrix = call.inputs.begin();
      for (; row >= matrix->rows(); ++matrix) row -= matrix->rows();
      if (is_blocks(matrix->dtype)) return dequantize(blocks_of(*matrix).from(row), weights, k);
      machine.simd->widen(matrix->dtype)(Matrix(*matrix).at(row), widened.of(call, part), k);
      narrow(widened.of(call, part), 1, weights, k);
    });
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
