#include "backends/cuda/recurrent/delta_chunks.cuh"

// The scans along the chunks. A state's columns are independent, so a warp keeps a slice of them in its registers from
// the first chunk to the last. It works on transposes, [its columns, keys or tokens]: each product's sums are then the
// next one's A operand, and nothing passes between warps. Bound by memory; with few runs, by a warp's latency.
//
// The gradient goes the other way. With Z as the gradient of β E:
//
//     Z = Pᵀ dY + (I + Nᵀ β) λ K dS'     dS = γ[63] dS' + Qᵀ γ dY - Kᵀ γ β Z

namespace whelp::cuda::delta {
namespace {

/// A block's part of a state's columns.
constexpr int kPartColumns = mma::kWarps * kSide;

constexpr int parts(const Chunked& p) { return static_cast<int>(ceil_div(p.rule.value_size, kPartColumns)); }

struct Stage {
  Vectors queries, keys;
  /// Of V, or of dY.
  mma::Tile<kChunk, kPartColumns> values;
  Triangles triangles;
  Gates gates;

  /// As an A operand.
  __device__ Fragment own_values(int strip) const { return reordered(values.right_by_columns(strip, warp(), 0)); }
};

/// One is filled while the other is used.
struct Shared {
  Stage stages[2];
};

enum class Scan : uint8_t { forward, replay, backward };

template <typename T>
class Scanner {
 public:
  __device__ Scanner(const Chunked& p, int64_t block)
      : p_(p), run_(p, block / parts(p)), part_(static_cast<int>(block % parts(p))) {}

  template <Scan kScan>
  __device__ void scan() {
    auto& stages = mma::shared_memory<Shared>().stages;
    const Head queries = queries_of(run_, p_.qkv);
    const Head keys = keys_of(run_, p_.qkv);
    Head values = kScan == Scan::backward ? results_of(run_, p_.dy) : values_of(run_, p_.qkv);
    values.start += part_ * kPartColumns / mma::kChunkElements;
    values.chunks -= part_ * kPartColumns / mma::kChunkElements;
    const auto chunk_at = [&](int step) { return kScan == Scan::backward ? p_.chunks - 1 - step : step; };
    const auto start_stage = [&](int step) {
      Stage& stage = stages[step % 2];
      const int chunk = chunk_at(step);
      if constexpr (kScan != Scan::replay) stage.queries.start_copy(queries, chunk * kChunk);
      stage.keys.start_copy(keys, chunk * kChunk);
      stage.values.start_copy(values, chunk * kChunk);
      start_copy(stage.triangles, p_.prepared(run_, chunk).triangles);
      start_copy(stage.gates, p_.prepared(run_, chunk).gates);
    };

    start_stage(0);
    if constexpr (kScan == Scan::forward) for_slot(run_.first_state, [](float& s, float in_slot) { s = in_slot; });
    for (int step = 0; step < p_.chunks; ++step) {
      mma::await_tiles();
      if (step + 1 < p_.chunks) start_stage(step + 1);
      if (own_slice() >= p_.value_slices) continue;
      if constexpr (kScan == Scan::backward) {
        retreat(stages[step % 2], chunk_at(step));
      } else {
        advance<kScan>(stages[step % 2], chunk_at(step));
      }
    }
    if constexpr (kScan == Scan::forward) for_slot(run_.last_state, [](float s, float& in_slot) { in_slot = s; });
  }

 private:
  using Tokens = Block[kStrips];

  template <Scan kScan>
  __device__ void advance(const Stage& stage, int chunk) {
    const Gates& gates = stage.gates;
    Tokens errors = {};
    Tokens y = {};
    read_state<kScan>(chunk, [&](const Fragment& state, int slice, int strip) {
      add_product<T>(errors[strip], state, stage.keys.right_by_rows(strip, slice));
      if (kScan == Scan::forward) add_product<T>(y[strip], state, stage.queries.right_by_rows(strip, slice));
    });

#pragma unroll
    for (int j = kStrips - 1; j >= 0; --j) {
      Block values = widened<T>(stage.own_values(j));
      errors[j].for_each([&](float& x, int r, int c) { x = values(r, c) - gates.key_read[column_in(j, c)] * x; });
      y[j] = columns_times(y[j], j, [&](int t) { return gates.query_read[t]; });
      const Fragment left = rounded<T>(columns_times(errors[j], j, [&](int t) { return gates.beta[t]; }));
#pragma unroll
      for (int i = j; i < kStrips; ++i) {
        add_product<T>(errors[i], left, stage.triangles.right(Reader::key, i, j));
        if (kScan == Scan::forward) add_product<T>(y[i], left, stage.triangles.right(Reader::query, i, j));
      }
    }

    decay_state(gates);
#pragma unroll
    for (int j = 0; j < kStrips; ++j) {
      add_to_state(columns_times(errors[j], j, [&](int t) { return gates.key_write[t] * gates.beta[t]; }), stage.keys,
                   j);
    }
    if constexpr (kScan == Scan::forward) {
      write(results_of(run_, p_.y), chunk, y);
    } else {
      write(results_of(run_, p_.errors()), chunk, errors);
    }
  }

