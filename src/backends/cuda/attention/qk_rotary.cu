#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "backends/cuda/attention/token_rope.cuh"
#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/runtime/global_stores.cuh"
#include "backends/cuda/runtime/spans.cuh"

// QK-norm and RoPE. Bound by memory. A warp takes the queries, the keys or the values of a few tokens. Neighbouring
// lanes share a head, and each has the same pairs of every head that it meets, so their weights and a token's angles
// stay in registers.

namespace whelp::cuda {
namespace {

constexpr int kPairs = 8;
constexpr int kWarps = 4;
constexpr int kTokensPerWarp = 4;
constexpr int kHeadsInFlight = 2;
static_assert(op::Attention::kMaxHeadSize <= 2 * kPairs * kWarp);

/// A block's y.
enum Part : uint8_t { kQueries, kKeys, kValues };

template <typename T>
struct Arguments {
  const T* source;
  T* target;                  // it may be `source`
  const float* query_weight;  // both null without the norm
  const float* key_weight;
  const T* qkv;         // for the norm's gradient
  float* partial_sums;  // [2, blocks, head size], or null
  int64_t tokens;
  int heads, kv_heads;
  RopeArguments rope;
  int lanes_per_head;  // a power of two
  float epsilon;
  float sign;
};

/// The first and the second elements of a lane's pairs.
template <typename T>
struct Pairs {
  Vector<T, kPairs> halves[2];
};

template <typename T>
__device__ Pairs<float> widened(const Pairs<T>& pairs) {
  return {cast<float>(pairs.halves[0]), cast<float>(pairs.halves[1])};
}

/// Calls visit(side, i) for each element of Pairs.
template <typename Visitor>
__device__ void for_each_of_pairs(Visitor visit) {
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) visit(i / kPairs, i % kPairs);
}

/// A lane's place in a head. With kWhole, each side of its pairs is a whole vector. Pairs past the head's last read as
/// 0.
template <bool kWhole>
struct HeadLane {
  __device__ HeadLane(op::HeadPairs of_head, int lanes_per_head)
      : head_pairs(of_head), lanes(lanes_per_head), first(static_cast<int>(threadIdx.x) % lanes * kPairs) {}

  __device__ int column(int side, int i = 0) const { return head_pairs.column(first + i, side); }

  template <typename T>
  __device__ Pairs<T> read(const T* head, bool exists = true) const {
    Pairs<T> pairs{};
    if (!exists || first >= head_pairs.all) return pairs;
    if constexpr (kWhole) {
      pairs = {fetch<kPairs>(head + column(0)), fetch<kPairs>(head + column(1))};
    } else {
      for_each_of_pairs([&](int side, int i) {
        if (first + i < head_pairs.all) pairs.halves[side][i] = head[column(side, i)];
      });
    }
    return pairs;
  }

  template <typename T, typename From>
  __device__ void write(T* head, const Pairs<From>& pairs, bool exists = true) const {
    if (!exists || first >= head_pairs.all) return;
    if constexpr (kWhole) {
      store_global(head + column(0), pairs.halves[0]);
      store_global(head + column(1), pairs.halves[1]);
    } else {
      for_each_of_pairs([&](int side, int i) {
        if (first + i < head_pairs.all) head[column(side, i)] = static_cast<T>(pairs.halves[side][i]);
      });
    }
  }

  /// Over the head, of a · b.
  __device__ float mean_product(const Pairs<float>& a, const Pairs<float>& b) const {
    float sum = 0;
    for_each_of_pairs([&](int side, int i) { sum += a.halves[side][i] * b.halves[side][i]; });
    for (int step = lanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum * __fdividef(0.5F, static_cast<float>(head_pairs.all));
  }

  op::HeadPairs head_pairs;
  int lanes, first;
};

struct Angles {
  __device__ void rotate(Pairs<float>& pairs) const {
    auto& [first, second] = pairs.halves;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float rotated = first[i] * of_pairs[i].x - second[i] * of_pairs[i].y;
      second[i] = second[i] * of_pairs[i].x + first[i] * of_pairs[i].y;
      first[i] = rotated;
    }
  }

