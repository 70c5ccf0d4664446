#include "backends/cpu/gemm/block_gemm.h"

// Both are memory-bound: they move one row for each token.

namespace whelp::cpu {

Kernel prepare(const op::Embedding&, const Instruction& plan, Machine machine) {
  const int64_t entries = plan.inputs[0].rows();
  const int64_t width = plan.inputs[0].columns();
  const Split split(machine.threads, plan.outputs[0].rows(), width);
  return {[=](const Instruction& call) {
    const Operand& table = call.inputs[0];
    const int32_t* ids = data<int32_t>(call.inputs[1]);
    const Matrix y(call.outputs[0]);
    split.for_each([&](int, int64_t token) {
      if (ids[token] < 0 || ids[token] >= entries) {
        y.zero(token, 0, width);
      } else if (is_blocks(table.dtype)) {
        machine.blocks->to(call.outputs[0].dtype)(blocks_of(table).from(ids[token]), y.at(token), width);
      } else {
        y.copy(Matrix(table).at(ids[token]), token, 0, width);
      }
    });
  }};
}

/// Each thread owns some columns and takes the tokens in order, so the work is even however common an id is.
Kernel prepare(const op::EmbeddingGrad&, const Instruction& plan, Machine machine) {
  const int64_t tokens = plan.inputs[0].rows();
  const int64_t entries = plan.outputs[0].rows();
  const int64_t width = plan.outputs[0].columns();
  const RowRoutines& rows = machine.simd->rows(plan.inputs[0].dtype);
  const Split by_element(machine.threads, entries * width, 1, kLineFloats);
  const Split by_column(machine.threads, width, tokens, 2 * kLineFloats);
  // A table in bf16 is summed in f32 and rounded once.
  const bool in_place = plan.outputs[0].dtype == DType::f32;
  Scratch scratch;
  const Scratch::Arrays widened = scratch.reserve(1, in_place ? 0 : entries * width);

  const auto run = [=, &rows](const Instruction& call) {
    const Matrix dy(call.inputs[0]);
    const int32_t* ids = data<int32_t>(call.inputs[1]);
    const Matrix dtable(call.outputs[0]);
    float* sums = in_place ? data<float>(call.outputs[0]) : widened.of(call);

    if (!call.outputs[0].accumulate) {
      by_element.run([&](int, Range own) { std::fill_n(sums + own.begin, own.size(), 0.F); });
    } else if (!in_place) {
      by_element.run([&](int, Range own) { rows.widen(dtable.element(own.begin), sums + own.begin, own.size()); });
    }
    by_column.run([&](int, Range own) {
      for (int64_t token = 0; token < tokens; ++token) {
        if (ids[token] < 0 || ids[token] >= entries) continue;
        rows.add_to(dy.at(token, own.begin), sums + ids[token] * width + own.begin, own.size());
      }
    });
    if (in_place) return;
    by_element.run([&](int, Range own) { rows.narrow(sums + own.begin, 1, dtable.element(own.begin), own.size()); });
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
