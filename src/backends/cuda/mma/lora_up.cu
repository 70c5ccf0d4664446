#include "backends/cuda/mma/lora.h"
#include "backends/cuda/mma/lora_strip.cuh"
#include "backends/cuda/mma/lora_sums.h"

// Bound by memory: the forward pass writes the full-width tensor once, and the backward pass reads its gradient once.

namespace whelp::cuda::mma {
namespace {

constexpr int kWarpPatches = 2;
constexpr int kWarpColumns = kWarpPatches * kPatchColumns;
constexpr int kStripColumns = kStripWarps * kWarpColumns;

/// On a multiprocessor, as the registers allow.
constexpr int forward_blocks(int64_t rank) { return rank > 16 ? 3 : 4; }
constexpr int backward_blocks(int64_t rank) { return rank > 16 ? 1 : 2; }

struct Strip {
  int band;
  /// In the full-width tensor, and among the rows of b.
  int64_t first_column, first_weight;
  /// From there to the band's end.
  int columns;
};

std::vector<int> strips_of_bands(const op::LoraUp& up) {
  std::vector<int> strips;
  strips.reserve(up.bands.size());
  for (const op::LoraUp::Band& band : up.bands)
    strips.push_back(static_cast<int>(ceil_div(band.columns, kStripColumns)));
  return strips;
}

/// Each band begins a new strip.
struct Bands {
  explicit Bands(const op::LoraUp& up) : count(static_cast<int>(up.bands.size())) {
    std::ranges::copy(up.bands, bands);
    for (const int of_band : strips_of_bands(up)) strips += of_band;
  }

  [[nodiscard]] __device__ Strip own_strip() const {
    int64_t within = int64_t{blockIdx.x} * kStripColumns;
    int64_t first_weight = 0;
    int band = 0;
    for (; within >= bands[band].columns; ++band) {
      within -= ceil_div(bands[band].columns, kStripColumns) * kStripColumns;
      first_weight += bands[band].columns;
    }
    return {band, bands[band].first_column + within, first_weight + within,
            static_cast<int>(bands[band].columns - within)};
  }

  op::LoraUp::Band bands[kMostBands];
  int count;
  int strips = 0;
};

template <typename T>
struct Arguments {
  Arguments(const op::LoraUp& up, const Instruction& call, const Operand& full_width_tensor)
      : low_rank(pointer<T>(call.inputs[op::LoraUp::kLowRank])),
        b(pointer<T>(call.inputs[op::LoraUp::kB])),
        full_width(pointer<T>(full_width_tensor)),
        tokens(full_width_tensor.rows()),
        columns(full_width_tensor.columns()),
        weights(call.inputs[op::LoraUp::kB].rows()),
        bands(up) {}

