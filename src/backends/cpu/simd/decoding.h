#pragma once

#include "backends/cpu/simd/simd.h"
#include "core/sampling.h"

// The SIMD code of decoding: GEMV, attention over a KV cache, and sampling.

namespace whelp::cpu {

/// Attention over some of the keys of a KV cache, not yet divided by the sums of its weights.
struct PartialAttention {
  /// For each head: the largest score, Σ exp(score − top), and the values mixed with those weights.
  float* tops;
  float* sums;
  float* mixed;
};

/// All the heads of one token, and the positions that they read: see op::CachedAttention.
struct CacheScan {
  float* queries;  // already scaled
  const void* pool;
  const int32_t* block_table;
  int64_t begin, end;
  int64_t heads, group, head_size;
  PartialAttention result;
};

/// The tokens whose logit is at least `least`. The others weigh nothing.
struct Candidates {
  const float* logits;
  float least;
  /// A token weighs exp((logit − top) · coldness).
  float top;
  float coldness;
};

struct DecodingRoutines {
  struct Typed {
    /// sums = a · bᵀ, for b [n, k]
    void (*gemv)(SkinnyGemm gemm);
    /// Null for codes.
    void (*scan_cache)(CacheScan scan);
  };

  Typed f32, bf16, codes;

  /// The largest of each kLogitBlock logits. False if any logit is NaN.
  bool (*block_tops)(const float* logits, int64_t count, float* tops);
  /// Of the candidates from `begin` to `end`.
  float (*total_weight)(const Candidates& candidates, int64_t begin, int64_t end);
  /// The first of them whose log weight plus noise may reach `score`, or else `end`. It rarely errs, and misses none.
  int64_t (*next_contender)(const Candidates& candidates, int64_t begin, int64_t end, GumbelNoise noise, float score);

  [[nodiscard]] const Typed& of(DType dtype) const {
    return dtype == DType::i8 ? codes : dtype == DType::bf16 ? bf16 : f32;
  }
};

constexpr int64_t kLogitBlock = 64;

const DecodingRoutines& choose_decoding_routines(Vectors vectors);

}  // namespace whelp::cpu
