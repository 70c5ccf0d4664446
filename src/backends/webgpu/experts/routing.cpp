#include "backends/webgpu/runtime/lowering.h"

// The operations of a mixture that give each token or each slot a workgroup.

namespace whelp::webgpu {
namespace {

Kernel token_kernel(const char* shader, const op::Route& route, const Run& tokens, int64_t experts) {
  return {.shader = shader,
          .constants = {{"THREADS", 2 * op::Route::kMostChosen}, {"MOST_EXPERTS", op::Route::kMostExperts}},
          .parameters = {{"experts", experts}, {"top_k", route.top_k}, {"normalizes", route.normalizes}},
          .workgroups = tokens.count};
}

void lower_swiglu(Lowering& out, const Instruction& call, const Operand& dy, const Operand& dweights) {
  const Operand& choices = call.inputs[op::Routes::kChoices];
  const Operand& gate_up = call.inputs[op::ExpertSwiGlu::kGateUp];
  const Operand& result = call.outputs[0];
  for (const Run& slots : runs(gate_up.rows(), {&choices, &gate_up, &dy, &result})) {
    out.kernels.emplace_back(row_kernel("expert_swiglu", slots, gate_up.columns() / 2)).buffers = {
        {"choices", slots.of(choices)}, {"weights", whole(call.inputs[op::ExpertSwiGlu::kWeights])},
        {"gate_up", slots.of(gate_up)}, {"dy", slots.of(dy)},
        {"result", slots.of(result)},   {"dweights", whole(dweights)}};
  }
}

}  // namespace

void lower(Lowering& out, const op::Route& route, const Instruction& call) {
  using enum op::Route::Output;
  const Operand& logits = call.inputs[0];
  const Operand& probabilities = call.outputs[kProbabilities];
  const Operand& picks = call.outputs[kPicks];
  const Operand& chosen = call.outputs[kChosen];
  for (const Run& tokens : runs(logits.rows(), {&logits, &probabilities, &picks})) {
    out.kernels.emplace_back(token_kernel("route", route, tokens, logits.columns())).buffers = {
        {"logits", tokens.of(logits)},
        {"weights", tokens.of(call.outputs[kWeights])},
        {"probabilities", tokens.of(probabilities)},
        {"picks", tokens.of(picks)},
        {"chosen", tokens.of(chosen)}};
  }
  out.kernels.push_back({.shader = "sort_choices",
                         .buffers = {{"chosen", whole(chosen)},
                                     {"offsets", whole(call.outputs[kOffsets])},
                                     {"choices", whole(call.outputs[kChoices])},
                                     {"slots", whole(call.outputs[kSlots])}},
                         .parameters = {{"count", chosen.elements()}},
                         .workgroups = logits.columns()});
}

void lower(Lowering& out, const op::RouteGrad& grad, const Instruction& call) {
  using enum op::RouteGrad::Input;
  const Operand& probabilities = call.inputs[kProbabilities];
  const Operand& dprobabilities = call.inputs[kDprobabilities];
  const Operand& dlogits = call.outputs[0];
  for (const Run& tokens : runs(dlogits.rows(), {&probabilities, &dprobabilities, &dlogits})) {
    out.kernels.emplace_back(token_kernel("route_grad", grad.route, tokens, dlogits.columns())).buffers = {
        {"probabilities", tokens.of(probabilities)},
        {"chosen", tokens.of(call.inputs[kChosen])},
        {"dweights", tokens.of(call.inputs[kDweights])},
        {"dprobabilities", tokens.of(dprobabilities)},
        {"dlogits", tokens.of(dlogits)}};
  }
}

void lower(Lowering& out, const op::ExpertSwiGlu&, const Instruction& call) { lower_swiglu(out, call, {}, {}); }

void lower(Lowering& out, const op::ExpertSwiGluGrad&, const Instruction& call) {
  using Op = op::ExpertSwiGluGrad;
  lower_swiglu(out, call, call.inputs[Op::kDy], call.outputs[Op::kDweights]);
}

}  // namespace whelp::webgpu
