#include <algorithm>
#include <bit>

#include "backends/cuda/gelu.cuh"
#include "backends/cuda/overlap.cuh"

// Bound by latency, and for an output head by reading the matrix. A warp takes a slice of a few of its rows, small
// enough that one round of loads brings all of it into registers, and those loads leave before the kernel waits for x.
// Each warp norms x for itself, which is quicker than a barrier.

namespace whelp::cuda {
namespace {

using Finish = op::FusedThinMatmul::Finish;

constexpr int kWarps = 8;
/// Of each lane, for each row, in one round.
constexpr int kLoads = 4;

template <typename T, typename Weight>
struct Arguments {
  const T* x;
  const Weight* matrix;
  const float* scales;
  const T* bias;
  const float* norm_weight;
  const float* norm_bias;
  const void* other;
  void* y;
  int tokens, n, k, row_length;
  /// So many warps share a row, and each takes `slice` of its columns.
  int ways, slice;
  float epsilon;
  bool normed, centered, wide;
  Finish finish;
};

/// What turns an element of x into (x − mean) · factor.
struct RowNorm {
  float mean = 0;
  float factor = 1;
};

template <int N, typename T>
__device__ RowNorm row_norm(const T* x, int k, bool centered, float epsilon) {
  const auto mean_of = [&](auto term) {
    float sum = 0;
#pragma unroll kLoads
    for (int c = threadIdx.x % kWarp * N; c < k; c += kWarp * N) {
      const Floats<N> values = load<N>(x + c);
#pragma unroll
      for (int i = 0; i < N; ++i) sum += term(values[i]);
    }
    return lanes_sum(sum) / static_cast<float>(k);
  };
  const float mean = centered ? mean_of([](float value) { return value; }) : 0;
  return {mean, rsqrtf(mean_of([=](float value) { return (value - mean) * (value - mean); }) + epsilon)};
}

__device__ float finished(Finish finish, float y, float other) {
  if (finish == Finish::gelu) return gelu(y);
  return finish == Finish::silu_gate ? other * sigmoid(other) * y : other + y;
}

/// A warp has kRows rows of the matrix and kTokens of x, and in the end a lane for each pair.
template <typename T, typename Weight, int N, int kRows, int kTokens>
__global__ __launch_bounds__(kWarps* kWarp) void thin_matmul_kernel(const Arguments<T, Weight> p) {
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int first_token = blockIdx.y * kTokens;
  const int first_row = (blockIdx.x * kWarps + warp) / p.ways * kRows;
  const int begin = warp % p.ways * p.slice + lane * N;
  const int end = min((warp % p.ways + 1) * p.slice, p.k);

  Vector<Weight, N> weights[kLoads][kRows];
  const auto fetch_weights = [&](int start) {
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      const int c = start + u * kWarp * N;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (c < end) weights[u][r] = fetch<N>(p.matrix + int64_t{min(first_row + r, p.n - 1)} * p.row_length + c);
      }
    }
  };
  fetch_weights(begin);
  for (const float* vector : {p.norm_weight, p.norm_bias}) {
    if (vector != nullptr && threadIdx.x * kWarp < p.k) prefetch(vector + threadIdx.x * kWarp);
  }
  const int own_row = first_row + lane % kRows;
  const int own_token = first_token + lane / kRows;
  const bool writes = lane < kRows * kTokens && warp % p.ways == 0 && own_row < p.n && own_token < p.tokens;
  if (writes && p.scales != nullptr) prefetch(p.scales + own_row);
  if (writes && p.bias != nullptr) prefetch(p.bias + own_row);

  await_earlier_kernels();
  const int64_t place = int64_t{own_token} * p.n + own_row;
  const float scale = writes && p.scales != nullptr ? p.scales[own_row] : 1;
  const float bias = writes && p.bias != nullptr ? static_cast<float>(p.bias[own_row]) : 0;
  const float other = !writes || p.other == nullptr ? 0
                      : p.wide                      ? static_cast<const float*>(p.other)[place]
                                                    : static_cast<float>(static_cast<const T*>(p.other)[place]);
  const auto x_of = [&](int t) { return p.x + int64_t{min(first_token + t, p.tokens - 1)} * p.k; };
  RowNorm norms[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (p.normed) norms[t] = row_norm<N>(x_of(t), p.k, p.centered, p.epsilon);
  }

