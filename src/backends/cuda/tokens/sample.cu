#include <cfloat>
#include <climits>

#include "backends/cuda/runtime/overlap.cuh"
#include "core/sampling.h"

// A block for each row, bound by its passes over the logits: one for greedy decoding, and two for plain sampling. Top-k
// adds four, to find the k-th logit a byte at a time. Top-p never finds its threshold: it samples, weighs the tokens
// that outrank the result, and if those are too heavy samples again among them alone, which halves the weight on
// average.

namespace whelp::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kDigits = 256;

struct Arguments {
  const float* logits;
  const Sampling* settings;
  int32_t* positions;
  uint32_t* seen;
  int32_t* tokens;
  int classes, columns, words;
};

struct Candidate {
  float score = -INFINITY;
  int token = INT_MAX;

  __device__ void consider(const Candidate& other) {
    if (other.score > score || (other.score == score && other.token < token)) *this = other;
  }
};

/// Every thread gets it.
__device__ Candidate best_of_block(Candidate own) {
  const auto best_of_lanes = [](Candidate best) {
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) {
      best.consider({__shfl_xor_sync(kAllLanes, best.score, step), __shfl_xor_sync(kAllLanes, best.token, step)});
    }
    return best;
  };
  __shared__ float scores[kWarp];
  __shared__ int tokens[kWarp];
  own = best_of_lanes(own);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) {
    scores[threadIdx.x / kWarp] = own.score;
    tokens[threadIdx.x / kWarp] = own.token;
  }
  __syncthreads();
  return best_of_lanes({scores[threadIdx.x % kWarp], tokens[threadIdx.x % kWarp]});
}

/// GumbelNoise's call operator, which is for the host.
__device__ float gumbel(const GumbelNoise& noise, int token) { return -logf(-log1pf(-noise.uniform(token))); }

/// Bits that sort as the floats do.
__device__ uint32_t sortable(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0F);  // −0 becomes 0
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

template <int N>
struct Row {
  const float* logits;
  const uint32_t* seen;
  int classes;
  Sampling settings;

  [[nodiscard]] __device__ float penalized(int token, float logit) const {
    return settings.repetition_penalty != 1 && (seen[token / 32] >> token % 32 & 1U) != 0 ? settings.penalized(logit)
                                                                                          : logit;
  }

  /// Calls `visit(token, logit)` for this thread's share. Several loads leave at once.
  template <typename Visit>
  __device__ void each(Visit visit) const {
    constexpr int kLoads = 8;
    for (int start = threadIdx.x * N; start < classes; start += kLoads * kThreads * N) {
      Floats<N> values[kLoads];
#pragma unroll
      for (int u = 0; u < kLoads; ++u) {
        if (start + u * kThreads * N < classes) values[u] = load<N>(logits + start + u * kThreads * N);
      }
#pragma unroll
      for (int i = 0; i < kLoads * N; ++i) {
        const int token = start + i / N * kThreads * N + i % N;
        if (token < classes) visit(token, penalized(token, values[i / N][i % N]));
      }
    }
  }

  /// A NaN counts as infinite.
  [[nodiscard]] __device__ Candidate greedy() const {
    Candidate best;
    each([&](int token, float logit) {
      if (!(logit <= best.score)) best = {isnan(logit) ? INFINITY : logit, token};
    });
    return best_of_block(best);
  }

  /// As sortable bits.
  [[nodiscard]] __device__ uint32_t kth_largest(int k) const {
    __shared__ int counts[kDigits];
    __shared__ int2 found;
    uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
      __syncthreads();
      each([&](int, float logit) {
        const uint32_t digit = (sortable(logit) ^ prefix) >> shift;
        if (digit < kDigits) atomicAdd(&counts[digit], 1);
      });
      __syncthreads();
      if (threadIdx.x < kDigits) {
        int above = 0;
        for (int digit = threadIdx.x + 1; digit < kDigits; ++digit) above += counts[digit];
        if (above < k && k <= above + counts[threadIdx.x]) found = {static_cast<int>(threadIdx.x), above};
      }
      __syncthreads();
      prefix |= static_cast<uint32_t>(found.x) << shift;
      k -= found.y;
    }
    return prefix;
  }

  /// Of the tokens from `least` up.
  [[nodiscard]] __device__ float weight_from(uint32_t least, float top) const {
    float sum = 0;
    each([&](int, float logit) { sum += sortable(logit) >= least ? exp_of((logit - top) / settings.temperature) : 0; });
    __syncthreads();
    return block_sum(sum);
  }

  [[nodiscard]] __device__ int sample_from(uint32_t least, const Candidate& top, const GumbelNoise& noise) const {
    const float lowest = fmaxf(logf(settings.min_p), -GumbelNoise::kSpread);
    Candidate best{gumbel(noise, top.token), top.token};
    each([&](int token, float logit) {
      const float scaled = (logit - top.score) / settings.temperature;
      // The noise is below −log(uniform), and that rules out nearly every token with one quick logarithm.
      if (scaled >= lowest && sortable(logit) >= least && scaled - __logf(noise.uniform(token)) + 1e-3F > best.score) {
        best.consider({scaled + gumbel(noise, token), token});
      }
    });
    return best_of_block(best).token;
  }
};

template <int N>
__global__ __launch_bounds__(kThreads) void sample_kernel(const Arguments p) {
  await_earlier_kernels();
  const int64_t index = blockIdx.x;
  const int32_t position = p.positions[index];
  uint32_t* seen = p.seen + index * p.words;
  const Row<N> row{p.logits + index * p.columns, seen, p.classes, p.settings[index]};
  const Sampling& settings = row.settings;

  const Candidate top = row.greedy();
  const bool samples = position >= 0 && isfinite(top.score);
  int token = top.token;
  if (samples && settings.temperature > 0) {
    const GumbelNoise noise = settings.noise(position);
    uint32_t least = settings.top_k > 0 && settings.top_k < p.classes ? row.kth_largest(settings.top_k) : 0;
    const float allowed = settings.top_p < 1 ? settings.top_p * row.weight_from(least, top.score) : 0;
    while (true) {
      token = row.sample_from(least, top, noise);
      const float logit = row.penalized(token, row.logits[token]);
      least = sortable(logit) + 1;
      if (settings.top_p >= 1 || logit == top.score || row.weight_from(least, top.score) < allowed) break;
    }
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  p.tokens[index] = samples ? token : position < 0 ? 0 : op::Sample::kBroken;
  if (!samples) return;
  p.positions[index] = position + 1;
  atomicOr(&seen[token / 32], 1U << token % 32);  // which need not wait for the old word
}

}  // namespace

Launch compile(Context& context, const op::Sample& sample, const Instruction& call) {
  using Op = op::Sample;
  const Operand& logits = call.inputs[Op::kLogits];
  const Arguments p{pointer<float>(logits),
                    pointer<Sampling>(call.inputs[Op::kSettings]),
                    pointer<int32_t>(call.inputs[Op::kPositions]),
                    pointer<uint32_t>(call.inputs[Op::kSeen]),
                    pointer<int32_t>(call.outputs[0]),
                    static_cast<int>(sample.classes),
                    static_cast<int>(logits.columns()),
                    static_cast<int>(call.inputs[Op::kSeen].columns())};
  const Geometry geometry{static_cast<unsigned>(logits.rows()), kThreads};
  return overlapping_launcher(context, p.columns % 4 == 0 ? sample_kernel<4> : sample_kernel<1>, geometry, p);
}

}  // namespace whelp::cuda
