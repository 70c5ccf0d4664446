#include <algorithm>
#include <array>

#include "backends/cuda/column_sums.h"
#include "backends/cuda/vectors.cuh"

// Bound by memory, so every tensor is touched once. A block holds a few whole rows in registers, one vector to a
// thread; a thread stays with its columns, which makes the sums over rows cheap. Threads pair up by half warps,
// because widths such as 384 fill those exactly.

namespace whelp::cuda {
namespace {

constexpr int kHalfWarp = kWarp / 2;
constexpr int kUsualThreads = 384;
constexpr int kMaxThreads = 2 * kUsualThreads;
/// Rows too wide for that give each thread this many vectors, in local memory.
constexpr int kManyVectors = 12;

struct RowLayout {
  explicit RowLayout(const Operand& x) {
    const int64_t vectors = x.columns() / vector_length(x.columns());
    if (vectors > kMaxThreads * kManyVectors) {
      throw Error("device cuda has no layer_norm for rows of " + std::to_string(x.columns()));
    }
    is_wide = vectors > kMaxThreads;
    const int64_t needed = is_wide ? ceil_div(vectors, kManyVectors) : vectors;
    threads.x = round_up(needed, needed > kUsualThreads / 2 ? kWarp : kHalfWarp);
    threads.y = std::max(kUsualThreads / threads.x / 2 * 2, 1U);
    row_blocks = ceil_div(x.rows(), threads.y);
  }

  dim3 threads;
  bool is_wide;
  int64_t row_blocks;
};

/// Sums over the threads of a row. Successive calls must alternate `phase`, which saves a barrier.
__device__ float2 row_sum(float2 value, int phase) {
  __shared__ float2 of_half_warps[2][kMaxThreads / kHalfWarp];
  const unsigned count = blockDim.x / kHalfWarp;
  float2* row = of_half_warps[phase] + threadIdx.y * count;
  value = {lanes_sum<kHalfWarp>(value.x), lanes_sum<kHalfWarp>(value.y)};
  if (threadIdx.x % kHalfWarp == 0) row[threadIdx.x / kHalfWarp] = value;
  __syncthreads();
  float2 sum = row[0];
  for (unsigned i = 1; i < count; ++i) sum = {sum.x + row[i].x, sum.y + row[i].y};
  return sum;
}

/// Calls visit(index, column) for each of this thread's vectors in a row.
template <int N, int kVectors, typename Visitor>
__device__ void for_own_vectors(bool row_exists, int columns, Visitor visit) {
#pragma unroll 1
  for (int v = 0; v < kVectors; ++v) {
    const int column = static_cast<int>(v * blockDim.x + threadIdx.x) * N;
    if (row_exists && column < columns) visit(kVectors == 1 ? 0 : v, column);
  }
}

template <typename T>
struct Forward {
  const T* x;
  const T* residual;  // if there is one, sum = residual + dropout(x) is what is normalised
  const float* weight;
  const float* bias;
  T* sum;
  T* y;
  float2* statistics;
  Mask mask;
  float epsilon;
  int64_t rows;
  int columns;
};

template <typename T, int N, int kVectors>
__global__ __launch_bounds__(kMaxThreads, 2) void forward_kernel(const Forward<T> p) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t start = row * p.columns;
  const auto for_each = [&](auto visit) { for_own_vectors<N, kVectors>(row < p.rows, p.columns, visit); };
  const float per_column = 1.0F / p.columns;
  Floats<N> x[kVectors];

  float total = 0;
  for_each([&](int v, int column) {
    x[v] = load<N>(p.x + start + column);
    if (p.residual != nullptr) {
      const Floats<N> residual = load<N>(p.residual + start + column);
      if (p.mask.site.active()) x[v] = p.mask.apply(x[v], row, column);
      x[v] = store(p.sum + start + column, x[v] += residual);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) total += x[v][i];
  });
  const float mean = row_sum({total, 0}, 0).x * per_column;

  float squares = 0;
  for_each([&](int v, int) {
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (x[v][i] - mean) * (x[v][i] - mean);
  });
  const float scale = rsqrtf(row_sum({squares, 0}, 1).x * per_column + p.epsilon);

  for_each([&](int v, int column) {
    const Floats<N> weight = p.weight != nullptr ? load<N>(p.weight + column) : filled<N>(1);
    Floats<N> y = p.bias != nullptr ? load<N>(p.bias + column) : filled<N>(0);
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] += (x[v][i] - mean) * scale * weight[i];
    store(p.y + start + column, y);
    if (column == 0) p.statistics[row] = {mean, scale};
  });
}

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
  int64_t rows;
  int columns;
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

