#pragma once

#include "backends/cuda/recurrent/delta_rule.h"
#include "backends/cuda/runtime/vectors.cuh"

namespace whelp::cuda::delta {

/// One value head in one sequence. Tokens are counted from the sequence's first, and places in elements.
struct Run {
  __device__ Run(const Problem& problem, int64_t number)
      : p(problem), index(number), head(static_cast<int>(number % p.rule.value_heads)), tokens(p.length) {
    const int64_t sequence = number / p.rule.value_heads;
    first_token = sequence * p.length;
    if (p.slots == nullptr) return;
    const op::SlotUse use(p.positions, p.slots, sequence, p.length, p.pool_rows);
    tokens = static_cast<int>(use.tokens);
    if (tokens == 0) return;
    float* in_first_slot = p.pool + head * p.rule.key_size * p.rule.value_size;
    if (use.continues) first_state = in_first_slot + use.read * p.rule.state_width();
    last_state = in_first_slot + use.written * p.rule.state_width();
  }

  /// In qkv or dqkv.
  __device__ int64_t query(int t) const { return row(t) + head / p.rule.group() * p.rule.key_size; }
  __device__ int64_t key(int t) const { return query(t) + p.rule.key_width(); }
  __device__ int64_t value(int t) const { return row(t) + 2 * p.rule.key_width() + head * p.rule.value_size; }
  __device__ int64_t row(int t) const { return (first_token + t) * p.rule.qkv_width(); }
  /// In log_decay, beta or their gradients.
  __device__ int64_t gate(int t) const { return (first_token + t) * p.rule.value_heads + head; }
  /// In y or dy.
  __device__ int64_t result(int t) const { return gate(t) * p.rule.value_size; }

  __device__ bool starts_document(int t) const {
    if (p.slots != nullptr) return t == 0 && first_state == nullptr;
    return op::DeltaRule::starts_document(t, p.positions == nullptr ? t : p.positions[first_token + t]);
  }

  const Problem& p;
  int64_t index;
  int head;
  /// Those before the padding.
  int tokens;
  int64_t first_token;
  /// In the pool, if it is read and if it is written.
  const float* first_state = nullptr;
  float* last_state = nullptr;
};

/// What makes a key of length 1, and a query of length 1 / √(key size).
__device__ inline float key_scale(float squares) { return rsqrtf(squares + op::DeltaRule::kEpsilon); }
__device__ inline float query_scale(float squares, int key_size) {
  return rsqrtf((squares + op::DeltaRule::kEpsilon) * static_cast<float>(key_size));
}

}  // namespace whelp::cuda::delta