  const T* low_rank;
  const T* b;
  T* full_width;
  int64_t tokens, columns, weights;
  Bands bands;
};

/// The first column in the strip of one of this warp's patches.
__device__ int patch_column(int patch) { return warp_in_strip() * kWarpColumns + patch * kPatchColumns; }

template <int kRank, typename T>
__device__ LowRank<kRank> read_low_rank(const T* corner, int64_t row_stride, int64_t tokens) {
  LowRank<kRank> low_rank{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kMatrixSide + lane_row();
    if (row >= tokens) break;
#pragma unroll
    for (int r = 0; r < kRank / kMatrixSide; ++r) {
      low_rank.matrices[r][half] =
          *reinterpret_cast<const uint32_t*>(corner + row * row_stride + r * kMatrixSide + lane_pair());
    }
  }
  return low_rank;
}

/// It sums nothing and reads little, so its warps go their own ways.
template <typename T, int kRank>
__global__ __launch_bounds__(kStripThreads,
                             forward_blocks(kRank)) void forward_kernel(const __grid_constant__ Arguments<T> p,
                                                                        float scale, bool accumulate) {
  const Strip strip = p.bands.own_strip();
  if (patch_column(0) >= strip.columns) return;
  Weights<kRank, false> b[kWarpPatches];
#pragma unroll
  for (int i = 0; i < kWarpPatches; ++i) {
    b[i] =
        weights_by_column<kRank>(p.b + (strip.first_weight + patch_column(i)) * kRank, strip.columns - patch_column(i));
  }

  const int low_rank_stride = p.bands.count * kRank;
#pragma unroll 1
  for (int64_t token = blockIdx.y * kPatchTokens; token < p.tokens; token += gridDim.y * kPatchTokens) {
    const auto low_rank = read_low_rank<kRank>(p.low_rank + token * low_rank_stride + strip.band * kRank,
                                               low_rank_stride, p.tokens - token);
#pragma unroll
    for (int i = 0; i < kWarpPatches; ++i) {
      T* const corner = p.full_width + token * p.columns + strip.first_column + patch_column(i);
      const int64_t tokens = patch_column(i) + lane_column() < strip.columns ? p.tokens - token : 0;
      Patch<T> patch{};
      if (accumulate) patch.read(corner, p.columns, tokens);
#pragma unroll
      for (int j = 0; j < kPatchMatrices; ++j) patch.set(j, plus_low_rank(patch, j, scale, low_rank, b[i]));
      patch.write(corner, p.columns, tokens);
    }
  }
}

template <typename T, int kRank>
struct BackwardStage {
  FullWidthTile<T, kStripColumns> dy;
  LowRankTile<T, kRank> low_rank;
};

template <typename T, int kRank>
using BackwardWalk = StripWalk<BackwardStage<T, kRank>, 4, StripSums<kRank, 1>>;

template <typename T, int kRank>
__global__ __launch_bounds__(kStripThreads,
                             backward_blocks(kRank)) void backward_kernel(const __grid_constant__ Arguments<T> p,
                                                                          float* dlow_rank_partial_sums,
                                                                          float* db_partial_sums) {
  using Stage = BackwardStage<T, kRank>;
  const Strip strip = p.bands.own_strip();
  const auto first_weight = [&](int patch) { return strip.first_weight + patch_column(patch); };
  Weights<kRank, true> b[kWarpPatches];
#pragma unroll
  for (int i = 0; i < kWarpPatches; ++i) {
    b[i] = weights_by_column<kRank>(p.b + first_weight(i) * kRank, strip.columns - patch_column(i)).flipped();
  }

  WeightSums<kRank> db[kWarpPatches];
  const auto start = [&](Stage& stage, int64_t token) {
    const int low_rank_stride = p.bands.count * kRank;
    stage.dy.start_copy(p.full_width + token * p.columns + strip.first_column, p.columns, p.tokens - token,
                        strip.columns);
    stage.low_rank.start_copy(p.low_rank + token * low_rank_stride + strip.band * kRank, low_rank_stride,
                              p.tokens - token);
  };
  const auto work = [&](const Stage& stage, int64_t, auto& sums) {
    const LowRank<kRank> low_rank = stage.low_rank.get();
    LowRankSums<kRank> dlow_rank;
#pragma unroll
    for (int i = 0; i < kWarpPatches; ++i) {
      const Patch<T> dy = stage.dy.patch(patch_column(i));
      dlow_rank.add(dy, b[i]);
      db[i].add(dy, low_rank);
    }
    sums.put(0, dlow_rank);
  };
  BackwardWalk<T, kRank>::run(p.tokens, dlow_rank_partial_sums, start, work);

#pragma unroll
  for (int i = 0; i < kWarpPatches; ++i) {
    db[i].write_by_column(db_partial_sums + (blockIdx.y * p.weights + first_weight(i)) * kRank,
                          strip.columns - patch_column(i));
  }
}

LoraSums backward_sums(const Context& context, const op::LoraUp& up, const Instruction& call) {
  using Op = op::LoraUpGrad;
  return {.low_rank = {call.outputs[Op::kDlowRank], up.scale},
          .strips_of_bands = strips_of_bands(up),
          .weights = {{call.outputs[Op::kDb], up.scale}},
          .groups = token_groups(context, backward_blocks(call.inputs[Op::kB].columns()), Bands(up).strips,
                                 call.inputs[Op::kDy].rows()),
          .scratch = call.scratch};
}

}  // namespace

bool suits(const op::LoraUp& up, const Operand& b, const Operand& full_width) {
  const auto is_whole_vectors = [](const op::LoraUp::Band& band) {
    return band.first_column % kMatrixSide == 0 && band.columns % kMatrixSide == 0;
  };
  return size_of(b.dtype) == 2 && (b.columns() == 8 || b.columns() == 16 || b.columns() == 32) &&
         full_width.columns() % kMatrixSide == 0 && up.bands.size() <= kMostBands &&
         std::ranges::all_of(up.bands, is_whole_vectors);
}

Launch lora_up(const Context& context, const op::LoraUp& up, const Instruction& call) {
  const Operand& y = call.outputs[0];
  return with_rank<8, 16, 32>(call.inputs[op::LoraUp::kB], [&]<typename T, int kRank>() {
    const Arguments<T> arguments(up, call, y);
    const int strips = arguments.bands.strips;
    const dim3 blocks(strips, token_groups(context, forward_blocks(kRank), strips, y.rows()));
    return launcher(forward_kernel<T, kRank>, {blocks, kStripThreads}, arguments, up.scale, y.accumulate);
  });
}

int64_t lora_up_grad_scratch_bytes(const Context& context, const op::LoraUp& up, const Instruction& call) {
  return backward_sums(context, up, call).scratch_bytes();
}

Launch lora_up_grad(const Context& context, const op::LoraUp& up, const Instruction& call) {
  using Op = op::LoraUpGrad;
  const LoraSums sums = backward_sums(context, up, call);
  const Launch pass = with_rank<8, 16, 32>(call.inputs[Op::kB], [&]<typename T, int kRank>() {
    return launcher(
        backward_kernel<T, kRank>, {dim3(sums.strips(), sums.groups), kStripThreads, sizeof(BackwardWalk<T, kRank>)},
        Arguments<T>(up, call, call.inputs[Op::kDy]), sums.low_rank_partial_sums(), sums.weight_partial_sums(0));
  });
  return in_order({pass, sums.finish()});
}

}  // namespace whelp::cuda::mma
