#include <numbers>

#include "backends/cuda/recurrent/delta_chunks.cuh"

// A block for each chunk of each run. Bound by the latency of its loads, and of the last strip's solution.

namespace whelp::cuda::delta {
namespace {

/// Where keys are alike, the solution is a small difference of large sums. So its operands are in two parts: in f16,
/// which they fit as none is much above 1, and what that leaves out.
template <typename Part>
struct Split {
  Part high, low;
};

__device__ Split<Fragment> split(Block block) {
  const Fragment high = rounded<f16>(block);
  widened<f16>(high).for_each([&](float x, int r, int c) { block(r, c) -= x; });
  return {high, rounded<f16>(block)};
}

__device__ void add_split_product(Block& sums, const Split<Fragment>& left, const Split<Fragment>& right) {
  add_product<f16>(sums, left.high, right.high);
  add_product<f16>(sums, left.low, right.high);
  add_product<f16>(sums, left.high, right.low);
}

struct Shared {
  Vectors queries, keys;
  /// A, but with N's blocks on the diagonal.
  Split<Triangles> couplings;
  Gates gates;
  Scales scales;

  /// As B operands, to multiply by.
  __device__ Split<Fragment> coupling(int later, int earlier) const {
    return {couplings.high.right(Reader::key, later, earlier, true),
            couplings.low.right(Reader::key, later, earlier, true)};
  }
};

/// By one warp: beta, start and exponent.
__device__ void read_gates(const Run& run, int first, Gates& gates) {
  // A decay below this is 0 anyway, and would cost the sums their precision.
  constexpr float kLowestExponent = -128;
  constexpr int kEach = kChunk / kWarp;
  // All loads come first, so that they are waited for together.
  Floats<kEach> log_decays;
  Floats<kEach> betas;
  bool are_starts[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int t = first + i * kWarp + lane();
    log_decays[i] = t < run.tokens ? run.p.log_decay[run.gate(t)] : 0;
    betas[i] = t < run.tokens ? run.p.beta[run.gate(t)] : 0;
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int t = first + i * kWarp + lane();
    are_starts[i] = t < run.tokens && run.starts_document(t);
  }

  int start_before = -1;
  float exponent_before = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int base = i * kWarp;
    const bool starts = are_starts[i];
    const unsigned starts_so_far = __ballot_sync(kAllLanes, starts) & kAllLanes >> (kWarp - 1 - lane());
    const int starting_lane = kWarp - 1 - __clz(static_cast<int>(starts_so_far));

    float exponent = starts ? 0 : fmaxf(log_decays[i] * std::numbers::log2e_v<float>, kLowestExponent);
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, exponent, step);
      if (lane() - step >= max(starting_lane, 0)) exponent += earlier;
    }
    if (starting_lane < 0) exponent += exponent_before;
    const int start = starting_lane < 0 ? start_before : base + starting_lane;
    gates.beta[base + lane()] = betas[i];
    gates.exponent[base + lane()] = exponent;
    gates.start[base + lane()] = start;
    exponent_before = __shfl_sync(kAllLanes, exponent, kWarp - 1);
    start_before = __shfl_sync(kAllLanes, start, kWarp - 1);
  }
}

/// N = A + N β A within a block on the diagonal, by substitution from the last column back.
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
      for (int r = m / 8; r < 2; ++r) n(r, c) += column[r] * in_row;
    }
  }
  return n;
}

/// The same from block to block, for a strip from the diagonal back: A becomes N and B becomes P. N's first block is
/// solved already.
__device__ void solve_strip(BlockPair (&blocks)[kStrips], int strip, const Shared& shared) {
#pragma unroll
  for (int back = 0; back < kStrips; ++back) {
    if (back > strip) break;
    const int m = strip - back;
    const auto weights = [&](const Block& block) {
      return split(columns_times(block, m, [&](int t) { return shared.gates.beta[t]; }));
    };
    auto& [n, p] = blocks[back];
    const Split<Fragment> diagonal = shared.coupling(m, m);
    if (back > 0) add_split_product(n, weights(n), diagonal);
    add_split_product(p, weights(p), diagonal);
    const Split<Fragment> of_n = weights(n);
    const Split<Fragment> of_p = weights(p);
#pragma unroll
    for (int further = back + 1; further < kStrips; ++further) {
      if (further > strip) break;
      const Split<Fragment> coupling = shared.coupling(m, strip - further);
      add_split_product(blocks[further].of_keys, of_n, coupling);
      add_split_product(blocks[further].of_queries, of_p, coupling);
    }
  }
}

template <typename T>
__global__ __launch_bounds__(kThreads, 4) void prepare_kernel(const __grid_constant__ Chunked p) {
  auto& shared = mma::shared_memory<Shared>();
  Gates& gates = shared.gates;
  Scales& scales = shared.scales;
  const Run run(p, blockIdx.x % p.runs());
  const auto chunk = static_cast<int>(blockIdx.x / p.runs());
  // The later a strip, the more work it is. Turning them spreads that over a multiprocessor's schedulers.
  const auto strip = static_cast<int>((warp() + blockIdx.x) % kStrips);
  shared.queries.start_copy(queries_of(run, p.qkv), chunk * kChunk);
  shared.keys.start_copy(keys_of(run, p.qkv), chunk * kChunk);
  if (strip == 0) read_gates(run, chunk * kChunk, gates);
  mma::await_tiles();

  for_row_dots<T>(shared.queries, shared.queries, strip, [&](float squares, int t) {
    scales.query[t] = query_scale(squares, p.rule.key_size);
    gates.query_read[t] = scales.query[t] * gates.state_decay(t);
  });
  for_row_dots<T>(shared.keys, shared.keys, strip, [&](float squares, int t) {
    scales.key[t] = key_scale(squares);
    gates.key_read[t] = scales.key[t] * gates.state_decay(t);
    gates.key_write[t] = scales.key[t] * gates.decay(kChunk - 1, t);
  });
  __syncthreads();

  const Scaled negated_keys{shared.keys, [&](int t) { return -scales.key[t]; }};
  const Scaled queries{shared.queries, [&](int t) { return scales.query[t]; }};
  const Scaled keys{shared.keys, [&](int t) { return scales.key[t]; }};
  BlockPair blocks[kStrips];
#pragma unroll
  for (int back = 0; back < kStrips; ++back) {
    if (back > strip) break;
    const int earlier = strip - back;
    blocks[back] = decayed_dots<T>(negated_keys, queries, strip, keys, earlier, gates);
    Block& a = blocks[back].of_keys;
    if (back == 0) a = solved(a, gates.beta + strip * kSide);
    const Split<Fragment> parts = split(a);
    shared.couplings.high.write_of_keys(strip, earlier, parts.high);
    shared.couplings.low.write_of_keys(strip, earlier, parts.low);
  }
  __syncthreads();
  solve_strip(blocks, strip, shared);

  Prepared& prepared = p.prepared(run, chunk);
#pragma unroll
  for (int back = 0; back < kStrips; ++back) {
    if (back <= strip) prepared.triangles.write<T>(strip, strip - back, blocks[back]);
  }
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