template <typename T, int N, int kVectors>
__global__ __launch_bounds__(kMaxThreads) void backward_kernel(const Backward<T> p) {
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

    for_each([&](int v, int column) {
      Floats<N> dx = p.accumulate ? cast<float>(so_far[v]) : filled<N>(0);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        dx[i] += statistics.y * (dnormal[v][i] - (projections.x + normal[v][i] * projections.y) * per_column);
      }
      store(p.dx + start + column, dx);
      if (p.dbranch != nullptr) {
        dx = p.mask.apply(dx, row, column);
        store(p.dbranch + start + column, dx);
      }
      sums[v][kBranchSums] += dx;
    });
  }

#pragma unroll 1
  for (int v = 0; v < kVectors; ++v) {
    const int column = static_cast<int>(v * blockDim.x + threadIdx.x) * N;
#pragma unroll
    for (int kind = 0; kind < kSumCount; ++kind) {
      const Floats<N> sum = sum_over_block_rows(sums[kVectors == 1 ? 0 : v][kind]);
      float* target = p.partial_sums + (int64_t{kind} * gridDim.x + blockIdx.x) * p.columns + column;
      if (threadIdx.y == 0 && column < p.columns) store(target, sum);
    }
  }
}

/// `call` is laid out as ResidualNorm's.
Launch forward(const op::ResidualNorm& fused, const Instruction& call) {
  using Op = op::ResidualNorm;
  const Operand& x = call.inputs[Op::kBranch];
  const RowLayout layout(x);
  return with_vectors(x.dtype, x.columns(), [&]<typename T, int N>() {
    const Forward<T> arguments{pointer<T>(x),
                               pointer<T>(call.inputs[Op::kResidual]),
                               pointer<float>(call.inputs[Op::kWeight]),
                               pointer<float>(call.inputs[Op::kBias]),
                               pointer<T>(call.outputs[Op::kSum]),
                               pointer<T>(call.outputs[Op::kY]),
                               pointer<float2>(call.outputs[Op::kStatistics]),
                               {fused.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])},
                               fused.norm.epsilon,
                               x.rows(),
                               static_cast<int>(x.columns())};
    return launcher(layout.is_wide ? forward_kernel<T, N, kManyVectors> : forward_kernel<T, N, 1>,
                    {static_cast<unsigned>(layout.row_blocks), layout.threads}, arguments);
  });
}

int backward_blocks(const Context& context, const Operand& x) {
  return static_cast<int>(std::min<int64_t>(RowLayout(x).row_blocks, 2 * context.multiprocessors));
}

int64_t backward_scratch_bytes(const Context& context, const Operand& x) {
  return kSumCount * x.columns() * backward_blocks(context, x) * size_of(DType::f32);
}

}  // namespace

Launch compile(Context&, const op::ResidualNorm& fused, const Instruction& call) { return forward(fused, call); }

Launch compile(Context&, const op::LayerNorm& norm, const Instruction& call) {
  return forward({norm}, as_residual_norm(call));
}

int64_t scratch_bytes(Context& context, const op::ResidualNormGrad&, const Instruction& call) {
  return backward_scratch_bytes(context, call.inputs[0]);
}

Launch compile(Context& context, const op::ResidualNormGrad& fused, const Instruction& call) {
  using Op = op::ResidualNormGrad;
  const Operand& x = call.inputs[Op::kX];
  const RowLayout layout(x);
  const int blocks = backward_blocks(context, x);
  const Launch rows = with_vectors(x.dtype, x.columns(), [&]<typename T, int N>() {
    const Backward<T> arguments{pointer<T>(call.inputs[Op::kDy]),
                                pointer<T>(x),
                                pointer<float>(call.inputs[Op::kWeight]),
                                pointer<float2>(call.inputs[Op::kStatistics]),
                                pointer<T>(call.outputs[Op::kDx]),
                                pointer<T>(call.outputs[Op::kDbranch]),
                                pointer<float>(call.scratch),
                                {fused.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])},
                                call.outputs[Op::kDx].accumulate,
                                x.rows(),
                                static_cast<int>(x.columns())};
    return launcher(layout.is_wide ? backward_kernel<T, N, kManyVectors> : backward_kernel<T, N, 1>,
                    {static_cast<unsigned>(blocks), layout.threads}, arguments);
  });
  const std::array sums{call.outputs[Op::kDweight], call.outputs[Op::kDbias], call.outputs[Op::kBranchSums]};
  return in_order({rows, finish_column_sums(pointer<float>(call.scratch), blocks, x.columns(), sums)});
}

int64_t scratch_bytes(Context& context, const op::LayerNormGrad&, const Instruction& call) {
  return backward_scratch_bytes(context, call.inputs[0]);
}

Launch compile(Context& context, const op::LayerNormGrad&, const Instruction& call) {
  Instruction padded = call;
  padded.inputs.resize(op::ResidualNormGrad::kKey + 1);
  padded.outputs.resize(op::ResidualNormGrad::kBranchSums + 1);
  return compile(context, op::ResidualNormGrad{}, padded);
}

}  // namespace whelp::cuda
