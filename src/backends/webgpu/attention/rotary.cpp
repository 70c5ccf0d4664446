#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// `parts` begin with the queries, the keys and the values. On the way `back` they are written, and qkv is read.
void rotate(Lowering& out, const op::Rotary& rotary, bool back, std::span<const Operand> parts, const Operand& qkv,
            const Operand& positions, const Operand& lengths) {
  const Operand& queries = parts[op::Rotary::kQueries];
  const Operand& keys = parts[op::Rotary::kKeys];
  const Operand& values = parts[op::Rotary::kValues];
  const op::HeadPairs pairs(rotary);
  const std::vector<uint32_t> table = rope_table(rope_turns(rotary, pairs.all));
  for (const Run& tokens : runs(qkv.rows(), {&queries, &keys, &values, &qkv, &positions})) {
    const int64_t count = tokens.count * qkv.columns() / 2;
    out.kernels.push_back({.shader = "rotary",
                           .constants = {{"BACK", back}},
                           .buffers = {{"queries", tokens.of(queries)},
                                       {"keys", tokens.of(keys)},
                                       {"values", tokens.of(values)},
                                       {"qkv", tokens.of(qkv)},
                                       {"positions", tokens.of(positions)},
                                       {"lengths", tokens.of(lengths)}},
                           .parameters = {{"count", count},
                                          {"width", queries.columns()},
                                          {"kv_width", keys.columns()},
                                          {"head_pairs", pairs.all},
                                          {"rotated_pairs", pairs.rotated},
                                          {"scale", rotary.scale},
                                          {"original_context", rotary.original_context},
                                          {"query_growth", rotary.query_growth}},
                           .workgroups = ceil_div(count, 256),
                           .table = table});
  }
}

}  // namespace

void lower(Lowering& out, const op::Rotary& rotary, const Instruction& call) {
  rotate(out, rotary, false, call.inputs, call.outputs[0], call.inputs[op::Rotary::kPositions],
         call.inputs[op::Rotary::kLengths]);
}

void lower(Lowering& out, const op::RotaryGrad& grad, const Instruction& call) {
  using Op = op::RotaryGrad;
  rotate(out, grad.rotary, true, call.outputs, call.inputs[Op::kDqkv], call.inputs[Op::kPositions],
         call.inputs[Op::kLengths]);
}

}  // namespace whelp::webgpu
