#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/elementwise/swiglu.cuh"
#include "backends/cuda/runtime/overlap.cuh"

// Bound by memory. A thread takes a few channels down a span of tokens, with the last rows in its registers. It reads
// a little beyond the span, mostly from the L2 cache, so that it needs nothing from another thread.

namespace whelp::cuda {
namespace {

constexpr int kTaps = op::Convolution::kMaxTaps;
constexpr int kHalo = kTaps - 1;
constexpr int kThreads = 128;
/// Rows whose loads are in flight at once.
constexpr int kBatch = 8;
/// The rows that a thread reads, and the tokens that it writes.
constexpr int kForwardRows = 5 * kBatch;
constexpr int kForwardSpan = kForwardRows - kHalo;
constexpr int kBackwardRows = 8 * kBatch;
constexpr int kBackwardSpan = kBackwardRows - 2 * kHalo;
constexpr int kCachedSpan = 16;

template <typename T>
struct Problem {
  Problem(const op::Convolution& settings, const Instruction& call)
      : convolution(settings),
        x(pointer<T>(call.inputs[op::Convolution::kX])),
        weight(pointer<float>(call.inputs[op::Convolution::kWeight])),
        bias(pointer<float>(call.inputs[op::Convolution::kBias])),
        positions(pointer<int32_t>(call.inputs[op::Convolution::kPositions])),
        result(pointer<T>(call.outputs[0])),
        tokens(call.outputs[0].rows()),
        channels(call.outputs[0].columns()) {}

  /// A token that does not exist has -1, and so does not even see itself.
  [[nodiscard]] __device__ int reach(int64_t token) const {
    if (token < 0 || token >= tokens) return -1;
    const auto t = static_cast<int32_t>(token % convolution.length);
    return convolution.reach(t, positions == nullptr ? t : positions[token]);
  }

  op::Convolution convolution;
  const T* x;
  const float* weight;
  const float* bias;
  const int32_t* positions;
  /// y, or dx.
  T* result;
  int64_t tokens, channels;
};

/// The weights of N channels, and the rows that they meet. Both are indexed by how far back they are.
template <int N>
struct Filter {
  template <typename T>
  __device__ Filter(const Problem<T>& p, int64_t channel) : silu(p.convolution.silu) {
    const int taps = p.convolution.taps;
    if (p.bias != nullptr) bias = load<N>(p.bias + channel);
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
#pragma unroll
      for (int i = 0; i < N; ++i) weights[back][i] = back < taps ? p.weight[(channel + i + 1) * taps - 1 - back] : 0;
    }
  }

  __device__ void push(const Floats<N>& row) {
#pragma unroll
    for (int back = kHalo; back > 0; --back) rows[back] = rows[back - 1];
    rows[0] = row;
  }

  /// Before SiLU.
  [[nodiscard]] __device__ Floats<N> sums(int reach) const {
    Floats<N> total = bias;
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      if (back <= reach) add_product(total, weights[back], rows[back]);
    }
    return total;
  }

  [[nodiscard]] __device__ Floats<N> outputs(int reach) const {
    Floats<N> y = sums(reach);
    if (!silu) return y;
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = silu_gate(y[i], 1);
    return y;
  }

  static __device__ void add_product(Floats<N>& sum, const Floats<N>& a, const Floats<N>& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += a[i] * b[i];
  }

  bool silu;
  Floats<N> bias{};
  Floats<N> weights[kTaps];
  Floats<N> rows[kTaps]{};
};

/// A block's share: kRows rows from `first` on, for kThreads vectors of channels. Neighbouring blocks share the rows.
template <int N, int kRows, int kSpan>
struct Tile {
  template <typename T>
  __device__ explicit Tile(const Problem<T>& p) {
    __shared__ int all_reaches[kRows];
    __shared__ int64_t all_starts[kRows];
    const auto across = static_cast<unsigned>(ceil_div(p.channels, N * kThreads));
    span = blockIdx.x / across;
    first = span * kSpan - kHalo;
    channel = (int64_t{blockIdx.x % across} * kThreads + threadIdx.x) * N;
    if (threadIdx.x < kRows) {
      all_reaches[threadIdx.x] = p.reach(first + threadIdx.x);
      all_starts[threadIdx.x] = std::clamp<int64_t>(first + threadIdx.x, 0, p.tokens - 1) * p.channels;
    }
    __syncthreads();
    reaches = all_reaches;
    starts = all_starts;
  }

