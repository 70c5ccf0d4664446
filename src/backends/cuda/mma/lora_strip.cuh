#pragma once

#include <algorithm>

#include "backends/cuda/mma/lora_patches.cuh"

// The frame of LoRA's passes over a full-width tensor, which are bound by memory. A block stays with a strip of
// columns, whose weights and their gradients its warps keep in registers, and walks down its group's share of the
// tokens while the next ones are on their way. What it sums over its columns or its tokens is a partial sum; see
// lora_sums.h.

namespace whelp::cuda::mma {

constexpr int kStripWarps = 8;
constexpr int kStripThreads = kStripWarps * kWarp;

__device__ inline int warp_in_strip() { return static_cast<int>(threadIdx.x / kWarp); }

/// A patch's tokens of a strip, in shared memory.
template <typename T, int kColumns>
class FullWidthTile {
 public:
  /// What lies past `tokens` or `columns` becomes 0.
  __device__ void start_copy(const T* corner, int64_t row_stride, int64_t tokens, int columns) {
    static_assert(kStripThreads % kRowWords == 0 && kPatchTokens * kRowWords % kStripThreads == 0);
    const int word = static_cast<int>(threadIdx.x % kRowWords);
#pragma unroll
    for (int first = 0; first < kPatchTokens; first += kStripThreads / kRowWords) {
      const int row = first + static_cast<int>(threadIdx.x / kRowWords);
      const bool exists = row < tokens && word * kMatrixSide < columns;
      copy_async(shared_address(&words_[place(row, word)]),
                 exists ? corner + row * row_stride + word * kMatrixSide : corner, exists);
    }
  }

  __device__ Patch<T> patch(int first_column) const {
    const int word = (first_column + lane_column()) / kMatrixSide;
    return {fetch_fragment(&words_[place(lane_row(), word)]),
            fetch_fragment(&words_[place(kMatrixSide + lane_row(), word)])};
  }

 private:
  static constexpr int kRowWords = kColumns / kMatrixSide;

  /// A patch takes half of the banks in each row, so in odd rows it takes the other half.
  __device__ static int place(int row, int word) { return row * kRowWords + (word ^ (row % 2 * kPatchMatrices)); }

  uint4 words_[kPatchTokens * kRowWords];
};

/// The same tokens of a low-rank tensor, matrix after matrix.
template <typename T, int kRank>
class LowRankTile {
 public:
  __device__ void start_copy(const T* corner, int64_t row_stride, int64_t tokens) {
    const int row = static_cast<int>(threadIdx.x % kPatchTokens);
    const int r = static_cast<int>(threadIdx.x / kPatchTokens);
    if (r >= kRank / kMatrixSide) return;
    copy_async(shared_address(&words_[threadIdx.x * 4]),
               row < tokens ? corner + row * row_stride + r * kMatrixSide : corner, row < tokens);
  }

  __device__ LowRank<kRank> get() const {
    LowRank<kRank> low_rank;
#pragma unroll
    for (int i = 0; i < 2 * kRank / kMatrixSide; ++i)
      low_rank.matrices[i / 2][i % 2] = words_[i * kWarp + threadIdx.x % kWarp];
    return low_rank;
  }

 private:
  alignas(16) uint32_t words_[kPatchTokens * kRank / 2];
};

/// Where a block's warps add up their LowRankSums, for each of kBands.
template <int kRank, int kBands>
class StripSums {
 public:
  __device__ void put(int band, const LowRankSums<kRank>& own) {
#pragma unroll
    for (int r = 0; r < kParts; ++r)
      store(&of_warps_[warp_in_strip()][band * kParts + r][threadIdx.x % kWarp][0], own.sums[r]);
  }

  /// After a barrier. A band's partial sums are [strips, tokens, rank], and the next band's follow.
  __device__ void write(float* partial_sums, int64_t first_token, int64_t tokens) const {
    const int part = warp_in_strip();
    if (part >= kBands * kParts) return;
    Floats<4> sum = filled<4>(0);
#pragma unroll
    for (const auto& of_warp : of_warps_) sum += load<4>(&of_warp[part][threadIdx.x % kWarp][0]);
    const int64_t strip = part / kParts * gridDim.x + blockIdx.x;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t token = first_token + half * kMatrixSide + lane_row();
      if (token >= tokens) break;
      store_global(partial_sums + (strip * tokens + token) * kRank + part % kParts * kMatrixSide + lane_pair(),
                   Floats<2>{sum[2 * half], sum[2 * half + 1]});
    }
  }

 private:
  static constexpr int kParts = kRank / kMatrixSide;
  static_assert(kBands * kParts <= kStripWarps);

  Floats<4> of_warps_[kStripWarps][kBands * kParts][kWarp];
};

/// A block's shared memory. It must fit the 99 KiB that every GPU has.
template <typename Stage, int kStages, typename Sums>
struct StripWalk {
  /// start(stage, first token) starts the copies into a stage, and work(stage, first token, sums) uses them.
  template <typename Start, typename Work>
  __device__ static void run(int64_t tokens, float* low_rank_partial_sums, Start start, Work work) {
    static_assert(sizeof(StripWalk) <= 99 << 10);
    extern __shared__ uint4 strip_words[];  // NOLINT(*-non-const-global-variables): each block has its own
    auto& [stages, sums] = *reinterpret_cast<StripWalk*>(strip_words);
    const int64_t stride = int64_t{gridDim.y} * kPatchTokens;
    const auto refill = [&](Stage& stage, int64_t first_token) {
      if (first_token < tokens) start(stage, first_token);
      commit_copies();
    };

    int64_t first_token = int64_t{blockIdx.y} * kPatchTokens;
#pragma unroll 1
    for (int index = 0; index < kStages; ++index) refill(stages[index], first_token + index * stride);
#pragma unroll 1
    for (int index = 0; first_token < tokens; first_token += stride, index = (index + 1) % kStages) {
      await_copies<kStages - 1>();
      __syncthreads();
      work(stages[index], first_token, sums);
      __syncthreads();
      refill(stages[index], first_token + kStages * stride);
      sums.write(low_rank_partial_sums, first_token, tokens);
    }
  }

  Stage stages[kStages];
  Sums sums;
};

/// How many groups share the tokens. Each leaves partial sums, so it is the fewest that fill their last wave.
inline int token_groups(const Context& context, int blocks_per_multiprocessor, int64_t strips, int64_t tokens) {
  constexpr int kMostWaves = 4;
  const int64_t wave = int64_t{blocks_per_multiprocessor} * context.multiprocessors;
  int64_t waves = 1;
  while (waves < kMostWaves && waves * wave % strips > waves * wave / 10) ++waves;
  return static_cast<int>(std::clamp<int64_t>(waves * wave / strips, 1, ceil_div(tokens, kPatchTokens)));
}

/// Calls `make<T, kRank>()` for weights b [columns, rank] of 16 bits, whose rank is one of kRanks.
template <int... kRanks, typename Make>
Launch with_rank(const Operand& b, Make make) {
  Launch launch;
  const auto attempt = [&]<int kRank>() {
    if (b.columns() != kRank) return;
    launch = b.dtype == DType::bf16 ? make.template operator()<bf16, kRank>() : make.template operator()<f16, kRank>();
  };
  (attempt.template operator()<kRanks>(), ...);
  if (!launch) throw Error("device cuda has no fused LoRA of rank " + std::to_string(b.columns()));
  return launch;
}

}  // namespace whelp::cuda::mma
