#include <algorithm>
#include <cfloat>

#include "backends/cuda/attention/tiled_attention.h"
#include "backends/cuda/runtime/vectors.cuh"

// Flash attention on the CUDA cores. Bound by f32 arithmetic and by shared memory. A block of 16 × 16 threads owns a
// tile of tokens of one head, and walks over the tiles that it sees or is seen by, so the scores are never stored. The
// backward pass has one kernel that owns queries and one that owns keys: that costs the scores twice, but needs no
// atomics.

namespace whelp::cuda {
namespace {

constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
/// Shared memory is read in runs of so many floats. Its rows are padded by one run, which spreads them over the banks.
constexpr int kRun = 4;

/// A warp's two rows of threads are interleaved: a run that neighbouring lanes share costs half as much to read.
__device__ int thread_x() { return static_cast<int>(threadIdx.x % kWarp / 2); }
__device__ int thread_y() { return static_cast<int>(threadIdx.x / kWarp * 2 + threadIdx.x % 2); }
__device__ float row_sum(float value) { return lanes_sum<kSide, 2>(value); }
__device__ float row_max(float value) { return lanes_max<kSide, 2>(value); }

template <typename T>
struct Arguments {
  const T* qkv;
  const int32_t* positions;
  T* y;
  float* log_sums;
  const T* dy;
  T* dqkv;
  float* mean_dp;  // like log_sums: each query's Σ p · dp, which is dy · y
  Mask mask;
  int heads, group, length, head_size, window;
};

/// Where a head's elements are: in a part of qkv, or in the result.
enum class Part : uint8_t { queries, keys, values, result };

/// What a score needs to know of its query.
struct Query {
  int first_key;  // beyond every key, if the query is past the end
  DropoutRow mask;
  float log_sum;
  float mean_dp;
};

/// A block's view of its head, with heads padded to kDim. A thread holds every 16th row of a result, and of its
/// columns every 16th score, or every 16th run of sums.
template <typename T, int kDim>
struct Head {
  static constexpr int kTile = std::max(4096 / kDim, int{kSide});
  static constexpr int kRows = kTile / kSide;
  using Tile = float[kTile][kDim + kRun];
  using Scores = float[kRows][kRows];
  static constexpr int kRuns = kDim / kSide / kRun;
  using Sums = float[kRows][kRuns * kRun];

  struct Shared {
    Tile q, k, v;
    float weights[kTile][kTile + kRun];
    Query queries[kTile];
    Tile dy;  // last, so that the forward pass can leave it out
  };

  const Arguments<T>& p;
  Shared& shared;
  /// The keys' gradient goes through all the heads that share them.
  int heads_per_block;
  int tiles = (p.length + kTile - 1) / kTile;
  int64_t sequence_and_head = int64_t{blockIdx.x / tiles} * heads_per_block;
  int own_first = static_cast<int>(blockIdx.x % tiles) * kTile;
  int head = static_cast<int>(sequence_and_head % p.heads);
  int64_t first_token = sequence_and_head / p.heads * p.length;
  int width = p.heads * p.head_size;
  int kv_width = width / p.group;
  float scale = 1 / sqrtf(static_cast<float>(p.head_size));

  __device__ static int row(int i) { return i * kSide + thread_y(); }
  __device__ static int column(int j) { return j * kSide + thread_x(); }
  __device__ static int sum_column(int j) { return column(j / kRun) * kRun + j % kRun; }

  __device__ void next_head() {
    ++head;
    ++sequence_and_head;
  }

  __device__ int stride(Part part) const { return part == Part::result ? width : width + 2 * kv_width; }

  /// The index of the head's first element in token t.
  __device__ int64_t start(int t, Part part) const {
    const bool is_grouped = part == Part::keys || part == Part::values;
    const int in_token = is_grouped ? width + head / p.group * p.head_size : head * p.head_size;
    return (first_token + t) * stride(part) + in_token + (part == Part::values ? kv_width : 0);
  }

  __device__ int first_key_of(int t) const {
    return op::Attention{.window = p.window}.first_key(t, p.positions != nullptr ? p.positions[first_token + t] : t);
  }

  /// Whether any query of one tile sees a key of another. Packed documents leave most pairs out. It is a barrier.
  __device__ bool meet(int first_query, int first_key) const {
    const int r = static_cast<int>(threadIdx.x);
    return __syncthreads_or(r < kTile && first_query + r < p.length &&
                            first_key_of(first_query + r) < first_key + kTile) != 0;
  }

