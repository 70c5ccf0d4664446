#include <numbers>

#include "backends/cuda/recurrent/delta_chunks.cuh"

// A block for each chunk of each run. Bound by memory.

namespace whelp::cuda::delta {
namespace {

struct Shared {
  Vectors queries, keys;
  /// A, but with N's blocks on the diagonal. No element of either is much above 1, so they can have f16's precision.
  Triangles couplings;
  Gates gates;
  Scales scales;
};

/// By one warp: beta, start and exponent.
__device__ void read_gates(const Run& run, int first, Gates& gates) {
  // A decay below this is 0 anyway, and would cost the sums their precision.
  constexpr float kLowestExponent = -128;
  int start_before = -1;
  float exponent_before = 0;
#pragma unroll
  for (int base = 0; base < kChunk; base += kWarp) {
    const int t = first + base + lane();
    const bool is_token = t < run.tokens;
    const float log_decay = is_token ? run.p.log_decay[run.gate(t)] : 0;
    gates.beta[base + lane()] = is_token ? run.p.beta[run.gate(t)] : 0;
    const bool starts = is_token && run.starts_document(t);
    const unsigned starts_so_far = __ballot_sync(kAllLanes, starts) & kAllLanes >> (kWarp - 1 - lane());
    const int starting_lane = kWarp - 1 - __clz(static_cast<int>(starts_so_far));

    float exponent = starts ? 0 : fmaxf(log_decay * std::numbers::log2e_v<float>, kLowestExponent);
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, exponent, step);
      if (lane() - step >= max(starting_lane, 0)) exponent += earlier;
    }
    if (starting_lane < 0) exponent += exponent_before;
    const int start = starting_lane < 0 ? start_before : base + starting_lane;
    gates.exponent[base + lane()] = exponent;
    gates.start[base + lane()] = start;
    exponent_before = __shfl_sync(kAllLanes, exponent, kWarp - 1);
    start_before = __shfl_sync(kAllLanes, start, kWarp - 1);
  }
}

/// N = A - N β A within a block on the diagonal, by substitution from the last column back.
__device__ Block solved(Block a, const float* beta) {
  constexpr int kRowLanes = 4;
  Block n = a;
#pragma unroll
  for (int m = kSide - 1; m > 0; --m) {
    Floats<2> column;
#pragma unroll
    for (int r = m / 8; r < 2; ++r) {
      column[r] = beta[m] * __shfl_sync(kAllLanes, n(r, m / 8 * 2 + m % 2), first_row() * kRowLanes + m % 8 / 2);
    }
#pragma unroll
    for (int c = 0; c < 2 + m / 8 * 2; ++c) {
      const float in_row = __shfl_sync(kAllLanes, a(m / 8, c), m % 8 * kRowLanes + lane() % kRowLanes);
#pragma unroll
      for (int r = m / 8; r < 2; ++r) n(r, c) -= column[r] * in_row;
    }
  }
  return n;
}

/// The same from block to block, for the warp's strip. Its last block is solved already, and the others hold A.
__device__ void solve_strip(Block (&blocks)[kStrips], const Shared& shared) {
  const int strip = warp();
#pragma unroll
  for (int m = kStrips - 1; m >= 0; --m) {
    if (m > strip) continue;
    const auto weighted = [&] {
      return rounded<f16>(columns_times(blocks[m], m, [&](int t) { return -shared.gates.beta[t]; }));
    };
    if (m < strip) add_product<f16>(blocks[m], weighted(), shared.couplings.right(Reader::key, m, m, true));
    const Fragment left = weighted();
#pragma unroll
    for (int c = 0; c < m; ++c) add_product<f16>(blocks[c], left, shared.couplings.right(Reader::key, m, c, true));
  }
}

template <typename T>
__global__ __launch_bounds__(kThreads, 5) void prepare_kernel(const __grid_constant__ Chunked p) {
  auto& shared = mma::shared_memory<Shared>();
  Gates& gates = shared.gates;
  Scales& scales = shared.scales;
  const Run run(p, blockIdx.x % p.runs());
  const auto chunk = static_cast<int>(blockIdx.x / p.runs());
  const int strip = warp();
  shared.queries.start_copy(queries_of(run, p.qkv), chunk * kChunk);
  shared.keys.start_copy(keys_of(run, p.qkv), chunk * kChunk);
  if (strip == 0) read_gates(run, chunk * kChunk, gates);
  mma::await_tiles();

  for_diagonal(dots<T>(shared.queries, strip, shared.queries, strip), strip, [&](float squares, int t) {
    scales.query[t] = query_scale(squares, p.rule.key_size);
    gates.query_read[t] = scales.query[t] * gates.state_decay(t);
  });
  for_diagonal(dots<T>(shared.keys, strip, shared.keys, strip), strip, [&](float squares, int t) {
    scales.key[t] = key_scale(squares);
    gates.key_read[t] = scales.key[t] * gates.state_decay(t);
    gates.key_write[t] = scales.key[t] * gates.decay(kChunk - 1, t);
  });
  __syncthreads();

  Block n[kStrips];
#pragma unroll
  for (int slice = 0; slice < kStrips; ++slice) {
    if (slice > strip) continue;
    n[slice] = decayed_dots<T, Reader::key>(shared.keys, shared.keys, slice, gates,
                                            [&](int i, int j) { return scales.key[i] * scales.key[j]; });
    if (slice == strip) n[slice] = solved(n[slice], gates.beta + slice * kSide);
    shared.couplings.write(slice, rounded<f16>(n[slice]));
  }
  __syncthreads();
  solve_strip(n, shared);

  Prepared& prepared = p.prepared(run, chunk);
  fill_strip<T>(
      prepared.triangles, [&](int slice) { return n[slice]; },
      [&](int slice) {
        return decayed_dots<T, Reader::query>(shared.queries, shared.keys, slice, gates,
                                              [&](int i, int j) { return scales.query[i] * scales.key[j]; });
      });
  constexpr int kGateWords = sizeof(Gates) / sizeof(uint4);
  static_assert(sizeof(Gates) + sizeof(Scales) == kThreads * sizeof(uint4));
  if (const auto word = static_cast<int>(threadIdx.x); word < kGateWords) {
    reinterpret_cast<uint4*>(&prepared.gates)[word] = reinterpret_cast<const uint4*>(&gates)[word];
  } else {
    reinterpret_cast<uint4*>(&prepared.scales)[word - kGateWords] =
        reinterpret_cast<const uint4*>(&scales)[word - kGateWords];
  }
}

}  // namespace

Launch prepare_chunks(const Chunked& p) {
  return launch_chunked<Shared>(prepare_kernel<bf16>, prepare_kernel<f16>, p.runs() * p.chunks, p);
}

}  // namespace whelp::cuda::delta
