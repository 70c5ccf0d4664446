#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/cuda/gemm/gemv.cuh"
#include "backends/cuda/mma/fragments.cuh"
#include "backends/cuda/quant/blocks.cuh"

// A GEMV on GGUF's blocks. In 16 bits a warp has a tile of 16 rows, and takes 256 columns of it in a step: it copies
// their bytes to shared memory, decodes them into registers, and multiplies on the tensor cores. So the weights are
// rounded as for a Matmul, and x is not. Large matrices are bound by memory or, where that is as fast as an H100's, by
// the five or six instructions for each weight. Small ones are bound by latency, so the first step is decoded before
// the kernel waits for x.

namespace whelp::cuda {
namespace {

constexpr int kTileRows = 16;
constexpr int kTileTokens = 16;
constexpr int kMmaTokens = 8;
constexpr int kStepColumns = 256;
/// Four lanes share a row. The order of a sum's terms is free, so they take turns with runs of so many columns.
constexpr int kRun = 16;
constexpr int kRuns = kStepColumns / (4 * kRun);
constexpr int kChunkBytes = 16;
constexpr int kMostStepBytes = bytes_of(DType::q8_0, kStepColumns) + kChunkBytes;
constexpr int kMostWarps = 16;
/// Less than a block may have on sm_86 and sm_89.
constexpr int kMostSharedBytes = 96 << 10;

template <typename T>
using Problem = GemvProblem<T, std::byte>;

/// Where a warp's steps wait in shared memory. Rows may start at any even address, so what is copied is the aligned
/// chunks that a step's bytes touch.
struct Staging {
  explicit Staging(DType blocks)
      : type(blocks),
        step_bytes(static_cast<int>(bytes_of(type, kStepColumns))),
        copied_bytes(round_up(step_bytes + kChunkBytes - std::gcd(size_of(type), kChunkBytes), kChunkBytes)),
        pitch(std::max(copied_bytes, 160) | kChunkBytes) {}

  [[nodiscard]] constexpr int stage_bytes() const { return kTileRows * pitch; }
  [[nodiscard]] constexpr int warp_bytes() const { return stages * stage_bytes(); }

  DType type;
  /// Of one row. The pitch keeps neighbours in different banks.
  int step_bytes, copied_bytes, pitch;
  /// One is enough for a warp with one step.
  int stages = 2;
};

template <typename T>
struct Arguments {
  Problem<T> problem;
  Staging staging;
};

/// A step's weights, as A operands.
using StepWeights = mma::Fragment[kRuns][kRun / 4];

/// A warp's rows of the matrix.
class Tile {
 public:
  /// Past the matrix, rows decode to anything.
  template <typename T>
  __device__ Tile(const Problem<T>& p, const Staging& staging, int first_row)
      : staging_(staging),
        start_(p.row_of(first_row)),
        row_bytes_(p.row_length),
        bytes_(min(p.n - first_row, kTileRows) * row_bytes_),
        k_(p.k) {}

  /// There is one group of copies even past the last step.
  __device__ void start_copy(int step, std::byte* stage) const {
    if (step * kStepColumns < k_) {
      const int own = static_cast<int>(threadIdx.x % 4) * kChunkBytes;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int first = (offset(row(half), step) & -kChunkBytes) + own;
        const int length = min(staging_.copied_bytes - own, bytes_ - first);
        const uint32_t target = mma::shared_address(stage) + row(half) * staging_.pitch + own;
        const std::byte* const source = start_ + static_cast<uint32_t>(first);
#pragma unroll
        for (int i = 0; i < kMostStepBytes; i += 4 * kChunkBytes) {
          if (i < length) mma::copy_async(target + i, source + i);
        }
      }
    }
    mma::commit_copies();
  }

  template <typename T>
  __device__ void decode(int step, const std::byte* stage, StepWeights& weights) const {
    visit_blocks(staging_.type, [&]<typename Block>(Block) {
      constexpr bool kMayEndEarly = block_of(Block::kType) < kStepColumns;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::byte* bytes = stage + row(half) * staging_.pitch + (offset(row(half), step) & (kChunkBytes - 1));
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const uint32_t column = (4 * run + threadIdx.x % 4) * kRun;
          BlockRun<kRun, Block> own(bytes, column);
          if (kMayEndEarly && step * kStepColumns + column >= k_) own.make_zeros();
          const Floats<kRun> values = own.quick_weights();
#pragma unroll
          for (int i = 0; i < kRun; i += 2) weights[run][i / 4][i % 4 + half] = mma::pack<T>(values[i], values[i + 1]);
        }
      }
    });
  }

 private:
  /// A lane has a row in each half of the tile.
  [[nodiscard]] __device__ static int row(int half) { return threadIdx.x % kWarp / 4 + half * kTileRows / 2; }
  [[nodiscard]] __device__ int offset(int row, int step) const { return row * row_bytes_ + step * staging_.step_bytes; }

  const Staging& staging_;
  const std::byte* start_;
  int row_bytes_, bytes_, k_;
};