  /// All of a thread's loads are under way before it waits for the first.
  __device__ void load_tile(Tile& tile, const T* source, int first, Part part) const {
    constexpr int kAcross = std::min(kDim, int{kThreads});
    constexpr int kStep = kThreads / kAcross;
    const int r = static_cast<int>(threadIdx.x / kAcross);
#pragma unroll
    for (int along = 0; along < kDim; along += kAcross) {
      const int d = along + static_cast<int>(threadIdx.x % kAcross);
      const int64_t at = start(first + r, part) + d;
      const int rows_left = d < p.head_size ? p.length - first - r : 0;
      T elements[kTile / kStep];
#pragma unroll
      for (int i = 0; i < kTile; i += kStep) {
        elements[i / kStep] = i < rows_left ? source[at + int64_t{i} * stride(part)] : T{};
      }
#pragma unroll
      for (int i = 0; i < kTile; i += kStep) tile[r + i][d] = static_cast<float>(elements[i / kStep]);
    }
  }

  __device__ void store_sums(const Sums& sums, T* target, Part part) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (own_first + row(i) >= p.length) continue;
      T* token = target + start(own_first + row(i), part);
#pragma unroll
      for (int j = 0; j < kRuns * kRun; ++j) {
        if (sum_column(j) < p.head_size) token[sum_column(j)] = static_cast<T>(sums[i][j]);
      }
    }
  }

  __device__ void load_queries(int first, bool with_log_sums, bool with_mean_dp) const {
    load_tile(shared.q, p.qkv, first, Part::queries);
    const int r = static_cast<int>(threadIdx.x);
    const int t = first + r;
    if (r >= kTile) return;
    Query query{.first_key = p.length + kTile};
    if (t < p.length) {
      query.first_key = first_key_of(t);
      if (p.mask.site.active()) query.mask = p.mask.site.row(*p.mask.key, first_token + t, head);
      if (with_log_sums) query.log_sum = p.log_sums[sequence_and_head * p.length + t];
      if (with_mean_dp) query.mean_dp = p.mean_dp[sequence_and_head * p.length + t];
    }
    shared.queries[r] = query;
  }

  __device__ void load_keys(int first) const {
    load_tile(shared.k, p.qkv, first, Part::keys);
    load_tile(shared.v, p.qkv, first, Part::values);
  }

  __device__ float dropout_factor(const Query& query, int key) const {
    return !p.mask.site.active() || query.mask.keeps(key) ? p.mask.site.scale() : 0;
  }

  /// a · bᵀ
  __device__ static void multiply(const Tile& a, const Tile& b, Scores& result) {
#pragma unroll 4
    for (int d = 0; d < kDim; d += kRun) {
      for_each_score([&](int i, int j) {
        const Floats<kRun> left = load<kRun>(&a[row(i)][d]);
        const Floats<kRun> right = load<kRun>(&b[column(j)][d]);
#pragma unroll
        for (int n = 0; n < kRun; ++n) result[i][j] += left[n] * right[n];
      });
    }
  }

  /// sums += weights · values. A row's weights stay within a warp.
  __device__ void mix(const Scores& weights, const Tile& values, Sums& sums) const {
    __syncwarp();
    for_each_score([&](int i, int j) { shared.weights[row(i)][column(j)] = weights[i][j]; });
    __syncwarp();
#pragma unroll 4
    for (int k = 0; k < kTile; k += kRun) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Floats<kRun> factors = load<kRun>(&shared.weights[row(i)][k]);
#pragma unroll
        for (int n = 0; n < kRun; ++n) add_multiple(factors[n], values[k + n], sums[i]);
      }
    }
  }

  /// sums += factor · the thread's columns of a row
  __device__ static void add_multiple(float factor, const float* values, float (&sums)[kRuns * kRun]) {
#pragma unroll
    for (int j = 0; j < kRuns * kRun; j += kRun) {
      const Floats<kRun> run = load<kRun>(values + sum_column(j));
#pragma unroll
      for (int n = 0; n < kRun; ++n) sums[j + n] += factor * run[n];
    }
  }

  template <typename Visitor>
  __device__ static void for_each_score(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kRows; ++j) visit(i, j);
    }
  }

  /// Turns q · k into the probability after dropout, and dy · v into the gradient of q · k.
  __device__ void differentiate(const Query& query, int t, int key, float& score, float& dp) const {
    const float probability = key >= query.first_key && key <= t ? exp_of(score * scale - query.log_sum) : 0;
    const float factor = dropout_factor(query, key);
    score = probability * factor;
    dp = scale * probability * (dp * factor - query.mean_dp);
  }
};

