#pragma once

#include "backends/cuda/runtime/kernels.h"

// The two forms of the gated delta rule. Every sum has one owner and a fixed order, so results are the same on every
// run.

namespace whelp::cuda::delta {

/// The operands of a DeltaRule, a DeltaRuleGrad or a CachedDeltaRule. Those that it lacks are null.
struct Problem {
  op::DeltaRule rule;
  DType dtype;
  int sequences, length;
  void *qkv, *y, *dy, *dqkv;
  const float *log_decay, *beta;
  float *dlog_decay, *dbeta;
  const int32_t *positions, *slots;
  float* pool;
  int64_t pool_rows;
  std::byte* scratch;

  /// A run is one value head in one sequence.
  [[nodiscard]] constexpr int64_t runs() const { return int64_t{sequences} * rule.value_heads; }
};

/// Token by token, in f32 throughout. The forward pass needs no scratch.
Launch stepped_forward(const Context& context, const Problem& p);
int64_t stepped_backward_scratch_bytes(const Problem& p);
Launch stepped_backward(const Problem& p);

/// In chunks of tokens, on the tensor cores of sm_80 and later: for bf16 or f16, and heads of multiples of 8.
int64_t chunked_forward_scratch_bytes(const Problem& p);
Launch chunked_forward(const Problem& p);
int64_t chunked_backward_scratch_bytes(const Problem& p);
Launch chunked_backward(const Problem& p);

}  // namespace whelp::cuda::delta
