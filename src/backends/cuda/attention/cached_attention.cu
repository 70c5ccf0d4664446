#include <cfloat>

#include "backends/cuda/attention/tiled_attention.h"
#include "backends/cuda/runtime/overlap.cuh"

// A thread block for each token and head, bound by the latency of reading the KV cache. A few lanes share a key, so
// that hundreds of keys are on their way at once. Each such team keeps a running softmax, and they are merged at the
// end.

namespace whelp::cuda {
namespace {

constexpr int kMostWarps = 16;
/// What a lane has of a head, or twice as much if a warp would not hold it.
constexpr int kUsualPerLane = 8;
static_assert(op::Attention::kMaxHeadSize <= 2 * kUsualPerLane * kWarp);
constexpr unsigned kBlockTokens = op::CachedAttention::kBlockTokens;
/// Of a team, in one round.
constexpr int kMostKeys = 4;
/// A block table waits in shared memory, and the last round may look this far past its end. That of
/// the longest context takes 64 KiB, which every chip has beside the 32 for merging.
constexpr int kSpareEntries = kMostKeys * kMostWarps * (kWarp / 8) / kBlockTokens;

template <typename T>
struct Arguments {
  op::CachedAttention attention;
  const T* qkv;
  const int32_t* positions;
  const int32_t* tables;
  T* pool;
  T* y;
  int length;
  unsigned table_blocks, pool_blocks;
  int width, kv_width, head_size;
  /// A token that is alone in its sequence stores its own keys and values.
  bool appends;

  __device__ const T* qkv_of(int64_t token) const { return qkv + token * (width + 2 * kv_width); }
  __device__ const int32_t* table_of(int token) const { return tables + int64_t{token / length} * table_blocks; }

  // As unsigned numbers, negative positions and blocks are too large.
  __device__ bool is_in_table(unsigned position) const { return position / kBlockTokens < table_blocks; }
  __device__ bool is_in_pool(unsigned block) const { return block < pool_blocks; }

  __device__ T* row_in(unsigned block, unsigned position) const {
    return pool + uint64_t{block * kBlockTokens + position % kBlockTokens} * static_cast<unsigned>(2 * kv_width);
  }
};

/// A thread block for each token.
template <typename T>
__global__ void append_kernel(const Arguments<T> p) {
  await_earlier_kernels();
  const int token = blockIdx.x;
  const unsigned position = p.positions[token];
  if (!p.is_in_table(position)) return;
  const unsigned block = p.table_of(token)[position / kBlockTokens];
  if (!p.is_in_pool(block)) return;
  T* row = p.row_in(block, position);
  for (int c = threadIdx.x; c < 2 * p.kv_width; c += blockDim.x) row[c] = p.qkv_of(token)[p.width + c];
}

/// kLanes lanes share a key, and each moves N elements at a time. With the registers of two thread blocks to count on,
/// the compiler starts most loads of a round before it uses the first.
template <typename T, int N, int kLanes, int kPerLane = kUsualPerLane>
__global__ __launch_bounds__(kMostWarps* kWarp, 2 * kUsualPerLane / kPerLane) void attend_kernel(const Arguments<T> p) {
  constexpr int kKeys = kMostKeys * kUsualPerLane / kPerLane;
  const int token = blockIdx.x;
  const int group = p.width / p.kv_width;
  const int kv_column = blockIdx.y / group * p.head_size;
  const int member = threadIdx.x % kLanes;
  const int team = threadIdx.x / kLanes;
  const int teams = blockDim.x / kLanes;
  const auto column = [&](int i) { return (i / N * kLanes + member) * N; };
  // Past a head's end a lane reads its start again, which saves a branch for each load. The query is 0 there.
  const auto fetch_head = [&](const T* head) {
    Vector<T, kPerLane> own;
#pragma unroll
    for (int i = 0; i < kPerLane; i += N) copy_words<T, N>(&own[i], head + (column(i) < p.head_size ? column(i) : 0));
    return own;
  };

  // An earlier kernel may yet change the position, which makes this a bad hint and no more. None changes the table.
  const int likely_last = __ldcg(p.positions + token);
  extern __shared__ unsigned staged_table[];  // NOLINT(*-non-const-global-variables): each block has its own
  for (unsigned i = threadIdx.x; i < p.table_blocks + kSpareEntries; i += blockDim.x) {
    staged_table[i] = i < p.table_blocks ? p.table_of(token)[i] : 0;
  }
  __syncthreads();
  const auto row_of = [&](unsigned position) { return p.row_in(staged_table[position / kBlockTokens], position); };
  if (p.appends && p.is_in_table(likely_last)) {
    for (int i = 2 * p.attention.first_key(likely_last) + threadIdx.x; i < 2 * likely_last; i += blockDim.x) {
      prefetch(row_of(i / 2) + i % 2 * p.kv_width + kv_column);
    }
  }
  await_earlier_kernels();

  const int last = p.positions[token];
  const T* fresh = p.qkv_of(token) + p.width + kv_column;
  Floats<kPerLane> query = cast<float>(fetch_head(p.qkv_of(token) + blockIdx.y * p.head_size));
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) query[i] = column(i) < p.head_size ? query[i] : 0;
  T* y = p.y + int64_t{token} * p.width + blockIdx.y * p.head_size;
  if (!p.is_in_table(last) || !p.is_in_pool(staged_table[last / kBlockTokens])) {
    for (int c = threadIdx.x; c < p.head_size; c += blockDim.x) y[c] = static_cast<T>(0.0F);
    return;
  }

