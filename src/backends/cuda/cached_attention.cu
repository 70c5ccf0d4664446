#include <cfloat>

#include "backends/cuda/tiled_attention.h"
#include "backends/cuda/vectors.cuh"

namespace whelp::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kPerLane = kMaxHeadSize / kWarp;

template <typename T>
struct Arguments {
  const T* qkv;
  const int32_t* positions;
  const int32_t* slots;
  T* cache;
  T* y;
  int64_t length, slot_count, capacity;
  int width, key_width, head_size;

  __device__ const T* qkv_of(int64_t token) const { return qkv + token * (width + 2 * key_width); }

  /// The first row of a token's slot, or null if the token is padding.
  __device__ T* slot_of(int64_t token) const {
    const int32_t slot = slots[token / length];
    const int32_t position = positions[token];
    if (slot < 0 || slot >= slot_count || position < 0 || position >= capacity) return nullptr;
    return cache + slot * capacity * 2 * key_width;
  }
};

/// A block for each token.
template <typename T>
__global__ void append_kernel(const Arguments<T> p) {
  const int64_t token = blockIdx.x;
  T* slot = p.slot_of(token);
  if (slot == nullptr) return;
  T* row = slot + int64_t{p.positions[token]} * 2 * p.key_width;
  for (int c = threadIdx.x; c < 2 * p.key_width; c += blockDim.x) row[c] = p.qkv_of(token)[p.width + c];
}

/// A block for each token and head. Bound by the latency of reading the cache, so many warps share the keys; each keeps
/// a running softmax, and they are merged at the end.
template <typename T>
__global__ __launch_bounds__(kWarps* kWarp) void attend_kernel(const Arguments<T> p) {
  const int64_t token = blockIdx.x;
  const int head_column = static_cast<int>(blockIdx.y) * p.head_size;
  const int key_column = static_cast<int>(blockIdx.y) / (p.width / p.key_width) * p.head_size;
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  T* y = p.y + token * p.width + head_column;
  const T* slot = p.slot_of(token);
  if (slot == nullptr) {
    if (threadIdx.x < p.head_size) y[threadIdx.x] = static_cast<T>(0.0F);
    return;
  }
  const auto load_head = [&](const T* head) {
    Floats<kPerLane> values;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values[i] = i * kWarp + lane < p.head_size ? static_cast<float>(head[i * kWarp + lane]) : 0;
    }
    return values;
  };

  const Floats<kPerLane> query = load_head(p.qkv_of(token) + head_column);
  const float scale = 1 / sqrtf(static_cast<float>(p.head_size));
  Floats<kPerLane> mixed = filled<kPerLane>(0);
  float top = -FLT_MAX;
  float sum = 0;
  for (int64_t position = warp; position <= p.positions[token]; position += kWarps) {
    const Floats<kPerLane> key = load_head(slot + 2 * position * p.key_width + key_column);
    const Floats<kPerLane> value = load_head(slot + (2 * position + 1) * p.key_width + key_column);
    float score = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) score += query[i] * key[i];
    score = lanes_sum(score) * scale;
    const float new_top = fmaxf(top, score);
    const float shrink = exp_of(top - new_top);
    const float weight = exp_of(score - new_top);
    top = new_top;
    sum = sum * shrink + weight;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) mixed[i] = mixed[i] * shrink + weight * value[i];
  }

  __shared__ float tops[kWarps];
  __shared__ float sums[kWarps];
  __shared__ float parts[kWarps][kMaxHeadSize];
  if (lane == 0) {
    tops[warp] = top;
    sums[warp] = sum;
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) parts[warp][i * kWarp + lane] = mixed[i];
  __syncthreads();
  if (threadIdx.x >= p.head_size) return;
  for (const float other : tops) top = fmaxf(top, other);
  float numerator = 0;
  float denominator = 0;
  for (int w = 0; w < kWarps; ++w) {
    const float weight = exp_of(tops[w] - top);
    numerator += weight * parts[w][threadIdx.x];
    denominator += weight * sums[w];
  }
  y[threadIdx.x] = static_cast<T>(numerator / denominator);
}

}  // namespace

Launch compile(Context&, const op::CachedAttention& attention, const Instruction& call) {
  using Op = op::CachedAttention;
  const Operand& qkv = call.inputs[Op::kQkv];
  const Operand& cache = call.inputs[Op::kCache];
  return with_type(qkv.dtype, [&]<typename T>() {
    const Arguments<T> p{pointer<T>(qkv),
                         pointer<int32_t>(call.inputs[Op::kPositions]),
                         pointer<int32_t>(call.inputs[Op::kSlots]),
                         pointer<T>(cache),
                         pointer<T>(call.outputs[0]),
                         qkv.rows() / call.inputs[Op::kSlots].elements(),
                         cache.shape[0],
                         cache.shape[1],
                         static_cast<int>(call.outputs[0].columns()),
                         static_cast<int>(cache.columns() / 2),
                         checked_head_size({attention, call})};
    const auto tokens = static_cast<unsigned>(qkv.rows());
    return in_order({launcher(append_kernel<T>, {tokens, kWarps * kWarp}, p),
                     launcher(attend_kernel<T>, {dim3(tokens, attention.heads), kWarps * kWarp}, p)});
  });
}

}  // namespace whelp::cuda
