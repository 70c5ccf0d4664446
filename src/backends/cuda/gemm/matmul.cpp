#include <algorithm>

#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/elementwise/elementwise.h"
#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/tuning.h"
#include "backends/cuda/hopper/gemm.h"
#include "core/error.h"

// Bound by the tensor cores. cuBLASLt's first guess is often not its fastest, and its GELU epilogues sometimes lose to
// a plain GEMM and a pass of our own, so all of them race, with the kernels of hopper/ where those can run.

namespace whelp::cuda {
namespace {

constexpr int kAlgorithms = 8;

Gemm plain_gemm(const op::Matmul& layout, const Instruction& call, const Operand& bias, const Operand& result) {
  return {.layout = layout,
          .a = call.inputs[0],
          .b = call.inputs[1],
          .bias = bias,
          .result = result,
          .workspace = call.scratch};
}

/// The library's epilogues use a tanh that is good enough for bf16 alone, and need rows of whole vectors.
bool suits_epilogue(const Operand& result) { return result.dtype == DType::bf16 && result.columns() % 8 == 0; }

void add_candidates(std::vector<Candidate>& candidates, const Context& context, const Gemm& gemm,
                    const Launch& afterwards) {
  const char* kind = gemm.epilogue == Gemm::Epilogue::none ? "plain" : "epilogue";
  int rank = 0;
  for (const Launch& launch : context.cublas.algorithms(gemm, kAlgorithms)) {
    candidates.push_back({fmt::format("{} {}", kind, rank++), in_order({launch, afterwards})});
  }
}

Launch pick_gemm(Context& context, const op::Matmul& layout, const Instruction& call, const ListCandidates& list) {
  std::string problem = fmt::format("{}, {} {}{}", Cublas::version(), traits(call.op).name,
                                    layout.transpose_a ? 't' : 'n', layout.transpose_b ? 't' : 'n');
  for (const auto* operands : {&call.inputs, &call.outputs}) {
    for (const Operand& operand : *operands) {
      problem += operand ? fmt::format(" {}{}", operand.accumulate ? "+" : "", format_as(operand)) : " -";
    }
  }
  return pick_fastest(context, problem, call, list);
}

}  // namespace

std::vector<Candidate> gemm_candidates(const Context& context, const Gemm& gemm) {
  std::vector<Candidate> candidates;
  add_candidates(candidates, context, gemm, {});
  return candidates;
}

int64_t scratch_bytes(Context&, const op::Matmul&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::Matmul& matmul, const Instruction& call) {
  return pick_gemm(context, matmul, call, [&](const Instruction& trial) {
    return gemm_candidates(context, plain_gemm(matmul, trial, trial.inputs[op::Matmul::kBias], trial.outputs[0]));
  });
}

int64_t scratch_bytes(Context&, const op::BatchedMatmul&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::BatchedMatmul& matmul, const Instruction& call) {
  return pick_gemm(context, matmul.layout, call, [&](const Instruction& trial) {
    Gemm batch = plain_gemm(matmul.layout, trial, {}, trial.outputs[0]);
    batch.factor = matmul.factor;
    batch.addend = trial.inputs[op::BatchedMatmul::kAddend];
    batch.addend_factor = matmul.addend_factor;
    return gemm_candidates(context, batch);
  });
}

int64_t scratch_bytes(Context&, const op::Fp8Matmul&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::Fp8Matmul&, const Instruction& call) {
  using Op = op::Fp8Matmul;
  constexpr op::Matmul kLayout{.transpose_b = true};
  return pick_gemm(context, kLayout, call, [&](const Instruction& trial) {
    Gemm gemm = plain_gemm(kLayout, trial, trial.inputs[Op::kBias], trial.outputs[0]);
    gemm.a_scaling = trial.inputs[Op::kAScaling];
    gemm.b_scaling = trial.inputs[Op::kBScaling];
    return gemm_candidates(context, gemm);
  });
}

int64_t scratch_bytes(Context&, const op::MatmulGelu&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::MatmulGelu& fused, const Instruction& call) {
  return pick_gemm(context, fused.matmul, call, [&](const Instruction& trial) {
    const Operand& y = trial.outputs[op::MatmulGelu::kY];
    const Operand& saved = trial.outputs[op::MatmulGelu::kPreactivation];
    Gemm gemm = plain_gemm(fused.matmul, trial, trial.inputs[op::Matmul::kBias], saved ? saved : y);
    std::vector<Candidate> candidates;
    if (context.is_hopper && hopper::suits(fused.matmul, trial)) {
      candidates.push_back({"hopper", hopper::matmul_gelu(fused.matmul, trial)});
    }
    add_candidates(candidates, context, gemm, apply_gelu(gemm.result, y));
    if (suits_epilogue(y)) {
      gemm.result = y;
      gemm.epilogue = Gemm::Epilogue::gelu;
      gemm.gelu_input = saved;
      add_candidates(candidates, context, gemm, {});
    }
    return candidates;
  });
}

int64_t scratch_bytes(Context& context, const op::MatmulGeluGrad&, const Instruction& call) {
  const Operand& dx = call.outputs[op::MatmulGeluGrad::kDx];
  return std::max({Cublas::kWorkspaceBytes, column_sums_scratch_bytes(context, dx),
                   context.is_hopper ? hopper::gelu_grad_scratch_bytes(dx) : 0});
}

Launch compile(Context& context, const op::MatmulGeluGrad& fused, const Instruction& call) {
  using Op = op::MatmulGeluGrad;
  return pick_gemm(context, fused.matmul, call, [&](const Instruction& trial) {
    const Operand& x = trial.inputs[Op::kX];
    const Operand& dx = trial.outputs[Op::kDx];
    const Operand& sums = trial.outputs[Op::kSums];
    Gemm gemm = plain_gemm(fused.matmul, trial, {}, dx);
    std::vector<Candidate> candidates;
    if (context.is_hopper && hopper::suits(fused.matmul, trial)) {
      candidates.push_back({"hopper", hopper::matmul_gelu_grad(fused.matmul, trial)});
    }
    add_candidates(candidates, context, gemm,
                   sums ? sum_columns_of_gelu_grad(context, dx, x, sums, trial.scratch) : apply_gelu_grad(dx, x, dx));
    if (suits_epilogue(dx)) {
      gemm.epilogue = Gemm::Epilogue::gelu_grad;
      gemm.gelu_input = x;
      add_candidates(candidates, context, gemm, sums ? sum_columns(context, dx, sums, trial.scratch) : Launch{});
    }
    return candidates;
  });
}

}  // namespace whelp::cuda