  const float scale = rsqrtf(static_cast<float>(p.head_size));
  Floats<kPerLane> mixed = filled<kPerLane>(0);
  float top = -FLT_MAX;
  float sum = 0;
  for (int first = p.attention.first_key(last); first <= last; first += kKeys * teams) {
    Vector<T, kPerLane> keys[kKeys], values[kKeys];
#pragma unroll
    for (int u = 0; u < kKeys; ++u) {
      const int position = first + u * teams + team;
      const T* cached = row_of(position) + kv_column;
      const T* row = position < last ? cached : fresh;
      keys[u] = fetch_head(row);
      values[u] = fetch_head(row + p.kv_width);
    }
    float scores[kKeys];
    float new_top = top;
#pragma unroll
    for (int u = 0; u < kKeys; ++u) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) dot += query[i] * static_cast<float>(keys[u][i]);
      dot = lanes_sum<kLanes>(dot);
      scores[u] = first + u * teams + team <= last ? dot * scale : -INFINITY;
      new_top = fmaxf(new_top, scores[u]);
    }
    const float shrink = exp_of(top - new_top);
    top = new_top;
    sum *= shrink;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) mixed[i] *= shrink;
#pragma unroll
    for (int u = 0; u < kKeys; ++u) {
      const float weight = exp_of(scores[u] - top);
      sum += weight;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) mixed[i] += weight * static_cast<float>(values[u][i]);
    }
  }
  if (p.appends && blockIdx.y % group == 0) {
    for (int i = threadIdx.x; i < 2 * p.head_size; i += blockDim.x) {
      const int c = i < p.head_size ? i : i - p.head_size + p.kv_width;
      row_of(last)[kv_column + c] = fresh[c];
    }
  }

  // First the teams of a warp, and then the warps.
  const float warp_top = lanes_max(top);
  const auto over_teams = [share = exp_of(top - warp_top)](float value) {
    value *= share;
#pragma unroll
    for (int step = kLanes; step < kWarp; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  };
  __shared__ float tops[kMostWarps];
  __shared__ float sums[kMostWarps];
  __shared__ float parts[kMostWarps][kLanes * kPerLane];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  sum = over_teams(sum);
  if (lane == 0) {
    tops[warp] = warp_top;
    sums[warp] = sum;
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float total = over_teams(mixed[i]);
    if (lane < kLanes) parts[warp][column(i) + i % N] = total;
  }
  __syncthreads();
  const int warps = blockDim.x / kWarp;
  const float block_top = lanes_max(lane < warps ? tops[lane] : -FLT_MAX);
  for (int c = threadIdx.x; c < p.head_size; c += blockDim.x) {
    float numerator = 0;
    float denominator = 0;
#pragma unroll 4
    for (int w = 0; w < warps; ++w) {
      const float weight = exp_of(tops[w] - block_top);
      numerator += weight * parts[w][c];
      denominator += weight * sums[w];
    }
    y[c] = static_cast<T>(numerator / denominator);
  }
}

template <typename T>
auto attend_kernel_for(int head_size) {
  constexpr int kRun = kUsualPerLane;
  const bool is_odd = vector_length(head_size) == 1;
  if (head_size > kRun * kWarp) {
    return is_odd ? attend_kernel<T, 1, kWarp, 2 * kRun> : attend_kernel<T, kRun, kWarp, 2 * kRun>;
  }
  if (is_odd) return attend_kernel<T, 1, kWarp>;
  if (head_size <= 8 * kRun) return attend_kernel<T, kRun, 8>;
  return head_size <= 16 * kRun ? attend_kernel<T, kRun, 16> : attend_kernel<T, kRun, kWarp>;
}

}  // namespace

Launch compile(Context& context, const op::CachedAttention& attention, const Instruction& call) {
  using Op = op::CachedAttention;
  const Operand& qkv = call.inputs[Op::kQkv];
  const Operand& tables = call.inputs[Op::kBlockTables];
  const Operand& pool = call.inputs[Op::kPool];
  const auto length = static_cast<int>(qkv.rows() / tables.rows());
  return with_type(qkv.dtype, [&]<typename T>() {
    const Arguments<T> p{attention,
                         pointer<T>(qkv),
                         pointer<int32_t>(call.inputs[Op::kPositions]),
                         pointer<int32_t>(tables),
                         pointer<T>(pool),
                         pointer<T>(call.outputs[0]),
                         length,
                         static_cast<unsigned>(tables.columns()),
                         static_cast<unsigned>(pool.rows() / kBlockTokens),
                         static_cast<int>(call.outputs[0].columns()),
                         static_cast<int>(pool.columns() / 2),
                         checked_head_size({attention, call}),
                         length == 1};
    const auto tokens = static_cast<unsigned>(qkv.rows());
    // Where there are thread blocks enough to fill the device, small ones have less to merge.
    const bool is_crowded = tokens * attention.heads > 2U * context.multiprocessors;
    const Geometry geometry{dim3(tokens, attention.heads), (is_crowded ? 4U : kMostWarps) * kWarp,
                            static_cast<int>((p.table_blocks + kSpareEntries) * sizeof(unsigned))};
    Launch attend = overlapping_launcher(context, attend_kernel_for<T>(p.head_size), geometry, p);
    if (p.appends) return attend;
    return in_order({overlapping_launcher(context, append_kernel<T>, {tokens, kMostWarps * kWarp}, p), attend});
  });
}

}  // namespace whelp::cuda
