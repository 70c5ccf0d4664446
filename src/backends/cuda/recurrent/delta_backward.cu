#include "backends/cuda/recurrent/delta_chunks.cuh"

// What is left of the gradient after the scans, for all chunks at once. Bound by memory. With U = β E:
//
//     dV = β Z                  X = D ∘ dY Uᵀ on and below the diagonal      M = -D ∘ dV Uᵀ below it
//     dβ[i] = Z[i] · E[i]       dQ = γ dY Sᵀ + X K
//     dK = (-γ dV Sᵀ + M K), as the keys read, + (λ U dS'ᵀ + Xᵀ Q + Mᵀ K), as they write
//
// A token's decay scales all that is written before it and read from it on. Its gradient is that of the reads from it
// on, less that of the writes from it on. Both come from the same rounded X and M, so what cancels does so in f32.

namespace whelp::cuda::delta {
namespace {

/// Of the keys' columns.
constexpr int kOwnSlices = kSlices / mma::kWarps;

/// A token's vectors times parts of their gradients. The last is the part of the third that S' gives.
enum Dot : uint8_t { kQueryRead, kKeyRead, kKeyWrite, kStateWrite, kDots };

struct Shared {
  Vectors queries, keys, dy, z, errors;
  /// M and X.
  Triangles triangles;
  Gates gates;
  Scales scales;
  Floats<kDots> dots[mma::kWarps][kChunk];
  /// Of S and dS'.
  float state_dots[mma::kWarps];

  __device__ Floats<kDots> total_dots(int t) const {
    Floats<kDots> total = dots[0][t];
#pragma unroll
    for (int w = 1; w < mma::kWarps; ++w) total += dots[w][t];
    return total;
  }
};

/// A warp's rows of S or dS'. No other warp needs them, so they come straight to its registers.
struct StateRows {
  __device__ StateRows(const Chunked& p, const Run& run, int chunk, bool is_gradient) {
    const int first = warp() * kOwnSlices;
    const Fragment* source = p.state(run, chunk, 0, is_gradient) + first * kWarp;
#pragma unroll
    for (int v = 0; v < kSlices; ++v, source += p.key_slices * kWarp) {
#pragma unroll
      for (int s = 0; s < kOwnSlices; ++s) {
        blocks[v][s] = {};
        if (v < p.value_slices && first + s < p.key_slices) copy_words<uint32_t, 4>(&blocks[v][s], source + s * kWarp);
      }
    }
  }

  /// The scans left transposes. This makes B operands of them.
  __device__ void transpose() {
#pragma unroll
    for (auto& of_slice : blocks) {
#pragma unroll
      for (Fragment& block : of_slice) block = transposed_matrices(block);
    }
  }

  Fragment blocks[kSlices][kOwnSlices];
};

template <typename T>
__device__ float dot(const StateRows& state, const StateRows& dstate) {
  Block sums[kOwnSlices] = {};
  float total = 0;
#pragma unroll
  for (int s = 0; s < kOwnSlices; ++s) {
#pragma unroll
    for (int v = 0; v < kSlices; ++v) add_product<T>(sums[s], reordered(state.blocks[v][s]), dstate.blocks[v][s]);
    for_diagonal(sums[s], 0, [&](float sum, int) { total += sum; });
  }
  return lanes_sum(total);
}

/// For the warp's strip of tokens: dV, dβ, M and X.
template <typename T>
__device__ void differentiate_values(const Run& run, int first, Shared& shared) {
  const Gates& gates = shared.gates;
  const Scales& scales = shared.scales;
  const int strip = warp();
  const Head dv = values_of(run, run.p.dqkv);
#pragma unroll 2
  for (int slice = 0; slice < kSlices; ++slice) {
    const Block block =
        rows_times(widened<T>(shared.z.left(strip, 0, slice)), strip, [&](int t) { return gates.beta[t]; });
    write_block(dv, first, strip, slice, rounded<T>(block));
  }
  for_row_dots<T>(shared.z, shared.errors, strip, [&](float dbeta, int t) {
    if (first + t < run.tokens) run.p.dbeta[run.gate(first + t)] = dbeta;
  });

  const Scaled negated_dv{shared.z, [&](int t) { return -scales.key[t] * gates.beta[t]; }};
  const Scaled dy{shared.dy, [&](int t) { return scales.query[t]; }};
  const Scaled updates{shared.errors, [&](int t) { return scales.key[t] * gates.beta[t]; }};
#pragma unroll 1
  for (int earlier = 0; earlier <= strip; ++earlier) {
    shared.triangles.write<T>(strip, earlier, decayed_dots<T>(negated_dv, dy, strip, updates, earlier, gates));
  }
}

/// A warp's columns of a strip's dQ and dK, with the scales taken as constants.
template <typename T>
class StripGradient {
 public:
  __device__ StripGradient(Shared& shared, int strip) : shared_(shared), strip_(strip) {}