/// sums += weights · xᵀ, where each lane gives its token's row of x. Two sums halve the chain of waits.
template <typename T>
__device__ void multiply(Floats<4>& sums, const StepWeights& weights, const T* x, int step, int k) {
  Floats<4> odd = {};
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int column = step * kStepColumns + (4 * run + static_cast<int>(threadIdx.x % 4)) * kRun;
    const auto pairs = fetch<kRun / 2>(reinterpret_cast<const uint32_t*>(x + min(column, k - kRun)));
#pragma unroll
    for (int i = 0; i < kRun / 4; ++i)
      mma::multiply_add<T>(i % 2 == 0 ? sums : odd, weights[run][i], pairs[2 * i], pairs[2 * i + 1]);
  }
  sums += odd;
}

/// By a whole block.
template <typename T>
__device__ void write_normed(const Problem<T>& p, int token, T* target) {
  const RowNorm norm = p.template norm_of<8, true>(token);
#pragma unroll 2
  for (int c = threadIdx.x * 8; c < p.k; c += blockDim.x * 8) store(target + c, p.template load_x<8>(token, c, norm));
}

template <typename T>
__global__ void norm_kernel(const Problem<T> p) {
  await_earlier_kernels();
  write_normed(p, blockIdx.x, static_cast<T*>(p.y) + int64_t{blockIdx.x} * p.k);
}

/// Every warp has at least one step. A norm is for a single token.
template <typename T>
__global__ __launch_bounds__(kMostWarps* kWarp, 1) void gemv_kernel(const __grid_constant__ Arguments<T> arguments) {
  extern __shared__ uint4 shared_chunks[];  // NOLINT(*-non-const-global-variables): each block has its own
  const Problem<T>& p = arguments.problem;
  const Staging& staging = arguments.staging;
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = blockDim.x / kWarp;
  const int split = warp % p.k_splits;
  const int first_row = (blockIdx.x * (warps / p.k_splits) + warp / p.k_splits) * kTileRows;
  const int first_token = blockIdx.y * kTileTokens;
  const int tokens = min(p.tokens - first_token, kTileTokens);
  const auto space_of = [&](int owner) {
    return reinterpret_cast<std::byte*>(shared_chunks) + owner * staging.warp_bytes();
  };

  let_next_kernel_start();
  const Tile tile(p, staging, first_row);
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    tile.start_copy(split + turn * p.k_splits, space_of(warp) + turn * staging.stage_bytes());
  }
  p.prefetch_vectors(first_row + lane % kTileRows);

  T* const normed = reinterpret_cast<T*>(space_of(warps));
  // For the first 8 tokens and the others, if there are any.
  Floats<4> sums[2] = {};
#pragma unroll 1
  for (int step = split, turn = 0; step * kStepColumns < p.k; step += p.k_splits, turn ^= 1) {
    std::byte* const stage = space_of(warp) + turn * staging.stage_bytes();
    StepWeights weights;
    mma::await_copies<1>();
    __syncwarp();
    tile.decode<T>(step, stage, weights);
    __syncwarp();
    tile.start_copy(step + 2 * p.k_splits, stage);
    if (step == split) {
      await_earlier_kernels();
      if (p.normed) {
        write_normed(p, 0, normed);
        __syncthreads();
      }
    }
    multiply(sums[0], weights, p.normed ? normed : p.x_of(first_token + lane / 4), step, p.k);
    if (tokens > kMmaTokens) multiply(sums[1], weights, p.x_of(first_token + kMmaTokens + lane / 4), step, p.k);
  }

  // The warps that share a tile also share its results.
  const int own_row = first_row + lane % kTileRows;
  const int own_token = 2 * split + lane / kTileRows;
  const bool writes = own_row < p.n && own_token < tokens;
  const EpilogueInputs first_inputs = writes ? p.epilogue_inputs(first_token + own_token, own_row) : EpilogueInputs{};
  const auto part = [&](int owner, int token, int row) -> float& {
    return reinterpret_cast<float*>(space_of(owner))[token * kTileRows + row];
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    part(warp, i / 4 * kMmaTokens + lane % 4 * 2 + i % 2, lane / 4 + i / 2 % 2 * kTileRows / 2) = sums[i / 4][i % 4];
  }
  __syncthreads();