template <typename T, int kDim>
__device__ Head<T, kDim> own_head(const Arguments<T>& p, int heads_per_block = 1) {
  extern __shared__ uint4 shared_words[];  // NOLINT(*-non-const-global-variables): each block has its own
  return {p, *reinterpret_cast<typename Head<T, kDim>::Shared*>(shared_words), heads_per_block};
}

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads, 2) void forward_kernel(const __grid_constant__ Arguments<T> p) {
  using H = Head<T, kDim>;
  const H head = own_head<T, kDim>(p);
  head.load_queries(head.own_first, false, false);
  typename H::Sums y = {};
  Floats<H::kRows> top = filled<H::kRows>(-FLT_MAX);
  Floats<H::kRows> sum = filled<H::kRows>(0);

  for (int first_key = 0; first_key <= head.own_first; first_key += H::kTile) {
    if (!head.meet(head.own_first, first_key)) continue;
    head.load_keys(first_key);
    __syncthreads();
    typename H::Scores scores = {};
    H::multiply(head.shared.q, head.shared.k, scores);
#pragma unroll
    for (int i = 0; i < H::kRows; ++i) {
      const Query query = head.shared.queries[H::row(i)];
      float new_top = top[i];
#pragma unroll
      for (int j = 0; j < H::kRows; ++j) {
        const int key = first_key + H::column(j);
        const bool seen = key >= query.first_key && key <= head.own_first + H::row(i);
        scores[i][j] = seen ? scores[i][j] * head.scale : -INFINITY;
        new_top = fmaxf(new_top, scores[i][j]);
      }
      new_top = row_max(new_top);
      const float shrink = exp_of(top[i] - new_top);
      top[i] = new_top;
      sum[i] *= shrink;
#pragma unroll
      for (float& element : y[i]) element *= shrink;
#pragma unroll
      for (int j = 0; j < H::kRows; ++j) {
        const float weight = exp_of(scores[i][j] - new_top);
        sum[i] += weight;
        scores[i][j] = weight * head.dropout_factor(query, first_key + H::column(j));
      }
    }
    head.mix(scores, head.shared.v, y);
  }

#pragma unroll
  for (int i = 0; i < H::kRows; ++i) {
    const float total = row_sum(sum[i]);
#pragma unroll
    for (float& element : y[i]) element /= total;
    const int t = head.own_first + H::row(i);
    if (thread_x() == 0 && t < p.length) p.log_sums[head.sequence_and_head * p.length + t] = top[i] + logf(total);
  }
  head.store_sums(y, p.y, Part::result);
}

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads, 2) void query_grad_kernel(const __grid_constant__ Arguments<T> p) {
  using H = Head<T, kDim>;
  const H head = own_head<T, kDim>(p);
  auto& shared = head.shared;
  head.load_queries(head.own_first, true, false);
  head.load_tile(shared.dy, p.dy, head.own_first, Part::result);
  head.load_tile(shared.v, p.y, head.own_first, Part::result);
  __syncthreads();
  for (int i = 0; i < H::kRows; ++i) {
    float dot = 0;
    for (int d = thread_x(); d < kDim; d += kSide) dot += shared.dy[H::row(i)][d] * shared.v[H::row(i)][d];
    dot = row_sum(dot);
    const int t = head.own_first + H::row(i);
    if (thread_x() > 0 || t >= p.length) continue;
    shared.queries[H::row(i)].mean_dp = dot;
    p.mean_dp[head.sequence_and_head * p.length + t] = dot;
  }

  typename H::Sums dq = {};
  for (int first_key = 0; first_key <= head.own_first; first_key += H::kTile) {
    if (!head.meet(head.own_first, first_key)) continue;
    head.load_keys(first_key);
    __syncthreads();
    typename H::Scores scores = {};
    typename H::Scores dscores = {};
    H::multiply(shared.q, shared.k, scores);
    H::multiply(shared.dy, shared.v, dscores);
    H::for_each_score([&](int i, int j) {
      head.differentiate(shared.queries[H::row(i)], head.own_first + H::row(i), first_key + H::column(j), scores[i][j],
                         dscores[i][j]);
    });
    head.mix(dscores, shared.k, dq);
  }
  head.store_sums(dq, p.dqkv, Part::queries);
}

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads, 2) void key_grad_kernel(const __grid_constant__ Arguments<T> p) {
  using H = Head<T, kDim>;
  H head = own_head<T, kDim>(p, p.group);
  auto& shared = head.shared;
  head.load_keys(head.own_first);
  typename H::Sums dk = {};
  typename H::Sums dv = {};
  for (int member = 0; member < p.group; ++member) {
    if (member > 0) head.next_head();
    for (int first_query = head.own_first; first_query < p.length; first_query += H::kTile) {
      if (!head.meet(first_query, head.own_first)) continue;
      head.load_queries(first_query, true, true);
      head.load_tile(shared.dy, p.dy, first_query, Part::result);
      __syncthreads();
      typename H::Scores scores = {};
      typename H::Scores dscores = {};
      H::multiply(shared.k, shared.q, scores);
      H::multiply(shared.v, shared.dy, dscores);
      H::for_each_score([&](int i, int j) {
        head.differentiate(shared.queries[H::column(j)], first_query + H::column(j), head.own_first + H::row(i),
                           scores[i][j], dscores[i][j]);
      });
      head.mix(scores, shared.dy, dv);
      head.mix(dscores, shared.q, dk);
    }
  }
  head.store_sums(dk, p.dqkv, Part::keys);
  head.store_sums(dv, p.dqkv, Part::values);
}

