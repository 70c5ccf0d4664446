#include <algorithm>
#include <cfloat>

#include "backends/cuda/runtime/global_stores.cuh"

namespace whelp::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kVectorsInFlight = 4;

template <typename T>
struct Arguments {
  const T* logits;
  const int32_t* targets;
  const float* dtotal;
  T* dlogits;     // or null; it may be `logits`
  float* losses;  // or null
  int columns;
  int classes;
  int stashed_columns;
  float soft_cap;
};

/// A sum of exponentials, held as sum · e^top.
struct Exponentials {
  float top = -FLT_MAX;
  float sum = 0;

  __device__ void raise_top(float new_top) {
    sum *= exp_of(top - new_top);
    top = new_top;
  }
  __device__ void merge_lanes() {
    raise_top(lanes_max(top));
    sum = lanes_sum(sum);
  }
};

__device__ Exponentials merge_block(Exponentials own) {
  __shared__ float2 of_warps[kMaxThreads / kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  own.merge_lanes();
  if (lane == 0) of_warps[threadIdx.x / kWarp] = {own.top, own.sum};
  __syncthreads();
  Exponentials all;
  if (lane < blockDim.x / kWarp) all = {of_warps[lane].x, of_warps[lane].y};
  all.merge_lanes();
  return all;
}

/// cap · tanh(x / cap). The special function units bound the kernel with it, so bf16 takes the hardware's tanh, whose
/// 2^-11 is finer than its logits are. Otherwise an exponential that overflows gives the right limit.
template <typename T>
__device__ float capped(float x, float cap) {
  if constexpr (std::is_same_v<T, bf16>) return cap * quick_tanh(x * (1 / cap));
  return cap - __fdividef(2 * cap, 1 + exp_of(x * (2 / cap)));
}

/// As the softmax takes them: under the soft cap, and −∞ in the padding.
template <bool kCapped, typename T, int N>
__device__ Floats<N> scores_of(const Vector<T, N>& logits, int column, const Arguments<T>& p) {
  Floats<N> values = cast<float>(logits);
  if constexpr (kCapped) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = capped<T>(values[i], p.soft_cap);
  }
  if (column + N <= p.classes) return values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = column + i < p.classes ? values[i] : -INFINITY;
  return values;
}

/// A block for each token. Bound by memory, and the logits are a step's largest tensor, so they are read once and
/// written once: between the two passes a row waits in shared memory, as far as it fits. The second pass runs
/// backward, so that it finds the rest still in the L2 cache.
template <typename T, int N, bool kCapped>
__global__ __launch_bounds__(kMaxThreads) void loss_kernel(const Arguments<T> p) {
  extern __shared__ uint4 shared_words[];  // NOLINT(*-non-const-global-variables): each block has its own
  T* stash = reinterpret_cast<T*>(shared_words);
  const int64_t start = int64_t{blockIdx.x} * p.columns;
  const T* logits = p.logits + start;
  const int first = static_cast<int>(threadIdx.x) * N;
  const int stride = static_cast<int>(blockDim.x) * N;

  const int target = p.targets[blockIdx.x];
  if (target < 0 || target >= p.classes) {
    if (p.losses != nullptr && threadIdx.x == 0) p.losses[blockIdx.x] = 0;
    for (int column = first; column < p.columns && p.dlogits != nullptr; column += stride) {
      store_global(p.dlogits + start + column, filled<N>(0));
    }
    return;
  }
  const float target_logit = threadIdx.x == 0 ? scores_of<kCapped>(fetch<1>(logits + target), target, p)[0] : 0;

  Exponentials own;
  for (int base = first; base < p.columns; base += kVectorsInFlight * stride) {
    Vector<T, N> fetched[kVectorsInFlight];
#pragma unroll
    for (int v = 0; v < kVectorsInFlight; ++v) {
      if (base + v * stride < p.columns) fetched[v] = fetch<N>(logits + base + v * stride);
    }
#pragma unroll
    for (int v = 0; v < kVectorsInFlight; ++v) {
      const int column = base + v * stride;
      if (column >= p.columns) break;
      if (column < p.stashed_columns) store(stash + column, fetched[v]);
      const Floats<N> values = scores_of<kCapped>(fetched[v], column, p);
      float top = own.top;
#pragma unroll
      for (int i = 0; i < N; ++i) top = fmaxf(top, values[i]);
      own.raise_top(top);
#pragma unroll
      for (int i = 0; i < N; ++i) own.sum += exp_of(values[i] - top);
    }
  }
  const Exponentials all = merge_block(own);
  if (p.losses != nullptr && threadIdx.x == 0) p.losses[blockIdx.x] = all.top - target_logit + logf(all.sum);
  if (p.dlogits == nullptr) return;

  const float dtotal = *p.dtotal;
  const float factor = dtotal / all.sum;
  const int last = first + (p.columns - first + stride - 1) / stride * stride - stride;
#pragma unroll 2
  for (int column = last; column >= 0; column -= stride) {
    const Vector<T, N> fetched = column < p.stashed_columns ? fetch<N>(stash + column) : fetch<N>(logits + column);
    const Floats<N> scores = scores_of<kCapped>(fetched, column, p);
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = factor * exp_of(scores[i] - all.top);
    if (target >= column && target < column + N) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] -= column + i == target ? dtotal : 0;
    }
    if constexpr (kCapped) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float share = fmaxf(scores[i] * (1 / p.soft_cap), -1);  // the padding's is −∞
        values[i] *= 1 - share * share;
      }
    }
    store_global(p.dlogits + start + column, values);
  }
}