  __device__ void start_from_states(const StateRows& state, const StateRows& dstate) {
    const Gates& gates = shared_.gates;
#pragma unroll
    for (int v = 0; v < kSlices; ++v) {
      const Fragment dy = shared_.dy.left(strip_, 0, v);
      const Fragment z = shared_.z.left(strip_, 0, v);
      const Fragment errors = shared_.errors.left(strip_, 0, v);
#pragma unroll
      for (int s = 0; s < kOwnSlices; ++s) {
        add_product<T>(dq_[s], dy, state.blocks[v][s]);
        add_product<T>(dk_read_[s], z, state.blocks[v][s]);
        add_product<T>(dk_write_[s], errors, dstate.blocks[v][s]);
      }
    }
#pragma unroll
    for (int s = 0; s < kOwnSlices; ++s) {
      dq_[s] = rows_times(dq_[s], strip_, [&](int t) { return gates.query_read[t]; });
      dk_read_[s] = rows_times(dk_read_[s], strip_, [&](int t) { return -gates.key_read[t] * gates.beta[t]; });
      dk_write_[s] = rows_times(dk_write_[s], strip_, [&](int t) { return gates.key_write[t] * gates.beta[t]; });
    }
    share_dots(kStateWrite, shared_.keys, dk_write_);
  }

  __device__ void add_from_tokens() {
    const Triangles& triangles = shared_.triangles;
#pragma unroll
    for (int other = 0; other < kStrips; ++other) {
      Fragment keys[kOwnSlices];
#pragma unroll
      for (int s = 0; s < kOwnSlices; ++s) keys[s] = shared_.keys.right_by_columns(other, first_slice_ + s, 0);
      if (other <= strip_) {
        add(dq_, triangles.left(Reader::query, strip_, other), keys);
        add(dk_read_, triangles.left(Reader::key, strip_, other), keys);
      }
      if (other >= strip_) {
        Fragment queries[kOwnSlices];
#pragma unroll
        for (int s = 0; s < kOwnSlices; ++s) queries[s] = shared_.queries.right_by_columns(other, first_slice_ + s, 0);
        add(dk_write_, triangles.left(Reader::query, other, strip_, true), queries);
        add(dk_write_, triangles.left(Reader::key, other, strip_, true), keys);
      }
    }
    share_dots(kQueryRead, shared_.queries, dq_);
    share_dots(kKeyRead, shared_.keys, dk_read_);
    share_dots(kKeyWrite, shared_.keys, dk_write_);
  }

  /// Adds to what earlier value heads have written. The norm takes away the part of a gradient that lies along its
  /// vector, so this waits for all warps' dots.
  __device__ void write(const Run& run, int first, bool has_earlier) {
    const Head dqueries = queries_of(run, run.p.dqkv);
    const Head dkeys = keys_of(run, run.p.dqkv);
    if (has_earlier) {
#pragma unroll
      for (int s = 0; s < kOwnSlices; ++s) {
        add_to(dq_[s], widened<T>(read_block(dqueries, first, strip_, first_slice_ + s)));
        add_to(dk_read_[s], widened<T>(read_block(dkeys, first, strip_, first_slice_ + s)));
      }
    }
    __syncthreads();

    Floats<2> along_query;
    Floats<2> along_key;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int t = row_in(strip_, r);
      const Floats<kDots> total = shared_.total_dots(t);
      const Scales& scales = shared_.scales;
      along_query[r] = total[kQueryRead] * scales.query[t] * scales.query[t] * static_cast<float>(run.p.rule.key_size);
      along_key[r] = (total[kKeyRead] + total[kKeyWrite]) * scales.key[t] * scales.key[t];
    }
#pragma unroll
    for (int s = 0; s < kOwnSlices; ++s) {
      Block dq = own(shared_.queries, s);
      Block dk = own(shared_.keys, s);
      dq.for_each([&](float& x, int r, int c) { x = dq_[s](r, c) - along_query[r] * x; });
      dk.for_each([&](float& x, int r, int c) { x = dk_read_[s](r, c) + dk_write_[s](r, c) - along_key[r] * x; });
      write_block(dqueries, first, strip_, first_slice_ + s, rounded<T>(dq));
      write_block(dkeys, first, strip_, first_slice_ + s, rounded<T>(dk));
    }
  }

 private:
  using Sums = Block[kOwnSlices];

  __device__ static void add(Sums& sums, const Fragment& weights, const Fragment (&vectors)[kOwnSlices]) {
#pragma unroll
    for (int s = 0; s < kOwnSlices; ++s) add_product<T>(sums[s], weights, vectors[s]);
  }