  static Geometry geometry(const Operand& x) {
    return {static_cast<unsigned>(ceil_div(x.rows(), kSpan) * ceil_div(x.columns(), N * kThreads)), kThreads};
  }

  /// A row that does not exist gives the nearest that does, which no token sees. So no load waits for a condition.
  template <typename T>
  __device__ void fetch_batch(const T* matrix, int row, Vector<T, N> (&batch)[kBatch]) const {
#pragma unroll
    for (int r = 0; r < kBatch; ++r) batch[r] = fetch<N>(matrix + channel + starts[row + r]);
  }

  int64_t span, first, channel;
  const int* reaches;
  const int64_t* starts;
};

template <int N>
using ForwardTile = Tile<N, kForwardRows, kForwardSpan>;
template <int N>
using BackwardTile = Tile<N, kBackwardRows, kBackwardSpan>;

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Problem<T> p) {
  const ForwardTile<N> tile(p);
  if (tile.channel >= p.channels) return;
  Filter<N> filter(p, tile.channel);
  T* y = p.result + tile.first * p.channels + tile.channel;
#pragma unroll 1
  for (int row = 0; row < kForwardRows; row += kBatch) {
    Vector<T, N> x[kBatch];
    tile.fetch_batch(p.x, row, x);
#pragma unroll
    for (int r = 0; r < kBatch; ++r, y += p.channels) {
      filter.push(cast<float>(x[r]));
      const int reach = tile.reaches[row + r];
      if (row + r >= kHalo && reach >= 0) store(y, filter.outputs(reach));
    }
  }
}

/// With kLearns, each span leaves its sums for the weight in `weight_parts`, and those for the bias in `bias_parts`.
template <typename T, int N, bool kLearns>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const Problem<T> p, const T* all_dy, float* weight_parts, float* bias_parts) {
  const BackwardTile<N> tile(p);
  if (tile.channel >= p.channels) return;
  Filter<N> filter(p, tile.channel);
  Floats<N> dweights[kTaps]{};
  Floats<N> dbias{};
  // Of the filter's rows. The oldest is complete once the newest token has added to it.
  Floats<N> drows[kTaps]{};
  T* dx = p.result + (tile.first - kHalo) * p.channels + tile.channel;
#pragma unroll 1
  for (int row = 0; row < kBackwardRows; row += kBatch) {
    Vector<T, N> x[kBatch];
    Vector<T, N> dy[kBatch];
    tile.fetch_batch(p.x, row, x);
    tile.fetch_batch(all_dy, row, dy);
#pragma unroll
    for (int r = 0; r < kBatch; ++r, dx += p.channels) {
      filter.push(cast<float>(x[r]));
      const int reach = tile.reaches[row + r];
      Floats<N> dsums = cast<float>(dy[r]);
      if (filter.silu) {
        const Floats<N> sums = filter.sums(reach);
#pragma unroll
        for (int i = 0; i < N; ++i) dsums[i] = silu_gate_gradients(dsums[i], sums[i], 1).dgate;
      }

      const bool learns = kLearns && row + r >= kHalo && row + r < kHalo + kBackwardSpan;
      if (learns && reach >= 0) dbias += dsums;
#pragma unroll
      for (int back = kHalo; back >= 0; --back) {
        drows[back] = back > 0 ? drows[back - 1] : Floats<N>{};
        if (back <= reach) filter.add_product(drows[back], dsums, filter.weights[back]);
        if (learns && back <= reach) filter.add_product(dweights[back], dsums, filter.rows[back]);
      }
      if (row + r >= 2 * kHalo && tile.reaches[row + r - kHalo] >= 0) store(dx, drows[kHalo]);
    }
  }
  if constexpr (kLearns) {
    const int64_t at = tile.span * p.channels + tile.channel;
    const int taps = p.convolution.taps;
    store(bias_parts + at, dbias);
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (back < taps) weight_parts[(at + i + 1) * taps - 1 - back] = dweights[back][i];
      }
    }
  }
}

template <typename T>
struct CachedProblem : Problem<T> {
  const int32_t* slots;
  T* pool;
  int64_t pool_rows;
};