template <typename T, int kDim>
Launch launch_kernels(const Arguments<T>& p, int64_t sequences) {
  using H = Head<T, kDim>;
  Geometry geometry{static_cast<unsigned>(sequences * p.heads * ceil_div(p.length, H::kTile)), kThreads,
                    sizeof(typename H::Shared)};
  if (p.dqkv != nullptr) {
    Geometry by_keys = geometry;
    by_keys.blocks.x /= p.group;
    return in_order(
        {launcher(query_grad_kernel<T, kDim>, geometry, p), launcher(key_grad_kernel<T, kDim>, by_keys, p)});
  }
  geometry.shared_bytes -= sizeof(typename H::Tile);
  return launcher(forward_kernel<T, kDim>, geometry, p);
}

struct Operands {
  Operand y, log_sums, dy, dqkv;
};

Launch launch_either(const op::Attention& attention, const Instruction& call, const Operands& operands) {
  using Op = op::Attention;
  const Operand& qkv = call.inputs[Op::kQkv];
  const int head_size = checked_head_size({attention, call});
  return with_type(qkv.dtype, [&]<typename T>() {
    const Arguments<T> p{pointer<T>(qkv),
                         pointer<int32_t>(call.inputs[Op::kPositions]),
                         pointer<T>(operands.y),
                         pointer<float>(operands.log_sums),
                         pointer<T>(operands.dy),
                         pointer<T>(operands.dqkv),
                         pointer<float>(call.scratch),
                         {attention.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])},
                         attention.heads,
                         attention.group,
                         static_cast<int>(attention.length),
                         head_size,
                         attention.window};
    const int64_t sequences = qkv.rows() / attention.length;
    if (head_size <= 64) return launch_kernels<T, 64>(p, sequences);
    if (head_size <= 128) return launch_kernels<T, 128>(p, sequences);
    if (head_size <= 256) return launch_kernels<T, 256>(p, sequences);
    return launch_kernels<T, op::Attention::kMaxHeadSize>(p, sequences);
  });
}

}  // namespace

int checked_head_size(const HeadSizes& sizes) {
  const int64_t size = sizes.head_size;
  if (size > op::Attention::kMaxHeadSize)
    throw Error("device cuda has no attention for heads of " + std::to_string(size));
  return static_cast<int>(size);
}

Launch tiled_attention(const op::Attention& attention, const Instruction& call) {
  return launch_either(attention, call, {call.outputs[op::Attention::kY], call.outputs[op::Attention::kLogSums]});
}

Launch tiled_attention_grad(const Context& context, const op::Attention& attention, const Instruction& call) {
  using Op = op::AttentionGrad;
  constexpr int kWidestBytes = sizeof(Head<float, op::Attention::kMaxHeadSize>::Shared);
  if (HeadSizes(attention, call).head_size > 256 && context.shared_bytes_per_multiprocessor < kWidestBytes) {
    throw InputError(
        "this GPU has too little shared memory to train heads of more than 256 without tensor cores, which take bf16 "
        "or f16, and a head size that is a multiple of 8");
  }
  return launch_either(attention, call,
                       {call.inputs[Op::kY], call.inputs[Op::kLogSums], call.inputs[Op::kDy], call.outputs[0]});
}

}  // namespace whelp::cuda
