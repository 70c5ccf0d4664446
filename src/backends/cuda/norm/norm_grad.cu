#include <array>

#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/norm/norm.cuh"

namespace whelp::cuda {
namespace {

enum Sum : uint8_t { kDweight, kDbias, kBranchSums, kSumCount };

template <typename T>
struct Backward {
  const T* dy;
  const T* x;
  const float* weight;
  const float2* statistics;
  T* dx;
  T* dbranch;
  float* partial_sums;  // [kSumCount, blocks, columns]
  Mask mask;
  bool accumulate;
  bool centered;
  int64_t rows;
  int columns;
  Fp8Target cast;  // for dbranch, in its place
};

/// Adds a vector over the rows of the block. The result is right in its first row of threads.
template <int N>
__device__ Floats<N> sum_over_block_rows(Floats<N> sum) {
  __shared__ Floats<N> of_threads[kMaxThreads];
  __syncthreads();
  of_threads[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  for (unsigned y = 1; y < blockDim.y && threadIdx.y == 0; ++y) sum += of_threads[y * blockDim.x + threadIdx.x];
  return sum;
}

/// Frozen weights need no sums, and without their registers more rows are in flight.
template <typename T, int N, int kVectors, typename Encoder, bool kHasSums>
__global__ __launch_bounds__(kMaxThreads) void backward_kernel(const __grid_constant__ Backward<T> p) {
  Encoder encoder(p.cast);
  const float per_column = 1.0F / p.columns;
  Floats<N> sums[kVectors][kSumCount] = {};
  int phase = 0;

  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < p.rows; first += int64_t{gridDim.x} * blockDim.y) {
    const int64_t row = first + threadIdx.y;
    const int64_t start = row * p.columns;
    const auto for_each = [&](auto visit) { for_own_vectors<N, kVectors>(row < p.rows, p.columns, visit); };
    Floats<N> normal[kVectors];
    Floats<N> dnormal[kVectors];
    Vector<T, N> so_far[kVectors];
    float2 statistics{};
    float2 projections{};  // of dnormal, on the ones and on normal

    for_each([&](int v, int column) {
      const Vector<T, N> dy = fetch<N>(p.dy + start + column);
      const Vector<T, N> x = fetch<N>(p.x + start + column);
      if (p.accumulate) so_far[v] = fetch<N>(p.dx + start + column);
      statistics = p.statistics[row];
      dnormal[v] = p.weight != nullptr ? load<N>(p.weight + column) : filled<N>(1);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float gradient = dy[i];
        normal[v][i] = (static_cast<float>(x[i]) - statistics.x) * statistics.y;
        dnormal[v][i] *= gradient;
        sums[v][kDweight][i] += gradient * normal[v][i];
        sums[v][kDbias][i] += gradient;
        projections.x += dnormal[v][i];
        projections.y += dnormal[v][i] * normal[v][i];
      }
    });
    projections = row_sum(projections, phase ^= 1);
    if (!p.centered) projections.x = 0;

    for_each([&](int v, int column) {
      Floats<N> dx = p.accumulate ? cast<float>(so_far[v]) : filled<N>(0);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        dx[i] += statistics.y * (dnormal[v][i] - (projections.x + normal[v][i] * projections.y) * per_column);
      }
      store(p.dx + start + column, dx);
      if (p.mask.site.active()) dx = p.mask.apply(dx, row, column);
      if constexpr (std::is_same_v<Encoder, Fp8Encoder>) {
        encoder.store(start + column, dx);
      } else if (p.dbranch != nullptr) {
        store(p.dbranch + start + column, dx);
      }
      sums[v][kBranchSums] += dx;
    });
    if constexpr (!kHasSums) break;  // then there is a block for each step of this loop
  }
  encoder.record_amax();

#pragma unroll 1
  for (int v = 0; kHasSums && v < kVectors; ++v) {
    const int column = static_cast<int>(v * blockDim.x + threadIdx.x) * N;
#pragma unroll
    for (int kind = 0; kind < kSumCount; ++kind) {
      const Floats<N> sum = sum_over_block_rows(sums[kVectors == 1 ? 0 : v][kind]);
      float* target = p.partial_sums + (int64_t{kind} * gridDim.x + blockIdx.x) * p.columns + column;
      if (threadIdx.y == 0 && column < p.columns) store(target, sum);
    }
  }
}

