#include <algorithm>

#include "backends/cuda/gemm/gemv.cuh"

// A GEMV in 16 bits, on the tensor cores. Even for one token they win, since they need no instruction for each
// weight. A warp has 16 rows of the matrix and 8 tokens. The order of a sum's terms is free, so a lane takes eight
// neighbouring columns straight from memory, with no shuffle.

namespace whelp::cuda {
namespace {

constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
constexpr int kPerLane = 8;
/// Four lanes share a row.
constexpr int kTileColumns = 4 * kPerLane;
constexpr int kMostSharedBytes = 40 << 10;

/// Of the normed tokens in shared memory. Neighbours lie half the banks apart.
constexpr int staged_length(int k) { return (k + 63) / 64 * 64 + kTileColumns; }

/// sums += [upper; lower] · xᵀ, over kTileColumns
template <typename T>
__device__ void multiply(float (&sums)[4], const Vector<T, kPerLane>& upper, const Vector<T, kPerLane>& lower,
                         const Vector<T, kPerLane>& x) {
  const auto word = [](const Vector<T, kPerLane>& vector, int i) {
    return reinterpret_cast<const uint32_t*>(&vector)[i];
  };
#define WHELP_MMA(TYPES)                                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES                                                                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                         \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                   \
      : "r"(word(upper, i)), "r"(word(lower, i)), "r"(word(upper, i + 1)), "r"(word(lower, i + 1)), "r"(word(x, i)), \
        "r"(word(x, i + 1)))
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    // NOLINTNEXTLINE(bugprone-branch-clone): it does not compare the instructions' text
    if constexpr (std::is_same_v<T, bf16>) {
      WHELP_MMA("bf16.bf16");
    } else {
      WHELP_MMA("f16.f16");
    }
  }
#undef WHELP_MMA
}

/// Codes are exact in both 16-bit types.
template <typename T, typename Weight>
__device__ Vector<T, kPerLane> widened(const Vector<Weight, kPerLane>& weights) {
  if constexpr (std::is_same_v<T, Weight>) {
    return weights;
  } else {
    return cast<T>(cast<float>(weights));
  }
}