  float sums[kTokens][kRows] = {};
  for (int start = begin; start < end; start += kLoads * kWarp * N) {
    if (start != begin) fetch_weights(start);
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      const int c = start + u * kWarp * N;
      if (c >= end) continue;
      const Floats<N> gain = p.norm_weight != nullptr ? load<N>(p.norm_weight + c) : filled<N>(1);
      const Floats<N> shift = p.norm_bias != nullptr ? load<N>(p.norm_bias + c) : filled<N>(0);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const Floats<N> x = load<N>(x_of(t) + c);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const float normed = (x[i] - norms[t].mean) * norms[t].factor * gain[i] + shift[i];
#pragma unroll
          for (int r = 0; r < kRows; ++r) sums[t][r] += normed * static_cast<float>(weights[u][r][i]);
        }
      }
    }
  }

  float sum = 0;
#pragma unroll
  for (int pair = 0; pair < kTokens * kRows; ++pair) {
    const float total = lanes_sum(sums[pair / kRows][pair % kRows]);
    if (lane == pair) sum = total;
  }
  if (p.ways > 1) {
    __shared__ float parts[kWarps][kWarp];
    parts[warp][lane] = sum;
    __syncthreads();
    for (int way = 1; writes && way < p.ways; ++way) sum += parts[warp + way][lane];
  }
  if (!writes) return;
  const float y = finished(p.finish, sum * scale + bias, other);
  if (p.wide) {
    static_cast<float*>(p.y)[place] = y;
  } else {
    static_cast<T*>(p.y)[place] = static_cast<T>(y);
  }
}

template <typename T, typename Weight, int N, int kRows, int kTokens>
Launch launch_tiles(const Context& context, Arguments<T, Weight> p) {
  p.ways = std::min<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(p.k, kLoads * kWarp * N))), kWarps);
  p.slice = static_cast<int>(round_up(ceil_div(p.k, p.ways), kWarp * N));
  const dim3 blocks(ceil_div(ceil_div(p.n, kRows) * p.ways, kWarps), ceil_div(p.tokens, kTokens));
  return overlapping_launcher(context, thin_matmul_kernel<T, Weight, N, kRows, kTokens>, {blocks, kWarps * kWarp}, p);
}

template <typename T, typename Weight>
Launch launch_for(const Context& context, const op::FusedThinMatmul& fused, const Instruction& call) {
  using Op = op::ThinMatmul;
  using Fused = op::FusedThinMatmul;
  const Operand& x = call.inputs[Op::kX];
  const Operand& matrix = call.inputs[Op::kMatrix];
  const Arguments<T, Weight> p{.x = pointer<T>(x),
                               .matrix = pointer<Weight>(matrix),
                               .scales = pointer<float>(call.inputs[Op::kScales]),
                               .bias = pointer<T>(call.inputs[Op::kBias]),
                               .norm_weight = pointer<float>(call.inputs[Fused::kNormWeight]),
                               .norm_bias = pointer<float>(call.inputs[Fused::kNormBias]),
                               .other = pointer(call.inputs[Fused::kOther]),
                               .y = pointer(call.outputs[0]),
                               .tokens = static_cast<int>(x.rows()),
                               .n = static_cast<int>(matrix.rows()),
                               .k = static_cast<int>(x.columns()),
                               .row_length = static_cast<int>(matrix.columns()),
                               .epsilon = fused.norm ? fused.norm->epsilon : 0,
                               .normed = fused.norm.has_value(),
                               .centered = fused.norm && fused.norm->centered,
                               .wide = call.outputs[0].dtype == DType::f32,
                               .finish = fused.finish};
  if (vector_length(p.k) == 1) return launch_tiles<T, Weight, 1, 4, 1>(context, p);
  if (p.tokens > 1) return launch_tiles<T, Weight, 8, 4, 4>(context, p);
  // With a row each, the warps of a matrix should all fit beside those of the kernel before it.
  const bool is_large = p.n > 2 * kWarps * context.multiprocessors;
  return is_large ? launch_tiles<T, Weight, 8, 4, 1>(context, p) : launch_tiles<T, Weight, 8, 1, 1>(context, p);
}

}  // namespace

Launch compile(Context& context, const op::FusedThinMatmul& fused, const Instruction& call) {
  return with_type(call.inputs[op::ThinMatmul::kX].dtype, [&]<typename T>() {
    return call.inputs[op::ThinMatmul::kScales] ? launch_for<T, int8_t>(context, fused, call)
                                                : launch_for<T, T>(context, fused, call);
  });
}

Launch compile(Context& context, const op::ThinMatmul&, const Instruction& call) {
  return compile(context, op::FusedThinMatmul{}, as_fused_thin_matmul(call));
}

}  // namespace whelp::cuda