/// Bound by latency. Only a sequence's first span reads its slot, so that span writes it too.
template <typename T>
__global__ void cached_kernel(const CachedProblem<T> p) {
  await_earlier_kernels();
  const int64_t length = p.convolution.length;
  const int kept = p.convolution.taps - 1;
  const int64_t spans = ceil_div(length, kCachedSpan);
  const int64_t channel = thread_in_grid() % p.channels;
  const int64_t sequence = thread_in_grid() / p.channels / spans;
  const int64_t first = thread_in_grid() / p.channels % spans * kCachedSpan;
  if (sequence * length >= p.tokens) return;

  const op::SlotUse use(p.positions, p.slots, sequence, length, p.pool_rows);
  const auto place = [&](int64_t t) { return (sequence * length + t) * p.channels + channel; };
  const auto in_slot = [&](int64_t slot, int64_t t) { return p.pool + ((slot + 1) * kept + t) * p.channels + channel; };
  const auto row = [&](int64_t t) {
    if (t >= 0) return load<1>(p.x + place(t));
    return use.continues && use.tokens > 0 ? load<1>(in_slot(use.read, t)) : Floats<1>{};
  };
  Filter<1> filter(p, channel);
  for (int64_t t = first - kept; t < std::min(first + kCachedSpan, length); ++t) {
    filter.push(row(t));
    if (t >= first) store(p.result + place(t), t < use.tokens ? filter.outputs(kept) : Floats<1>{});
  }
  if (first > 0 || use.tokens == 0) return;
  for (int t = -kept; t < 0; ++t) store(in_slot(use.written, t), row(use.tokens + t));
}

/// Calls `make<T, N>()`. With more than 4 channels a thread, the gradient would run out of registers.
template <typename Make>
Launch with_channels(const Operand& x, Make make) {
  return with_vectors(x.dtype, x.columns(),
                      [&]<typename T, int N>() { return make.template operator()<T, std::min(N, 4)>(); });
}

/// How many partial sums the bias's gradient has. The weight's has as many for each tap.
int64_t bias_part_count(const Instruction& call) {
  using Op = op::ConvolutionGrad;
  if (!call.outputs[Op::kDweight] && !call.outputs[Op::kDbias]) return 0;
  return ceil_div(call.inputs[Op::kX].rows(), kBackwardSpan) * call.inputs[Op::kX].columns();
}

}  // namespace

Launch compile(Context&, const op::Convolution& convolution, const Instruction& call) {
  const Operand& y = call.outputs[0];
  return with_channels(y, [&]<typename T, int N>() {
    return launcher(forward_kernel<T, N>, ForwardTile<N>::geometry(y), Problem<T>(convolution, call));
  });
}

int64_t scratch_bytes(Context&, const op::ConvolutionGrad& grad, const Instruction& call) {
  return bias_part_count(call) * (1 + grad.convolution.taps) * size_of(DType::f32);
}

Launch compile(Context&, const op::ConvolutionGrad& grad, const Instruction& call) {
  using Op = op::ConvolutionGrad;
  const Operand& dy = call.inputs[Op::kDy];
  const int64_t parts = bias_part_count(call);
  float* bias_parts = pointer<float>(call.scratch);
  float* weight_parts = bias_parts + parts;
  const auto finish = [&](const float* sums, const Operand& total) {
    return total ? finish_column_sums(sums, static_cast<int>(parts / dy.columns()), total.elements(), {&total, 1})
                 : Launch{};
  };
  return in_order({with_channels(dy,
                                 [&]<typename T, int N>() {
                                   return launcher(
                                       parts > 0 ? backward_kernel<T, N, true> : backward_kernel<T, N, false>,
                                       BackwardTile<N>::geometry(dy), Problem<T>(grad.convolution, call),
                                       pointer<T>(dy), weight_parts, bias_parts);
                                 }),
                   finish(weight_parts, call.outputs[Op::kDweight]), finish(bias_parts, call.outputs[Op::kDbias])});
}

Launch compile(Context& context, const op::CachedConvolution& cached, const Instruction& call) {
  using Op = op::CachedConvolution;
  const Operand& y = call.outputs[0];
  const Operand& pool = call.inputs[Op::kPool];
  const int64_t length = cached.convolution.length;
  return with_type(y.dtype, [&]<typename T>() {
    return overlapping_launcher(
        context, cached_kernel<T>, threads_for(y.elements() / length * ceil_div(length, kCachedSpan)),
        CachedProblem<T>{
            {cached.convolution, call}, pointer<int32_t>(call.inputs[Op::kSlots]), pointer<T>(pool), pool.rows()});
  });
}

}  // namespace whelp::cuda
