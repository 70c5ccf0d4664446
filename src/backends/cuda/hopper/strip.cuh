#pragma once

#include "backends/cuda/hopper/warp_sums.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

// What epilogues are written with. A warp has a strip of its tile, 32 rows by 128 columns, as sixteen blocks of eight
// columns. Of each block, lane l has the columns 2 (l % 4) and the next, in the four rows 8 i + l / 4: one Fragments.

namespace whelp::cuda::hopper {

constexpr int kTile = 128;
constexpr int kStripRows = 32;
constexpr int kBlocks = kTile / 8;

/// A MatrixGrid as a kernel's argument. One that lacks an axis is shared by all heads, or by all sequences.
struct Boxes {
  Boxes() = default;
  explicit Boxes(const MatrixGrid& grid, int box_rows = kStripRows)
      : map(tensor_map(grid, box_rows)), last_head(grid.heads.size - 1), last_sequence(grid.sequences.size - 1) {}

  [[nodiscard]] __device__ Corner at(Corner wanted) const {
    return {wanted.column, wanted.row, min(wanted.head, last_head), min(wanted.sequence, last_sequence)};
  }

  CUtensorMap map{};
  int last_head = 0;
  int last_sequence = 0;
};

inline MatrixGrid whole(const Operand& matrix) {
  return {pointer(matrix), matrix.dtype, matrix.columns(), {matrix.rows(), matrix.columns()}};
}

struct Accumulators {
  float halves[2][64];

  [[nodiscard]] __device__ float2 pair(int block, int i) const {
    return {halves[i % 2][4 * block + i / 2 * 2], halves[i % 2][4 * block + i / 2 * 2 + 1]};
  }

  [[nodiscard]] __device__ Fragments rounded(int block) const {
    Fragments result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result[i] = packed(pair(block, i).x, pair(block, i).y);
    return result;
  }
};

/// The values that lanes hold for the strip's rows, one each, for the rows that this lane has.
template <typename T>
__device__ Vector<T, 4> for_own_rows(T of_row) {
  Vector<T, 4> own;
#pragma unroll
  for (int i = 0; i < 4; ++i) own[i] = __shfl_sync(kAllLanes, of_row, 8 * i + lane() / 4);
  return own;
}

/// A value for each pair of the strip's columns. Asked for before the GEMM, it has arrived by the epilogue.
template <typename T>
class PerPair {
 public:
  /// Without `values`, or past their `count`, they are 0.
  __device__ PerPair(const T* values, int count, int first_column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = first_column / 2 + half * kWarp + lane();
      held_[half] = values != nullptr && pair < count ? values[pair] : 0;
    }
  }

  /// Of other values, each a function of its own.
  template <typename From, typename Function>
  __device__ PerPair(const PerPair<From>& from, Function function)
      : held_{function(from.held_[0]), function(from.held_[1])} {}

  __device__ T operator[](int block) const {
    return __shfl_sync(kAllLanes, held_[block / 8], block % 8 * 4 + lane() % 4);
  }

 private:
  template <typename>
  friend class PerPair;

  T held_[2];
};

/// Column sums [strips down, columns], for finish_column_sums.
struct PartialSums {
  static int groups(int64_t rows) { return static_cast<int>(ceil_div(rows, kStripRows)); }

  __device__ void store(WarpSums<kBlocks>& own, Corner strip, float factor = 1) const {
    if (sums == nullptr || strip.row >= rows) return;
    own.store(sums + int64_t{strip.row / kStripRows} * columns + strip.column, columns - strip.column, factor);
  }

  float* sums;  // or null
  int rows, columns;
};

/// Moves a warp's strips between registers and device memory, through two boxes that are the warp's own. So no warp
/// waits for another.
class Strip {
 public:
  static constexpr int kSlotBytes = kStripRows * kRowBytes;
  static constexpr int kBytes = 2 * kSlotBytes;

  __device__ Strip(uint32_t slots, Barrier fetched) : slots_(slots), fetched_(fetched) {}

  /// Starts to read the strip of a bf16 matrix, which the next `store` overwrites half by half.
  __device__ void fetch(const Boxes& source) { fetch(source, corner, shifted(kTile / 2)); }

  /// The same for two halves that lie anywhere.
  __device__ void fetch(const Boxes& source, Corner first, Corner second) {
    next_ = 0;
    if (is_elected()) {
      wait_for_store_sources<0>();
      fetched_.arrive_expecting(kBytes);
      stream_box_in(slots_, source.map, first, fetched_);
      stream_box_in(slots_ + kSlotBytes, source.map, second, fetched_);
    }
    __syncwarp();
  }

  __device__ void wait_for_fetch() {
    fetched_.wait(fetches_);
    fetches_ ^= 1;
  }

  [[nodiscard]] __device__ Fragments fetched(int block) const {
    return load_fragments(slots_ + block / 8 * kSlotBytes + swizzled(lane(), block % 8 * 16));
  }

  /// Of a bf16 matrix, from make(block).
  template <typename Make>
  __device__ void store(const Boxes& target, Make make) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_half(target, shifted(half * kTile / 2), [&](int block) { return make(half * kBlocks / 2 + block); });
    }
  }

  template <typename Make>
  __device__ void store_half(const Boxes& target, Corner at, Make make) {
    // No load from shared memory moves ahead of a store, so some blocks are made before any is stored.
    constexpr int kBatch = 4;
    uint32_t slot = 0;
#pragma unroll
    for (int first = 0; first < kBlocks / 2; first += kBatch) {
      Fragments made[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) made[i] = make(first + i);
      if (first == 0) slot = claim();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store_fragments(slot + swizzled(lane(), 16 * (first + i)), made[i]);
    }
    send(target, at, slot);
  }

  /// Of a matrix of bytes. A word holds the pairs of two of the rows. Returns the box, which keeps them until the next
  /// store but one.
  __device__ uint32_t store_bytes(const Boxes& target, const Vector<uint32_t, 2> (&words)[kBlocks]) {
    const uint32_t slot = claim();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint32_t first = slot + swizzled(lane() / 4, 8 * block + lane() % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = static_cast<uint16_t>(words[block][i / 2] >> (i % 2 * 16));
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(first + i * kAtomBytes), "h"(pair) : "memory");
      }
    }
    send(target, corner, slot);
    return slot;
  }

  Corner corner{};

 protected:
  __device__ static void drain() {
    if (is_elected()) wait_for_store_sources<0>();
  }

 private:
  [[nodiscard]] __device__ Corner shifted(int columns) const {
    return {corner.column + columns, corner.row, corner.head, corner.sequence};
  }

  __device__ uint32_t claim() {
    if (is_elected()) wait_for_store_sources<1>();
    __syncwarp();
    next_ ^= 1;
    return slots_ + (next_ ^ 1) * kSlotBytes;
  }

  __device__ static void send(const Boxes& target, Corner at, uint32_t slot) {
    publish_shared();
    __syncwarp();
    if (is_elected()) {
      stream_box_out(target.map, at, slot);
      commit_stores();
    }
  }

  uint32_t slots_;
  Barrier fetched_;
  uint32_t next_ = 0;
  uint32_t fetches_ = 0;
};

}  // namespace whelp::cuda::hopper
