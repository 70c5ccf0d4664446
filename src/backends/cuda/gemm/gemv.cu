#include <algorithm>
#include <bit>

#include "backends/cuda/gemm/gemv.cuh"
#include "backends/cuda/quant/blocks.h"

// A GEMV on the CUDA cores, for f32 and for odd lengths. Each warp normalizes x for itself.

namespace whelp::cuda {
namespace {

/// Of a warp.
constexpr int kRows = 4;
/// Of a lane, for each row, in one round.
constexpr int kLoads = 4;

/// In the end a warp has a lane for each pair of its rows and its tokens.
template <typename T, typename Weight, int N, int kTokens>
__global__ __launch_bounds__(kGemvWarps* kWarp) void gemv_kernel(const GemvProblem<T, Weight> p) {
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int first_token = blockIdx.y * kTokens;
  const int first_row = (blockIdx.x * kGemvWarps + warp) / p.k_splits * kRows;
  const int begin = (warp % p.k_splits * kWarp + lane) * N;
  const int stride = p.k_splits * kWarp * N;
  const int own_row = first_row + lane % kRows;
  const int own_token = first_token + lane / kRows;
  const bool writes = lane < kRows * kTokens && warp % p.k_splits == 0 && own_row < p.n && own_token < p.tokens;

  Vector<Weight, N> weights[kLoads][kRows];
  const auto fetch_weights = [&](int start) {
#pragma unroll
    for (int i = 0; i < kLoads * kRows; ++i) {
      const int c = start + i / kRows * stride;
      if (c < p.k) weights[i / kRows][i % kRows] = fetch<N>(p.row_of(first_row + i % kRows) + c);
    }
  };
  fetch_weights(begin);
  p.prefetch_vectors(own_row);

  await_earlier_kernels();
  const EpilogueInputs inputs = writes ? p.epilogue_inputs(own_token, own_row) : EpilogueInputs{};
  RowNorm norms[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (p.normed) norms[t] = p.template norm_of<N>(first_token + t);
  }
  float sums[kTokens][kRows] = {};
  for (int start = begin; start < p.k; start += kLoads * stride) {
    if (start != begin) fetch_weights(start);
#pragma unroll
    for (int u = 0; u < kLoads; ++u) {
      if (start + u * stride >= p.k) continue;
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const Floats<N> x = p.template load_x<N>(first_token + t, start + u * stride, norms[t]);
#pragma unroll
        for (int i = 0; i < N * kRows; ++i) sums[t][i / N] += x[i % N] * static_cast<float>(weights[u][i / N][i % N]);
      }
    }
  }

  __shared__ float parts[kGemvWarps][kTokens * kRows];
#pragma unroll
  for (int pair = 0; pair < kTokens * kRows; ++pair) {
    const float total = lanes_sum(sums[pair / kRows][pair % kRows]);
    if (lane == 0) parts[warp][pair] = total;
  }
  __syncthreads();
  if (!writes) return;
  float sum = 0;
  for (int split = 0; split < p.k_splits; ++split) sum += parts[warp + split][lane];
  p.write(own_token, own_row, sum, inputs);
}

template <int N, int kTokens, typename T, typename Weight>
Launch launch_with(const Context& context, GemvProblem<T, Weight> p) {
  p.k_splits = std::min<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(p.k, kLoads * kWarp * N))), kGemvWarps);
  const dim3 blocks(ceil_div(ceil_div(p.n, kRows) * p.k_splits, kGemvWarps), ceil_div(p.tokens, kTokens));
  return overlapping_launcher(context, gemv_kernel<T, Weight, N, kTokens>, {blocks, kGemvWarps * kWarp}, p);
}

template <typename T, typename Weight>
Launch launch_for(const Context& context, const GemvProblem<T, Weight>& p) {
  if (vector_length(p.k) == 1) return launch_with<1, 1>(context, p);
  return p.tokens > 1 ? launch_with<4, 4>(context, p) : launch_with<4, 1>(context, p);
}

}  // namespace

Launch compile(Context& context, const op::FusedGemv& fused, const Instruction& call) {
  if (is_blocks(call.inputs[op::Gemv::kMatrix].dtype)) return gemv_on_blocks(context, fused, call);
  if (Launch with_mma = gemv_on_tensor_cores(context, fused, call)) return with_mma;
  return with_type(call.inputs[op::Gemv::kX].dtype, [&]<typename T>() {
    return call.inputs[op::Gemv::kScales] ? launch_for(context, GemvProblem<T, int8_t>(fused, call))
                                          : launch_for(context, GemvProblem<T, T>(fused, call));
  });
}

Launch compile(Context& context, const op::Gemv&, const Instruction& call) {
  return compile(context, op::FusedGemv{}, as_fused_gemv(call));
}

}  // namespace whelp::cuda