  __device__ void retreat(const Stage& stage, int chunk) {
    const Gates& gates = stage.gates;
    Tokens z = {};
    read_state<Scan::backward>(chunk, [&](const Fragment& dstate, int slice, int strip) {
      add_product<T>(z[strip], dstate, stage.keys.right_by_rows(strip, slice));
    });

    decay_state(gates);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      z[i] = columns_times(z[i], i, [&](int t) { return gates.key_write[t]; });
      const Fragment left = rounded<T>(columns_times(z[i], i, [&](int t) { return gates.beta[t]; }));
      const Fragment dy = stage.own_values(i);
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        add_product<T>(z[j], left, stage.triangles.right(Reader::key, i, j, true));
        add_product<T>(z[j], dy, stage.triangles.right(Reader::query, i, j, true));
      }
      add_to_state(columns_times(widened<T>(dy), i, [&](int t) { return gates.query_read[t]; }), stage.queries, i);
    }
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      add_to_state(columns_times(z[i], i, [&](int t) { return -gates.beta[t] * gates.key_read[t]; }), stage.keys, i);
    }
    write(values_of(run_, p_.dqkv), chunk, z);
  }

  /// Calls `visit(rounded block, its key slice, strip)` for all strips. The gradient's scans also keep the blocks.
  template <Scan kScan, typename Visitor>
  __device__ void read_state(int chunk, Visitor visit) {
    Fragment* kept = p_.state(run_, chunk, own_slice(), kScan == Scan::backward);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const Fragment block = rounded<T>(state_[slice]);
      if (kScan != Scan::forward && slice < p_.key_slices) copy_words<uint32_t, 4>(kept + slice * kWarp, &block);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) visit(block, slice, strip);
    }
  }

  __device__ void decay_state(const Gates& gates) {
    const float decay = gates.state_decay(kChunk - 1);
#pragma unroll
    for (Block& block : state_) block.for_each([&](float& s, int, int) { s *= decay; });
  }

  /// state += weights · a strip of the vectors
  __device__ void add_to_state(const Block& weights, const Vectors& vectors, int strip) {
    const Fragment left = rounded<T>(weights);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      add_product<T>(state_[slice], left, vectors.right_by_columns(strip, slice, 0));
    }
  }

  __device__ void write(const Head& head, int chunk, const Tokens& blocks) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      write_block(head, chunk * kChunk, strip, own_slice(), reordered(transposed_matrices(rounded<T>(blocks[strip]))));
    }
  }

  /// Calls `visit(element, its place)`, unless the slot is null.
  template <typename Float, typename Visitor>
  __device__ void for_slot(Float* slot, Visitor visit) {
    if (slot == nullptr) return;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      state_[slice].for_each([&](float& s, int r, int c) {
        const int key = column_in(slice, c);
        const int value = row_in(own_slice(), r);
        if (key < p_.rule.key_size && value < p_.rule.value_size) visit(s, slot[key * p_.rule.value_size + value]);
      });
    }
  }

  __device__ int own_slice() const { return part_ * mma::kWarps + warp_; }

  const Chunked& p_;
  Run run_;
  int part_;
  int warp_ = warp();
  /// Or its gradient.
  Block state_[kSlices] = {};
};

template <typename T>
__global__ __launch_bounds__(kThreads, 2) void forward_kernel(const __grid_constant__ Chunked p) {
  Scanner<T>(p, blockIdx.x).template scan<Scan::forward>();
}

/// The two scans need nothing of each other, so with few runs they take the time of one.
template <typename T>
__global__ __launch_bounds__(kThreads, 2) void both_ways_kernel(const __grid_constant__ Chunked p) {
  const int64_t blocks = p.runs() * parts(p);
  if (blockIdx.x < blocks) {
    Scanner<T>(p, blockIdx.x).template scan<Scan::backward>();
  } else {
    Scanner<T>(p, blockIdx.x - blocks).template scan<Scan::replay>();
  }
}

}  // namespace

int64_t chunked_forward_scratch_bytes(const Problem& p) { return Chunked(p).prepared_bytes; }

Launch chunked_forward(const Problem& problem) {
  const Chunked p(problem);
  return in_order(
      {prepare_chunks(p), launch_chunked<Shared>(forward_kernel<bf16>, forward_kernel<f16>, p.runs() * parts(p), p)});
}

Launch scan_both_ways(const Chunked& p) {
  return launch_chunked<Shared>(both_ways_kernel<bf16>, both_ways_kernel<f16>, 2 * p.runs() * parts(p), p);
}

}  // namespace whelp::cuda::delta