  __device__ Block own(const Vectors& vectors, int s) const {
    return widened<T>(vectors.left(strip_, 0, first_slice_ + s));
  }

  __device__ void share_dots(Dot dot, const Vectors& vectors, Sums& gradient) {
    Floats<2> sums = {};
#pragma unroll
    for (int s = 0; s < kOwnSlices; ++s) {
      own(vectors, s).for_each([&](float x, int r, int c) { sums[r] += x * gradient[s](r, c); });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = lanes_sum<4>(sums[r]);
      if (first_column() == 0) shared_.dots[first_slice_ / kOwnSlices][row_in(strip_, r)][dot] = sum;
    }
  }

  Shared& shared_;
  int strip_;
  int first_slice_ = warp() * kOwnSlices;
  Sums dq_ = {}, dk_read_ = {}, dk_write_ = {};
};

/// By one warp. The sums keep within a document, so that no other's rounding shows in its gradient.
__device__ void differentiate_decays(const Run& run, int first, const Shared& shared) {
  constexpr int kEach = kChunk / kWarp;
  const Gates& gates = shared.gates;
  // What S' passes on is read after every token of the last document.
  float carried = 0;
  if (lane() < mma::kWarps) carried = gates.state_decay(kChunk - 1) * shared.state_dots[lane()];
#pragma unroll
  for (int i = 0; i < kEach; ++i) carried += shared.total_dots(i * kWarp + lane())[kStateWrite];
  carried = lanes_sum(carried);

  int start_after = gates.start[kChunk - 1];
#pragma unroll
  for (int i = kEach - 1; i >= 0; --i) {
    const int t = i * kWarp + lane();
    const int start = gates.start[t];
    const Floats<kDots> total = shared.total_dots(t);
    float sum = total[kQueryRead] + total[kKeyRead] - total[kKeyWrite];
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const float later = __shfl_down_sync(kAllLanes, sum, step);
      if (lane() + step < kWarp && gates.start[t + step] == start) sum += later;
    }
    if (start == start_after) sum += carried;
    if (first + t < run.tokens) run.p.dlog_decay[run.gate(first + t)] = start == t ? 0 : sum;
    carried = __shfl_sync(kAllLanes, sum, 0);
    start_after = gates.start[i * kWarp];
  }
}

/// A block for each chunk of each key head. It takes that head's value heads in turn.
template <typename T>
__global__ __launch_bounds__(kThreads, 2) void backward_kernel(const __grid_constant__ Chunked p) {
  auto& shared = mma::shared_memory<Shared>();
  const int key_runs = p.sequences * p.rule.key_heads;
  const auto chunk = static_cast<int>(blockIdx.x / key_runs);
  const int first = chunk * kChunk;
  for (int member = 0; member < p.rule.group(); ++member) {
    const Run run(p, blockIdx.x % key_runs * p.rule.group() + member);
    if (member == 0) {
      shared.queries.start_copy(queries_of(run, p.qkv), first);
      shared.keys.start_copy(keys_of(run, p.qkv), first);
    }
    shared.dy.start_copy(results_of(run, p.dy), first);
    shared.z.start_copy(values_of(run, p.dqkv), first);
    shared.errors.start_copy(results_of(run, p.errors()), first);
    start_copy(shared.gates, p.prepared(run, chunk).gates);
    start_copy(shared.scales, p.prepared(run, chunk).scales);
    StateRows state(p, run, chunk, false);
    StateRows dstate(p, run, chunk, true);
    mma::await_tiles();

    differentiate_values<T>(run, first, shared);
    state.transpose();
    dstate.transpose();
    const float state_dot = dot<T>(state, dstate);
    if (lane() == 0) shared.state_dots[threadIdx.x / kWarp] = state_dot;
    __syncthreads();

#pragma unroll 1
    for (int strip = 0; strip < kStrips; ++strip) {
      StripGradient<T> gradient(shared, strip);
      gradient.start_from_states(state, dstate);
      gradient.add_from_tokens();
      gradient.write(run, first, member > 0);
    }
    if (warp() == 0) differentiate_decays(run, first, shared);
    __syncthreads();
  }
}

}  // namespace

int64_t chunked_backward_scratch_bytes(const Problem& p) { return Chunked(p).backward_bytes(); }

Launch chunked_backward(const Problem& problem) {
  const Chunked p(problem);
  const int64_t blocks = int64_t{p.sequences} * p.rule.key_heads * p.chunks;
  return in_order({prepare_chunks(p), scan_both_ways(p),
                   launch_chunked<Shared>(backward_kernel<bf16>, backward_kernel<f16>, blocks, p)});
}

}  // namespace whelp::cuda::delta
