#include "backends/cpu/runtime/kernels.h"

// Both are memory-bound: they pass once over each slot's row.

namespace whelp::cpu {

Kernel prepare(const op::ExpertSwiGlu&, const Instruction& plan, Machine machine) {
  using enum op::ExpertSwiGlu::Input;
  const int64_t n = plan.outputs[0].columns();
  const auto swiglu = machine.simd->rows(plan.outputs[0].dtype).swiglu;
  const Split split(machine.threads, plan.outputs[0].rows(), 2 * n);
  return {[=](const Instruction& call) {
    const int32_t* choices = data<int32_t>(call.inputs[op::Routes::kChoices]);
    const float* weights = data<float>(call.inputs[kWeights]);
    const Matrix gate_up(call.inputs[kGateUp]);
    const Matrix y(call.outputs[0]);
    split.for_each([&](int, int64_t slot) { swiglu(gate_up.at(slot), weights[choices[slot]], y.at(slot), n); });
  }};
}

Kernel prepare(const op::ExpertSwiGluGrad&, const Instruction& plan, Machine machine) {
  using Op = op::ExpertSwiGluGrad;
  const int64_t n = plan.inputs[Op::kDy].columns();
  const auto swiglu_grad = machine.simd->rows(plan.inputs[Op::kDy].dtype).swiglu_grad;
  const Split split(machine.threads, plan.inputs[Op::kDy].rows(), 3 * n);
  return {[=](const Instruction& call) {
    const int32_t* choices = data<int32_t>(call.inputs[op::Routes::kChoices]);
    const float* weights = data<float>(call.inputs[Op::kWeights]);
    auto* dweights = data<float>(call.outputs[Op::kDweights]);
    const Matrix gate_up(call.inputs[Op::kGateUp]);
    const Matrix dy(call.inputs[Op::kDy]);
    const Matrix dgate_up(call.outputs[Op::kDgateUp]);
    split.for_each([&](int, int64_t slot) {
      const int32_t choice = choices[slot];
      dweights[choice] = swiglu_grad(dy.at(slot), gate_up.at(slot), weights[choice], dgate_up.at(slot), n);
    });
  }};
}

}  // namespace whelp::cpu
