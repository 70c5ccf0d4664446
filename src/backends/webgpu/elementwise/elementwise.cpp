#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// Over a run of rows of `columns` elements.
Kernel map(const char* function, const Run& run, int64_t columns, const Operand& a, const Operand& b,
           const Operand& result) {
  const int64_t lanes = lanes_for(columns);
  const int64_t count = run.count * columns / lanes;
  return {.shader = "elementwise",
          .constants = {{function, true}, {"VECTORIZED", lanes > 1}},
          .buffers = {{"a", run.of(a)}, {"b", run.of(b)}, {"result", run.of(result)}},
          .parameters = {{"count", count}, {"vectors", columns / lanes}},
          .workgroups = ceil_div(count, 256)};
}

void map_all(Lowering& out, const char* function, const Operand& a, const Operand& b, const Operand& result) {
  const int64_t lanes = lanes_for(result.elements());
  for (const Run& run : runs(result.elements() / lanes, {&a, &b, &result})) {
    out.kernels.push_back(map(function, run, lanes, a, b, result));
  }
}

void widen_bf16(Lowering& out, const Operand& x, const Operand& y) {
  for (const Run& run : runs(x.elements(), {&x, &y})) {
    const Slice words = run.of(x).aligned();
    out.kernels.push_back({.shader = "widen_bf16",
                           .buffers = {{"words", words}, {"result", run.of(y)}},
                           .parameters = {{"first_word", (words.elements() - run.count) / 2}, {"count", run.count}},
                           .workgroups = ceil_div(run.count, 2 * 256)});
  }
}

}  // namespace

void lower(Lowering& out, const op::Zeros&, const Instruction& call) { map_all(out, "ZEROS", {}, {}, call.outputs[0]); }

void lower(Lowering& out, const op::Add&, const Instruction& call) {
  map_all(out, "ADD", call.inputs[0], call.inputs[1], call.outputs[0]);
}

void lower(Lowering& out, const op::Cast&, const Instruction& call) {
  if (call.inputs[0].dtype == DType::bf16) return widen_bf16(out, call.inputs[0], call.outputs[0]);
  map_all(out, "CAST", call.inputs[0], {}, call.outputs[0]);
}

void lower(Lowering& out, const op::Gelu&, const Instruction& call) {
  map_all(out, "GELU", call.inputs[0], {}, call.outputs[0]);
}

void lower(Lowering& out, const op::GeluGrad&, const Instruction& call) {
  map_all(out, "GELU_GRAD", call.inputs[0], call.inputs[1], call.outputs[0]);
}

void lower(Lowering& out, const op::Dropout& dropout, const Instruction& call) {
  const Operand& x = call.inputs[0];
  const Operand& y = call.outputs[0];
  for (const Run& tokens : runs(x.rows(), {&x, &y})) {
    add_dropout(out.kernels.emplace_back(map("DROPOUT", tokens, x.columns(), x, {}, y)), dropout.site, call.inputs[1],
                tokens);
  }
}

}  // namespace whelp::webgpu