#pragma unroll 1
  for (int token = own_token; writes && token < tokens; token += 2 * p.k_splits) {
    float sum = 0;
#pragma unroll 4
    for (int other = 0; other < p.k_splits; ++other) sum += part(warp - split + other, token, lane % kTileRows);
    p.write(first_token + token, own_row, sum,
            token == own_token ? first_inputs : p.epilogue_inputs(first_token + token, own_row));
  }
}

/// Of a warp, in f32.
constexpr int kPlainRows = 2;

/// On the CUDA cores. Each token decodes the weights again.
__global__ void f32_kernel(const Arguments<float> arguments) {
  const Problem<float>& p = arguments.problem;
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarp;
  const int token = blockIdx.y;
  const int first_row = (blockIdx.x * kGemvWarps + threadIdx.x / kWarp) * kPlainRows;
  const RowNorm norm = p.normed ? p.norm_of<4>(token) : RowNorm{};
  const std::byte* const rows[kPlainRows] = {p.row_of(first_row), p.row_of(first_row + 1)};
  const Floats<kPlainRows> sums = dots_with_blocks<float>(
      arguments.staging.type, rows, p.k, [&](int column) { return p.load_x<16>(token, column, norm); });
  const float first = lanes_sum(sums[0]);
  const float second = lanes_sum(sums[1]);
  const int row = first_row + lane;
  if (lane < kPlainRows && row < p.n) p.write(token, row, lane == 0 ? first : second, p.epilogue_inputs(token, row));
}

/// How a block's warps share its work.
struct Teams {
  int tiles, k_splits;
};

/// A multiprocessor holds kMostWarps. Tiles are split until all have that many, since one warp's steps are slow.
Teams teams_for(const Context& context, int64_t tiles, int64_t steps, const Staging& staging) {
  const int64_t fitting = kMostSharedBytes / staging.warp_bytes();
  const int64_t most = std::min<int64_t>(tiles <= context.multiprocessors ? kMostWarps : kMostWarps / 2, fitting);
  const int64_t wanted = std::clamp<int64_t>(kMostWarps * context.multiprocessors / tiles, 1, most);
  const auto k_splits = static_cast<int>(ceil_div(steps, ceil_div(steps, wanted)));
  // Small blocks spread most evenly, and larger ones norm x less often.
  const int warps = k_splits == 1 || k_splits == steps ? 4 : 8;
  return {std::max(warps / k_splits, 1), k_splits};
}

template <typename T>
Launch launch_with(const Context& context, Problem<T> p, Staging staging, Teams teams, T* scratch) {
  p.k_splits = teams.k_splits;
  if (p.k <= p.k_splits * kStepColumns) staging.stages = 1;
  const int warps = teams.tiles * teams.k_splits;
  int64_t shared_bytes = warps * staging.warp_bytes();
  Launch norm;
  if (p.normed) {
    // Each block norms one token again. For more, a kernel of their own is faster.
    const int64_t normed_bytes = int64_t{sizeof(T)} * p.k;
    if (p.tokens == 1 && shared_bytes + normed_bytes <= kMostSharedBytes) {
      shared_bytes += normed_bytes;
    } else {
      Problem<T> only_norm = p;
      only_norm.y = scratch;
      p.x = scratch;
      p.normed = false;
      norm = overlapping_launcher(context, norm_kernel<T>, {p.tokens, kGemvWarps * kWarp}, only_norm);
    }
  }
  const dim3 blocks(ceil_div(p.n, teams.tiles * kTileRows), ceil_div(p.tokens, kTileTokens));
  return in_order({norm, overlapping_launcher(context, gemv_kernel<T>,
                                              {blocks, warps * kWarp, static_cast<int>(shared_bytes)}, {p, staging})});
}

}  // namespace

int64_t scratch_bytes(Context&, const op::FusedGemv& fused, const Instruction& call) {
  return fused.norm && is_blocks(call.inputs[op::Gemv::kMatrix].dtype) ? call.inputs[op::Gemv::kX].bytes() : 0;
}

Launch gemv_on_blocks(const Context& context, const op::FusedGemv& fused, const Instruction& call) {
  const Staging staging(call.inputs[op::Gemv::kMatrix].dtype);
  return with_type(call.inputs[op::Gemv::kX].dtype, [&]<typename T>() {
    const Problem<T> p(fused, call);
    if constexpr (std::is_same_v<T, float>) {
      const dim3 blocks(ceil_div(p.n, kGemvWarps * kPlainRows), p.tokens);
      return overlapping_launcher(context, f32_kernel, {blocks, kGemvWarps * kWarp}, {p, staging});
    } else {
      const int64_t tiles = ceil_div(p.n, kTileRows) * ceil_div(p.tokens, kTileTokens);
      return launch_with(context, p, staging, teams_for(context, tiles, ceil_div(p.k, kStepColumns), staging),
                         pointer<T>(call.scratch));
    }
  });
}

}  // namespace whelp::cuda
