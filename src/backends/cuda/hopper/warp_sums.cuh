#pragma once

#include "backends/cuda/hopper/async.cuh"

namespace whelp::cuda::hopper {

/// Adds up the rows that a warp has of an MMA, for finish_column_sums. Columns come in blocks of eight, of which a
/// lane has a pair.
template <int kBlocks>
class WarpSums {
 public:
  __device__ void add(int block, float2 pair) {
    own_[2 * block] += pair.x;
    own_[2 * block + 1] += pair.y;
  }

  /// No more than `columns` of them.
  __device__ void store(float* target, int columns, float factor = 1) {
    halve<kBlocks, 16>();
    halve<kBlocks / 2, 8>();
    halve<kBlocks / 4, 4>();
#pragma unroll
    for (int i = 0; i < kBlocks / 8; ++i) {
      const int column = lane() / 4 * kBlocks + 8 * i + lane() % 4 * 2;
      if (column < columns)
        *reinterpret_cast<float2*>(target + column) = {own_[2 * i] * factor, own_[2 * i + 1] * factor};
    }
  }

 private:
  /// Two lanes share out their columns, and each keeps kCount sums.
  template <int kCount, int kLanesApart>
  __device__ void halve() {
    const bool is_upper = (lane() & kLanesApart) != 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float lower = own_[i];
      const float upper = own_[i + kCount];
      own_[i] = (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, kLanesApart);
    }
  }

  float own_[2 * kBlocks] = {};
};

}  // namespace whelp::cuda::hopper