template <typename T, typename Weight, int kLoads>
__global__ __launch_bounds__(kGemvWarps* kWarp,
                             kLoads > 4 ? 1 : 3) void gemv_mma_kernel(const GemvProblem<T, Weight> p) {
  extern __shared__ uint4 staged_words[];  // NOLINT(*-non-const-global-variables): each block has its own
  __shared__ float parts[kGemvWarps][kTileTokens][kTileRows];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int split = warp & (p.k_splits - 1);
  const int first_token = blockIdx.y * kTileTokens;
  const int tokens = min(p.tokens - first_token, kTileTokens);
  const int first_row = (blockIdx.x * kGemvWarps + warp) / p.k_splits * kTileRows;
  const int own_column = lane % 4 * kPerLane;
  const int stride = p.k_splits * kTileColumns;

  const Weight* upper_row = p.row_of(first_row + lane / 4) + own_column;
  const Weight* lower_row = p.row_of(first_row + lane / 4 + kTileRows / 2) + own_column;
  Vector<Weight, kPerLane> upper[kLoads], lower[kLoads];
  const auto fetch_or_zeros = [&](const auto* row, int c) {
    using Element = std::remove_cvref_t<decltype(*row)>;
    Vector<Element, kPerLane> vector;
    using Whole = Word<sizeof(vector)>;
    reinterpret_cast<Whole&>(vector) = c + own_column < p.k ? *reinterpret_cast<const Whole*>(row + c) : Whole{};
    return vector;
  };
  const auto fetch_weights = [&](int start) {
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      upper[u] = fetch_or_zeros(upper_row, start + u * stride);
      lower[u] = fetch_or_zeros(lower_row, start + u * stride);
    }
  };
  fetch_weights(split * kTileColumns);
  // The warps that share a tile also share its results.
  const int own_row = first_row + lane % kTileRows;
  const int own_token = 2 * split + lane / kTileRows;
  p.prefetch_vectors(own_row);

  await_earlier_kernels();
  const bool writes = own_row < p.n && own_token < tokens;
  const EpilogueInputs first_inputs = writes ? p.epilogue_inputs(first_token + own_token, own_row) : EpilogueInputs{};
  const T* x = p.x_of(first_token + lane / 4) + own_column;
  if (p.normed) {
    T* staged = reinterpret_cast<T*>(staged_words);
    if (warp < tokens) {
      const RowNorm norm = p.template norm_of<kPerLane>(first_token + warp);
#pragma unroll 4
      for (int c = lane * kPerLane; c < p.k; c += kWarp * kPerLane) {
        store(staged + warp * staged_length(p.k) + c, p.template load_x<kPerLane>(first_token + warp, c, norm));
      }
    }
    __syncthreads();
    x = staged + min(lane / 4, tokens - 1) * staged_length(p.k) + own_column;
  }

  float sums[4] = {};
  for (int start = split * kTileColumns; start < p.k; start += kLoads * stride) {
    if (start >= stride) fetch_weights(start);
    Vector<T, kPerLane> columns[kLoads];
#pragma unroll
    for (int u = 0; u < kLoads; ++u) columns[u] = fetch_or_zeros(x, start + u * stride);
#pragma unroll
    for (int u = 0; u < kLoads; ++u) multiply(sums, widened<T>(upper[u]), widened<T>(lower[u]), columns[u]);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) parts[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * kTileRows / 2] = sums[i];
  __syncthreads();
  for (int token = own_token; writes && token < tokens; token += 2 * p.k_splits) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kGemvWarps; ++other) {
      if (other < p.k_splits) sum += parts[warp - split + other][token][lane % kTileRows];
    }
    p.write(first_token + token, own_row, sum,
            token == own_token ? first_inputs : p.epilogue_inputs(first_token + token, own_row));
  }
}

template <typename T, typename Weight>
Launch launch_for(const Context& context, GemvProblem<T, Weight> p) {
  const int64_t shared_bytes = p.normed ? int64_t{sizeof(T)} * std::min(p.tokens, kTileTokens) * staged_length(p.k) : 0;
  if (shared_bytes > kMostSharedBytes) return {};
  const int64_t tiles = ceil_div(p.n, kTileRows);
  const auto blocks = [&] { return static_cast<unsigned>(ceil_div(tiles * p.k_splits, kGemvWarps)); };
  // Each block normalizes x again, so there are no more of them than run at once.
  for (p.k_splits = kGemvWarps; p.k_splits > 1 && blocks() > 3U * context.multiprocessors;) p.k_splits /= 2;
  const bool is_long = p.k_splits == kGemvWarps && p.k > 4 * kGemvWarps * kTileColumns;
  return overlapping_launcher(
      context, is_long ? gemv_mma_kernel<T, Weight, 12> : gemv_mma_kernel<T, Weight, 4>,
      {dim3(blocks(), ceil_div(p.tokens, kTileTokens)), kGemvWarps * kWarp, static_cast<int>(shared_bytes)}, p);
}

template <typename T>
Launch launch_in(const Context& context, const op::FusedGemv& fused, const Instruction& call) {
  return call.inputs[op::Gemv::kScales] ? launch_for(context, GemvProblem<T, int8_t>(fused, call))
                                        : launch_for(context, GemvProblem<T, T>(fused, call));
}

}  // namespace

Launch gemv_on_tensor_cores(const Context& context, const op::FusedGemv& fused, const Instruction& call) {
  const Operand& x = call.inputs[op::Gemv::kX];
  if (x.columns() % kPerLane != 0) return {};
  if (x.dtype == DType::bf16) return launch_in<bf16>(context, fused, call);
  return x.dtype == DType::f16 ? launch_in<f16>(context, fused, call) : Launch{};
}

}  // namespace whelp::cuda
