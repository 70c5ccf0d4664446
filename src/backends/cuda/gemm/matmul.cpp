#include <algorithm>

#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/elementwise/elementwise.h"
#include "backends/cuda/gemm/cublas.h"
#include "backends/cuda/gemm/tuning.h"
#include "backends/cuda/hopper/gemm.h"
#include "core/error.h"

// Bound by the tensor cores. cuBLASLt's first guess is often not its fastest, and its GELU epilogues sometimes lose to
// a plain product and a pass of our own, so all of them race, with the kernels of hopper/ where those can run.

namespace whelp::cuda {
namespace {

constexpr int kAlgorithms = 8;

Product plain_product(const op::Matmul& layout, const Instruction& call, const Operand& bias, const Operand& result) {
  return {.layout = layout,
          .a = call.inputs[0],
          .b = call.inputs[1],
          .bias = bias,
          .result = result,
          .workspace = call.scratch};
}

/// The library's epilogues use a tanh that is good enough for bf16 alone, and need rows of whole vectors.
bool suits_epilogue(const Operand& result) { return result.dtype == DType::bf16 && result.columns() % 8 == 0; }

void add_candidates(std::vector<Candidate>& candidates, const Context& context, const Product& product,
                    const Launch& afterwards) {
  const char* kind = product.epilogue == Product::Epilogue::none ? "plain" : "epilogue";
  int rank = 0;
  for (const Launch& launch : context.cublas.algorithms(product, kAlgorithms)) {
    candidates.push_back({fmt::format("{} {}", kind, rank++), in_order({launch, afterwards})});
  }
}

Launch pick_product(Context& context, const op::Matmul& layout, const Instruction& call, const ListCandidates& list) {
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

std::vector<Candidate> product_candidates(const Context& context, const Product& product) {
  std::vector<Candidate> candidates;
  add_candidates(candidates, context, product, {});
  return candidates;
}

int64_t scratch_bytes(Context&, const op::Matmul&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::Matmul& product, const Instruction& call) {
  return pick_product(context, product, call, [&](const Instruction& trial) {
    return product_candidates(context,
                              plain_product(product, trial, trial.inputs[op::Matmul::kBias], trial.outputs[0]));
  });
}

int64_t scratch_bytes(Context&, const op::BatchedMatmul&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::BatchedMatmul& product, const Instruction& call) {
  return pick_product(context, product.layout, call, [&](const Instruction& trial) {
    Product batch = plain_product(product.layout, trial, {}, trial.outputs[0]);
    batch.factor = product.factor;
    batch.addend = trial.inputs[op::BatchedMatmul::kAddend];
    batch.addend_factor = product.addend_factor;
    return product_candidates(context, batch);
  });
}

int64_t scratch_bytes(Context&, const op::Fp8Matmul&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::Fp8Matmul&, const Instruction& call) {
  using Op = op::Fp8Matmul;
  constexpr op::Matmul kLayout{.transpose_b = true};
  return pick_product(context, kLayout, call, [&](const Instruction& trial) {
    Product product = plain_product(kLayout, trial, trial.inputs[Op::kBias], trial.outputs[0]);
    product.a_scaling = trial.inputs[Op::kAScaling];
    product.b_scaling = trial.inputs[Op::kBScaling];
    return product_candidates(context, product);
  });
}

int64_t scratch_bytes(Context&, const op::MatmulGelu&, const Instruction&) { return Cublas::kWorkspaceBytes; }

Launch compile(Context& context, const op::MatmulGelu& fused, const Instruction& call) {
  return pick_product(context, fused.matmul, call, [&](const Instruction& trial) {
    const Operand& y = trial.outputs[op::MatmulGelu::kY];
    const Operand& saved = trial.outputs[op::MatmulGelu::kProduct];
    Product product = plain_product(fused.matmul, trial, trial.inputs[op::Matmul::kBias], saved ? saved : y);
    std::vector<Candidate> candidates;
    if (context.is_hopper && hopper::suits(fused.matmul, trial)) {
      candidates.push_back({"hopper", hopper::matmul_gelu(fused.matmul, trial)});
    }
    add_candidates(candidates, context, product, apply_gelu(product.result, y));
    if (suits_epilogue(y)) {
      product.result = y;
      product.epilogue = Product::Epilogue::gelu;
      product.gelu_input = saved;
      add_candidates(candidates, context, product, {});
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
  return pick_product(context, fused.matmul, call, [&](const Instruction& trial) {
    const Operand& x = trial.inputs[Op::kX];
    const Operand& dx = trial.outputs[Op::kDx];
    const Operand& sums = trial.outputs[Op::kSums];
    Product product = plain_product(fused.matmul, trial, {}, dx);
    std::vector<Candidate> candidates;
    if (context.is_hopper && hopper::suits(fused.matmul, trial)) {
      candidates.push_back({"hopper", hopper::matmul_gelu_grad(fused.matmul, trial)});
    }
    add_candidates(candidates, context, product,
                   sums ? sum_columns_of_gelu_grad(context, dx, x, sums, trial.scratch) : apply_gelu_grad(dx, x, dx));
    if (suits_epilogue(dx)) {
      product.epilogue = Product::Epilogue::gelu_grad;
      product.gelu_input = x;
      add_candidates(candidates, context, product, sums ? sum_columns(context, dx, sums, trial.scratch) : Launch{});
    }
    return candidates;
  });
}

}  // namespace whelp::cuda
