#include <fmt/format.h>

#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/tuning.h"
#include "backends/cuda/hopper/gemm.h"

// Hopper's kernels hide SwiGLU behind a matmul that is a little slower than cuBLASLt's. That pays for narrow models, so
// they race against the library's matmul and a pass of its own.

namespace whelp::cuda {
namespace {

TensorType matmul_type(const Instruction& call, int64_t columns) {
  return {call.inputs[0].dtype, {call.inputs[0].rows(), columns}};
}

/// Behind the library's workspace.
Operand in_scratch(const TensorType& type, const Instruction& call) {
  const Address place{call.scratch.buffer, call.scratch.offset + Cublas::kWorkspaceBytes};
  return {{type, type.bytes(), {place}}, true, true};
}

std::vector<Candidate> fused_or_apart(const Launch& fused, const Context& context, const Gemm& gemm,
                                      const Launch& afterwards) {
  std::vector<Candidate> candidates{{"hopper", fused}};
  for (const auto& [name, launch] : gemm_candidates(context, gemm)) {
    candidates.push_back({name, in_order({launch, afterwards})});
  }
  return candidates;
}

std::string problem_of(const Instruction& call) {
  return fmt::format("{}, {} {} {}", Cublas::version(), traits(call.op).name, format_as(call.inputs[0]),
                     format_as(call.inputs[1]));
}

}  // namespace

int64_t scratch_bytes(Context&, const op::MatmulSwiGlu&, const Instruction& call) {
  const bool keeps_gate_up = call.outputs[op::MatmulSwiGlu::kGateUp].present;
  return Cublas::kWorkspaceBytes + (keeps_gate_up ? 0 : matmul_type(call, call.inputs[1].rows()).bytes());
}

Launch compile(Context& context, const op::MatmulSwiGlu&, const Instruction& call) {
  using Op = op::MatmulSwiGlu;
  return pick_fastest(context, problem_of(call), call, [&](const Instruction& trial) {
    const Operand& kept = trial.outputs[Op::kGateUp];
    const Operand gate_up = kept ? kept : in_scratch(matmul_type(trial, trial.inputs[1].rows()), trial);
    const Gemm gemm{.layout = {.transpose_b = true},
                    .a = trial.inputs[0],
                    .b = trial.inputs[1],
                    .result = gate_up,
                    .workspace = trial.scratch};
    return fused_or_apart(hopper::matmul_swiglu(trial), context, gemm,
                          compile(context, op::SwiGlu{}, {op::SwiGlu{}, {gate_up}, {trial.outputs[Op::kY]}}));
  });
}

int64_t scratch_bytes(Context&, const op::MatmulSwiGluGrad&, const Instruction& call) {
  return Cublas::kWorkspaceBytes + matmul_type(call, call.inputs[1].columns()).bytes();
}

Launch compile(Context& context, const op::MatmulSwiGluGrad&, const Instruction& call) {
  using Op = op::MatmulSwiGluGrad;
  return pick_fastest(context, problem_of(call), call, [&](const Instruction& trial) {
    const Operand dy = in_scratch(matmul_type(trial, trial.inputs[Op::kB].columns()), trial);
    const Gemm gemm{.a = trial.inputs[Op::kA], .b = trial.inputs[Op::kB], .result = dy, .workspace = trial.scratch};
    const Instruction pass{op::SwiGluGrad{}, {dy, trial.inputs[Op::kGateUp]}, trial.outputs};
    return fused_or_apart(hopper::matmul_swiglu_grad(trial), context, gemm, compile(context, op::SwiGluGrad{}, pass));
  });
}

}  // namespace whelp::cuda