  float2 of_pairs[kPairs];
};

/// Writes change(angles, a head of the source, that of qkv if kReadsQkv) for each of this warp's heads, or copies them
/// if they are values. All lanes call it together; those with no head left pass zeros.
template <bool kReadsQkv, typename T, bool kWhole, typename Change>
__device__ void change_heads(const uint64_t* turns_per_position, const Arguments<T>& p, const HeadLane<kWhole>& lane,
                             Change change) {
  const int heads = blockIdx.y == kQueries ? p.heads : p.kv_heads;
  const int first_head = blockIdx.y == kQueries ? 0 : p.heads + (blockIdx.y == kKeys ? 0 : p.kv_heads);
  const int heads_at_once = kWarp / lane.lanes;
  const int own_head = static_cast<int>(threadIdx.x % kWarp) / lane.lanes;
  const int64_t first_token = (int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp) * kTokensPerWarp;
  const int32_t positions = p.rope.positions[min(first_token + threadIdx.x % kTokensPerWarp, p.tokens - 1)];

#pragma unroll 1
  for (int t = 0; t < kTokensPerWarp && first_token + t < p.tokens; ++t) {
    const int64_t start = ((first_token + t) * (p.heads + 2 * p.kv_heads) + first_head) * 2 * p.rope.pairs.all;
    const TokenRope rope =
        p.rope.at(turns_per_position, first_token + t, __shfl_sync(kAllLanes, positions, t), blockIdx.y == kQueries);
    Angles angles;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const bool rotates = blockIdx.y != kValues && lane.first + (kWhole ? 0 : i) < p.rope.pairs.rotated;
      angles.of_pairs[i] = rotates ? rope.cosine_and_sine_of(lane.first + i, p.sign) : float2{1, 0};
    }
#pragma unroll 1
    for (int done = 0; done < heads; done += kHeadsInFlight * heads_at_once) {
      const auto head = [&](int h) { return done + h * heads_at_once + own_head; };
      const auto place = [&](int h) { return start + head(h) * 2 * p.rope.pairs.all; };
      Pairs<T> source[kHeadsInFlight];
      Pairs<T> qkv[kHeadsInFlight];
#pragma unroll
      for (int h = 0; h < kHeadsInFlight; ++h) {
        source[h] = lane.read(p.source + place(h), head(h) < heads);
        qkv[h] = lane.read(p.qkv + place(h), kReadsQkv && blockIdx.y != kValues && head(h) < heads);
      }
#pragma unroll
      for (int h = 0; h < kHeadsInFlight; ++h) {
        Pairs<float> result = widened(source[h]);
        if (blockIdx.y != kValues) result = change(angles, result, widened(qkv[h]));
        lane.write(p.target + place(h), result, head(h) < heads);
      }
    }
  }
}

/// Without the norm, and with a sign of −1, it is its own gradient.
template <typename T, bool kWhole>
__global__ __launch_bounds__(kWarps* kWarp) void rope_kernel(const uint64_t* turns_per_position, const Arguments<T> p) {
  const HeadLane<kWhole> lane(p.rope.pairs, p.lanes_per_head);
  const bool has_norm = p.query_weight != nullptr;
  const Pairs<float> weight = lane.read(blockIdx.y == kQueries ? p.query_weight : p.key_weight, has_norm);
  change_heads<false>(turns_per_position, p, lane, [&](const Angles& angles, Pairs<float> x, const Pairs<float>&) {
    if (has_norm) {
      const float scale = rsqrtf(lane.mean_product(x, x) + p.epsilon);
      for_each_of_pairs([&](int side, int i) { x.halves[side][i] *= scale * weight.halves[side][i]; });
    }
    angles.rotate(x);
    return x;
  });
}

/// Adds up the lanes that have the same pairs, in a fixed order.
template <bool kWhole>
__device__ void store_block_sum(Pairs<float> sum, const HeadLane<kWhole>& lane, float* target) {
  __shared__ Pairs<float> of_threads[kWarps * kWarp];
  of_threads[threadIdx.x] = sum;
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= lane.lanes) return;
  for (int other = static_cast<int>(threadIdx.x) + lane.lanes; other < kWarps * kWarp; other += lane.lanes) {
    sum.halves[0] += of_threads[other].halves[0];
    sum.halves[1] += of_threads[other].halves[1];
  }
  lane.write(target, sum);
}

