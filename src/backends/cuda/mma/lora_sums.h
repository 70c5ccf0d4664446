#pragma once

#include <vector>

#include "backends/cuda/runtime/kernels.h"

// The partial sums that the blocks of lora_strip.cuh leave in scratch, and the kernel that adds them in a fixed order.

namespace whelp::cuda::mma {

constexpr int kMostBands = 4;

struct LoraSums {
  struct Result {
    Operand tensor;
    float factor = 1;
  };

  [[nodiscard]] int64_t scratch_bytes() const;
  /// [all bands' strips, tokens, rank]
  [[nodiscard]] float* low_rank_partial_sums() const { return pointer<float>(scratch); }
  /// [groups, the elements of weights[index]]
  [[nodiscard]] float* weight_partial_sums(size_t index) const {
    return low_rank_partial_sums() + floats_before(index);
  }
  [[nodiscard]] Launch finish() const;

  [[nodiscard]] int strips() const;
  [[nodiscard]] int64_t rank() const { return low_rank.tensor.columns() / std::ssize(strips_of_bands); }
  [[nodiscard]] int64_t floats_before(size_t weights_index) const;

  /// [tokens, bands · rank], in 16 bits
  Result low_rank;
  std::vector<int> strips_of_bands;
  /// Up to two, in f32.
  std::vector<Result> weights;
  int groups = 1;
  Address scratch;
};

}  // namespace whelp::cuda::mma
