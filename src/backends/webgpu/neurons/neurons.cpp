#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"
#include "core/rotation.h"

namespace whelp::webgpu {
namespace {

/// `dkeys` is absent in the forward pass.
void rotate(Lowering& out, const op::ReluRotate& rotation, const Operand& u, const Operand& positions,
            const Operand& dkeys, const Operand& result, const Operand& fired) {
  const int64_t head_pairs = u.columns() / rotation.heads / 2;
  const std::vector<uint32_t> table = rope_table(turns_per_position(head_pairs, rotation.base));
  for (const Run& tokens : runs(u.rows(), {&u, &positions, &dkeys, &result, &fired})) {
    out.kernels.push_back(
        {.shader = "relu_rotate",
         .buffers = {{"u", tokens.of(u)},
                     {"positions", tokens.of(positions)},
                     {"dkeys", tokens.of(dkeys)},
                     {"result", tokens.of(result)},
                     {"fired", tokens.of(fired)}},
         .parameters = {{"pairs", u.columns() / 2}, {"head_pairs", head_pairs}, {"accumulate", result.accumulate}},
         .workgroups = tokens.count,
         .table = table});
  }
}

/// A kernel with a thread for each Vector of some rows.
Kernel vector_kernel(const char* shader, const Run& rows, int64_t columns) {
  const int64_t vectors = columns / lanes_for(columns);
  return {.shader = shader,
          .constants = {{"VECTORIZED", lanes_for(columns) > 1}},
          .parameters = {{"count", rows.count * vectors}, {"vectors", vectors}},
          .workgroups = ceil_div(rows.count * vectors, 256)};
}

}  // namespace

void lower(Lowering& out, const op::ReluRotate& rotation, const Instruction& call) {
  using Op = op::ReluRotate;
  rotate(out, rotation, call.inputs[Op::kU], call.inputs[Op::kPositions], {}, call.outputs[Op::kKeys],
         call.outputs[Op::kFired]);
}

void lower(Lowering& out, const op::ReluRotateGrad& grad, const Instruction& call) {
  using Op = op::ReluRotateGrad;
  rotate(out, grad.rotation, call.inputs[Op::kU], call.inputs[Op::kPositions], call.inputs[Op::kDkeys], call.outputs[0],
         {});
}

void lower(Lowering& out, const op::ReluGate& gate, const Instruction& call) {
  using Op = op::ReluGate;
  const Operand& v = call.inputs[Op::kV];
  const Operand& u = call.inputs[Op::kU];
  const Operand& y = call.outputs[0];
  for (const Run& tokens : runs(y.rows(), {&v, &u, &y})) {
    Kernel& kernel = out.kernels.emplace_back(vector_kernel("relu_gate", tokens, y.columns()));
    kernel.buffers = {{"v", tokens.of(v)}, {"u", tokens.of(u)}, {"y", tokens.of(y)}};
    add_dropout(kernel, gate.dropout, call.inputs[Op::kKey], tokens);
  }
}

void lower(Lowering& out, const op::ReluGateGrad& grad, const Instruction& call) {
  using Op = op::ReluGateGrad;
  const Operand& dy = call.inputs[Op::kDy];
  const Operand& u = call.inputs[Op::kU];
  const Operand& y = call.inputs[Op::kY];
  const Operand& du = call.outputs[Op::kDu];
  const Operand& dv = call.outputs[Op::kDv];
  for (const Run& tokens : runs(y.rows(), {&dy, &u, &y, &du, &dv})) {
    Kernel& kernel = out.kernels.emplace_back(vector_kernel("relu_gate_grad", tokens, y.columns()));
    kernel.buffers = {
        {"dy", tokens.of(dy)}, {"u", tokens.of(u)}, {"y", tokens.of(y)}, {"du", tokens.of(du)}, {"dv", tokens.of(dv)}};
    kernel.parameters["dropout_scale"] = grad.dropout_scale;
  }
}

void lower(Lowering& out, const op::ForgetState& forget, const Instruction& call) {
  const Operand& state = call.inputs[0];
  const Operand& positions = call.inputs[1];
  const Operand& result = call.outputs[0];
  for (const Run& rows : runs(state.rows(), {&state, &result})) {
    Kernel& kernel = out.kernels.emplace_back(vector_kernel("forget_state", rows, state.columns()));
    kernel.buffers = {{"state", rows.of(state)}, {"positions", whole(positions)}, {"result", rows.of(result)}};
    kernel.parameters.insert({{"first_row", rows.first},
                              {"sequence_rows", state.rows() / (positions.elements() / forget.length)},
                              {"length", forget.length}});
  }
}

}  // namespace whelp::webgpu