template <typename T, bool kWhole>
__global__ __launch_bounds__(kWarps* kWarp) void norm_grad_kernel(const uint64_t* turns_per_position,
                                                                  const Arguments<T> p) {
  const HeadLane<kWhole> lane(p.rope.pairs, p.lanes_per_head);
  const Pairs<float> weight = lane.read(blockIdx.y == kQueries ? p.query_weight : p.key_weight);
  Pairs<float> dweight{};
  change_heads<true>(turns_per_position, p, lane, [&](const Angles& angles, Pairs<float> gradient, Pairs<float> x) {
    angles.rotate(gradient);
    // With an epsilon of 0, the zeros of an idle lane must not bring a NaN into the sums.
    const float variance = lane.mean_product(x, x) + p.epsilon;
    const float scale = variance == 0 ? 0 : rsqrtf(variance);
    for_each_of_pairs([&](int side, int i) {
      x.halves[side][i] *= scale;
      dweight.halves[side][i] += gradient.halves[side][i] * x.halves[side][i];
      gradient.halves[side][i] *= weight.halves[side][i];
    });
    const float along_x = lane.mean_product(gradient, x);
    for_each_of_pairs([&](int side, int i) {
      gradient.halves[side][i] = scale * (gradient.halves[side][i] - along_x * x.halves[side][i]);
    });
    return gradient;
  });
  if (p.partial_sums == nullptr || blockIdx.y == kValues) return;
  store_block_sum(dweight, lane,
                  p.partial_sums + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * 2 * p.rope.pairs.all);
}

int token_blocks(const Instruction& call) {
  return static_cast<int>(ceil_div(call.inputs[0].rows(), kWarps * kTokensPerWarp));
}

/// `call` is a QkRotary's or its gradient's, whose first operands are in the same places.
Launch rotate(const Context& context, const op::QkRotary& rotary, const Instruction& call, float sign,
              const Operand& qkv = {}, float* partial_sums = nullptr) {
  using Op = op::QkRotary;
  const Operand& source = call.inputs[0];
  const Operand& target = call.outputs[0];
  const op::HeadPairs pairs(rotary.rope);
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(pairs.all, kPairs))));
  const RopeArguments rope(rotary.rope, lanes * kPairs, call.inputs[Op::kPositions], call.inputs[Op::kLengths]);
  const std::vector<uint64_t> turns = rope_turns(rotary.rope, rope.entries);
  const unsigned parts = pointer(source) == pointer(target) ? kValues : kValues + 1;
  const Geometry geometry{dim3(token_blocks(call), parts), kWarps * kWarp};
  return with_vectors(source.dtype, std::gcd(pairs.all, pairs.rotated), [&]<typename T, int N>() {
    const Arguments<T> arguments{pointer<T>(source),
                                 pointer<T>(target),
                                 pointer<float>(call.inputs[Op::kQueryWeight]),
                                 pointer<float>(call.inputs[Op::kKeyWeight]),
                                 pointer<T>(qkv ? qkv : source),
                                 partial_sums,
                                 source.rows(),
                                 rotary.heads,
                                 rotary.kv_heads,
                                 rope,
                                 lanes,
                                 rotary.epsilon,
                                 sign};
    return with_table(context, qkv ? norm_grad_kernel<T, N == kPairs> : rope_kernel<T, N == kPairs>, geometry, turns,
                      arguments);
  });
}

bool trains_weights(const Instruction& call) {
  return call.outputs[op::QkRotaryGrad::kDqueryWeight] || call.outputs[op::QkRotaryGrad::kDkeyWeight];
}

}  // namespace

Launch compile(Context& context, const op::QkRotary& rotary, const Instruction& call) {
  return rotate(context, rotary, call, 1);
}

int64_t scratch_bytes(Context&, const op::QkRotaryGrad&, const Instruction& call) {
  return trains_weights(call) ? 2 * token_blocks(call) * call.inputs[op::QkRotaryGrad::kQueryWeight].bytes() : 0;
}

Launch compile(Context& context, const op::QkRotaryGrad& grad, const Instruction& call) {
  using Op = op::QkRotaryGrad;
  const Operand& qkv = call.inputs[Op::kQkv];
  if (!trains_weights(call)) return rotate(context, grad.rotary, call, -1, qkv);
  auto* const partial_sums = pointer<float>(call.scratch);
  const std::array sums{call.outputs[Op::kDqueryWeight], call.outputs[Op::kDkeyWeight]};
  return in_order(
      {rotate(context, grad.rotary, call, -1, qkv, partial_sums),
       finish_column_sums(partial_sums, token_blocks(call), call.inputs[Op::kQueryWeight].elements(), sums)});
}

}  // namespace whelp::cuda
