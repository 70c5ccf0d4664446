#include "backends/cuda/norm/norm.cuh"

namespace whelp::cuda {
namespace {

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
  op::LayerNorm norm;
  int64_t rows;
  int columns;
  Fp8Target cast;  // for y, in its place
};

template <typename T, int N, int kVectors, typename Encoder>
__global__ __launch_bounds__(kMaxThreads, 2) void forward_kernel(const __grid_constant__ Forward<T> p) {
  Encoder encoder(p.cast);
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
  const float mean = p.norm.centered ? row_sum({total, 0}, 0).x * per_column : 0;

  float squares = 0;
  for_each([&](int v, int) {
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (x[v][i] - mean) * (x[v][i] - mean);
  });
  const float scale = rsqrtf(row_sum({squares, 0}, 1).x * per_column + p.norm.epsilon);

  for_each([&](int v, int column) {
    const Floats<N> weight = p.weight != nullptr ? load<N>(p.weight + column) : filled<N>(1);
    Floats<N> y = p.bias != nullptr ? load<N>(p.bias + column) : filled<N>(0);
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] += (x[v][i] - mean) * scale * weight[i];
    if constexpr (std::is_same_v<Encoder, Fp8Encoder>) {
      encoder.store(start + column, y);
    } else {
      store(p.y + start + column, y);
    }
    if (column == 0) p.statistics[row] = {mean, scale};
  });
  encoder.record_amax();
}

/// `call` is laid out as ResidualNorm's.
Launch forward(const op::ResidualNorm& fused, const Instruction& call, const Fp8Target& cast = {}) {
  using Op = op::ResidualNorm;
  const Operand& x = call.inputs[Op::kBranch];
  const RowLayout layout(x);
  return with_encoder(x, cast, [&]<typename T, int N, typename Encoder>() {
    const Forward<T> arguments{pointer<T>(x),
                               pointer<T>(call.inputs[Op::kResidual]),
                               pointer<float>(call.inputs[Op::kWeight]),
                               pointer<float>(call.inputs[Op::kBias]),
                               pointer<T>(call.outputs[Op::kSum]),
                               pointer<T>(call.outputs[Op::kY]),
                               pointer<float2>(call.outputs[Op::kStatistics]),
                               {fused.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])},
                               fused.norm,
                               x.rows(),
                               static_cast<int>(x.columns()),
                               cast};
    return launcher(layout.is_wide ? forward_kernel<T, N, kManyVectors, Encoder> : forward_kernel<T, N, 1, Encoder>,
                    {static_cast<unsigned>(layout.row_blocks), layout.threads}, arguments);
  });
}

}  // namespace

Launch compile(Context&, const op::ResidualNorm& fused, const Instruction& call) { return forward(fused, call); }

Launch compile(Context&, const op::ResidualNormToFp8& fused, const Instruction& call) {
  using Op = op::ResidualNormToFp8;
  const Operand& codes = call.outputs[Op::kCodes];
  return in_order({forward(fused.norm, call, {call.inputs[Op::kScaling], codes, codes.dtype}),
                   transpose_codes(codes, call.outputs[Op::kTransposed])});
}

Launch compile(Context&, const op::LayerNorm& norm, const Instruction& call) {
  return forward({norm}, as_residual_norm(call));
}

}  // namespace whelp::cuda