/// One block; bound by latency.
__global__ void total_kernel(const float* losses, int64_t count, float* total) {
  double sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += losses[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *total = static_cast<float>(sum);
}

struct Results {
  Operand dlogits, total, losses;
};

Launch cross_entropy(const Context& context, const op::CrossEntropy& loss, const Instruction& call,
                     const Results& results) {
  using Op = op::CrossEntropyWithGrad;
  const Operand& logits = call.inputs[Op::kLogits];
  Launch rows = with_vectors(logits.dtype, logits.columns(), [&]<typename T, int N>() {
    const auto room_for = [&](int blocks) -> int64_t {
      return (context.shared_bytes_per_multiprocessor / blocks - 2048) / 1024 * 1024 / sizeof(T);
    };
    // Two blocks share a multiprocessor, so that one computes while the other moves data, unless a row needs its room.
    const int blocks = results.dlogits && logits.columns() > room_for(2) ? 1 : 2;
    const int64_t stashed = results.dlogits ? std::min(logits.columns(), room_for(blocks)) : 0;
    const int64_t threads = round_up(ceil_div(logits.columns(), N * kVectorsInFlight), kWarp);
    const Geometry geometry{static_cast<unsigned>(logits.rows()),
                            static_cast<unsigned>(std::min<int64_t>(threads, kMaxThreads / blocks)),
                            static_cast<int>(stashed * sizeof(T))};
    return launcher(
        loss.soft_cap == 0 ? loss_kernel<T, N, false> : loss_kernel<T, N, true>, geometry,
        Arguments<T>{pointer<T>(logits), pointer<int32_t>(call.inputs[Op::kTargets]),
                     results.dlogits ? pointer<float>(call.inputs[Op::kDtotal]) : nullptr, pointer<T>(results.dlogits),
                     pointer<float>(results.losses), static_cast<int>(logits.columns()), static_cast<int>(loss.classes),
                     static_cast<int>(stashed), loss.soft_cap});
  });
  if (!results.total) return rows;
  return in_order({rows, launcher(total_kernel, {1, 1024}, pointer<float>(results.losses), logits.rows(),
                                  pointer<float>(results.total))});
}

}  // namespace

Launch compile(Context& context, const op::CrossEntropy& loss, const Instruction& call) {
  using Op = op::CrossEntropy;
  return cross_entropy(context, loss, call, {{}, call.outputs[Op::kTotal], call.outputs[Op::kLosses]});
}

Launch compile(Context& context, const op::CrossEntropyGrad& grad, const Instruction& call) {
  return cross_entropy(context, grad.loss, call, {.dlogits = call.outputs[0]});
}

Launch compile(Context& context, const op::CrossEntropyWithGrad& fused, const Instruction& call) {
  using Op = op::CrossEntropyWithGrad;
  return cross_entropy(context, fused.loss, call,
                       {call.outputs[Op::kDlogits], call.outputs[Op::kTotal], call.outputs[Op::kLosses]});
}

}  // namespace whelp::cuda