/// With sums there is one wave of blocks, each of which leaves its part of them.
int summing_blocks(const Context& context, const Operand& x) {
  const RowLayout layout(x);
  const int64_t per_multiprocessor = std::max(kMaxThreads / (layout.threads.x * layout.threads.y), 2U);
  return static_cast<int>(std::min(layout.row_blocks, per_multiprocessor * context.multiprocessors));
}

int64_t backward_scratch_bytes(const Context& context, const Operand& x) {
  return kSumCount * x.columns() * summing_blocks(context, x) * size_of(DType::f32);
}

template <typename T, int N, typename Encoder>
auto backward_kernel_for(const RowLayout& layout, bool has_sums) {
  if (layout.is_wide) return backward_kernel<T, N, kManyVectors, Encoder, true>;
  return has_sums ? backward_kernel<T, N, 1, Encoder, true> : backward_kernel<T, N, 1, Encoder, false>;
}

Launch backward(const Context& context, const op::ResidualNormGrad& fused, const Instruction& call,
                const Fp8Target& cast = {}) {
  using Op = op::ResidualNormGrad;
  const Operand& x = call.inputs[Op::kX];
  const RowLayout layout(x);
  const std::array sums{call.outputs[Op::kDweight], call.outputs[Op::kDbias], call.outputs[Op::kBranchSums]};
  const bool has_sums = layout.is_wide || std::ranges::any_of(sums, &Operand::present);
  const int blocks = has_sums ? summing_blocks(context, x) : static_cast<int>(layout.row_blocks);
  Launch rows = with_encoder(x, cast, [&]<typename T, int N, typename Encoder>() {
    const Backward<T> arguments{pointer<T>(call.inputs[Op::kDy]),
                                pointer<T>(x),
                                pointer<float>(call.inputs[Op::kWeight]),
                                pointer<float2>(call.inputs[Op::kStatistics]),
                                pointer<T>(call.outputs[Op::kDx]),
                                pointer<T>(call.outputs[Op::kDbranch]),
                                pointer<float>(call.scratch),
                                {fused.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])},
                                call.outputs[Op::kDx].accumulate,
                                fused.centered,
                                x.rows(),
                                static_cast<int>(x.columns()),
                                cast};
    return launcher(backward_kernel_for<T, N, Encoder>(layout, has_sums),
                    {static_cast<unsigned>(blocks), layout.threads}, arguments);
  });
  if (!has_sums) return rows;
  return in_order({rows, finish_column_sums(pointer<float>(call.scratch), blocks, x.columns(), sums)});
}

}  // namespace

int64_t scratch_bytes(Context& context, const op::ResidualNormGrad&, const Instruction& call) {
  return backward_scratch_bytes(context, call.inputs[0]);
}

Launch compile(Context& context, const op::ResidualNormGrad& fused, const Instruction& call) {
  return backward(context, fused, call);
}

int64_t scratch_bytes(Context& context, const op::ResidualNormGradToFp8&, const Instruction& call) {
  return backward_scratch_bytes(context, call.inputs[0]);
}

Launch compile(Context& context, const op::ResidualNormGradToFp8& fused, const Instruction& call) {
  using Op = op::ResidualNormGradToFp8;
  const Operand& codes = call.outputs[Op::kCodes];
  return in_order({backward(context, fused.grad, call, {call.inputs[Op::kScaling], codes, codes.dtype}),
                   transpose_codes(codes, call.outputs[Op::kTransposed])});
}

int64_t scratch_bytes(Context& context, const op::LayerNormGrad&, const Instruction& call) {
  return backward_scratch_bytes(context, call.inputs[0]);
}

Launch compile(Context& context, const op::LayerNormGrad& grad, const Instruction& call) {
  Instruction padded = call;
  padded.inputs.resize(op::ResidualNormGrad::kKey + 1);
  padded.outputs.resize(op::ResidualNormGrad::kBranchSums + 1);
  return compile(context, op::ResidualNormGrad{.centered = grad.centered}, padded);
}

}  // namespace whelp::cuda
