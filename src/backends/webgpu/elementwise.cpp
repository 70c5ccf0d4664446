#include "backends/webgpu/lowering.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// Over a run of rows of `columns` elements.
Kernel map(const char* function, const Run& run, int64_t columns, const Operand& a, const Operand& b,
           const Operand& result) {
  const int64_t lanes = lanes_for(columns);
  const int64_t count = run.count * columns / lanes;
  return {.shader = "elementwise",
          .constants = {{function, true}, {"WIDE", lanes > 1}},
          .buffers = {{"a", run.of(a)}, {"b", run.of(b)}, {"result", run.of(result)}},
          .parameters = {{"count", count}, {"vectors", columns / lanes}},
          .workgroups = ceil_div(count, 256)};
}

void map_all(Lowering& out, const char* function, const Operand& a, const Operand& b, const Operand& result) {
  const int64_t lanes = lanes_for(a.elements());
  for (const Run& run : runs(a.elements() / lanes, {&a, &b, &result})) {
    out.kernels.push_back(map(function, run, lanes, a, b, result));
  }
}

}  // namespace

void lower(Lowering& out, const op::Add&, const Instruction& call) {
  map_all(out, "ADD", call.inputs[0], call.inputs[1], call.outputs[0]);
}

void lower(Lowering& out, const op::Multiply&, const Instruction& call) {
  map_all(out, "MULTIPLY", call.inputs[0], call.inputs[1], call.outputs[0]);
}

void lower(Lowering& out, const op::Cast&, const Instruction& call) {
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
