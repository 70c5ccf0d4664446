#pragma once

#include "backends/cuda/experts/problem.h"
#include "backends/cuda/hopper/wgmma.cuh"
#include "backends/cuda/mma/fragments.cuh"

// The frame of the experts' GEMMs: persistent and warp-specialized, with tiles of 128 x 256. Two consumer warpgroups
// have 64 rows each of the same tile. TMA can neither gather nor stop at an expert's last slot, so a whole warpgroup
// produces: it copies such rows with cp.async, and asks TMA for the rest.
//
// A job is a struct with a `locate(index, Tile&)` that is false past the last tile, a `load(tile, Producer&)` that
// fills the tile's stages in order, and a `finish(tile, Consumer&)` that uses them in the same order.

namespace whelp::cuda::hopper::wide {

constexpr int kWideColumns = 256;
/// A box has this many rows and columns. A stage is two boxes of a and then four of b.
constexpr int kBox = 64;
constexpr int kBoxBytes = kBox * kRowBytes;
constexpr int kABoxes = 2;
constexpr int kBBoxes = kWideColumns / kBox;
constexpr int kStageBytes = (kABoxes + kBBoxes) * kBoxBytes;
constexpr int kStages = 4;
constexpr int kConsumerWarps = kABoxes * kWarpgroup / kWarp;
/// A warp's strip of a tile. It leaves through two small boxes that are the warp's own.
constexpr int kStripRows = 16;
constexpr int kOutboxBytes = kStripRows * kRowBytes;

struct SharedLayout {
  static constexpr int kFirstOutbox = kStages * kStageBytes;
  static constexpr int kFirstBarrier = kFirstOutbox + 2 * kConsumerWarps * kOutboxBytes;
  static constexpr int kBytes = kFirstBarrier + 2 * kStages * Barrier::kBytes;
  static_assert(kBytes <= kSharedBytes);

  __device__ static uint32_t box(uint32_t stage, int index) {
    return shared_memory() + stage * kStageBytes + index * kBoxBytes;
  }
  __device__ static uint32_t outbox(uint32_t index) { return shared_memory() + kFirstOutbox + index * kOutboxBytes; }
  __device__ static Barrier filled(uint32_t stage) {
    return {shared_memory() + kFirstBarrier + stage * Barrier::kBytes};
  }
  __device__ static Barrier emptied(uint32_t stage) { return filled(kStages + stage); }
};

/// Of a bf16 matrix [slots, parts · columns], whose parts are heads to TMA. None if there is no matrix.
inline CUtensorMap slot_map(void* start, const Routes& routes, int64_t columns, int64_t parts, int box_rows) {
  if (start == nullptr) return {};
  return tensor_map({start, DType::bf16, columns, {routes.slot_count, parts * columns}, {parts, columns}}, box_rows);
}

struct SlotOperand {
  SlotOperand(const SlotRows& of_slots, const Routes& routes)
      : map(slot_map(of_slots.are_gathered() ? nullptr : of_slots.start, routes, of_slots.columns, 1, kBox)),
        rows(of_slots) {}

  CUtensorMap map;
  SlotRows rows;
};

struct SlotResult {
  SlotResult(void* matrix, const Routes& routes, int part_columns, int part_count = 1)
      : map(slot_map(matrix, routes, part_columns, part_count, kStripRows)),
        start(static_cast<bf16*>(matrix)),
        columns(part_columns),
        parts(part_count) {}

  CUtensorMap map;
  bf16* start;
  int columns, parts;
};

class Producer {
 public:
  /// Up to kBox slots of an operand, and then zeros. Without TMA, a thread copies a chunk of every sixteenth.
  class Slots {
   public:
    __device__ Slots(const SlotOperand& operand, int first, int end)
        : operand_(operand), first_(first), by_tma_(!operand.rows.are_gathered() && first + kBox <= end) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int slot = first + top() + i * kStep;
        numbers_[i] = slot < end ? operand.rows.number(slot) : -1;
      }
    }

    __device__ void load(const Producer& producer, int box, int first_column) const {
      if (by_tma_) {
        producer.load(box, operand_.map, {first_column, first_, 0, 0});
        return;
      }
      const int chunk = threadIdx.x % kChunks;
      const int column = first_column + chunk * 8;
      const uint32_t target = SharedLayout::box(producer.pipeline_.stage, box) + swizzled(top(), chunk * 16);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        mma::copy_async(target + i * kStep * kRowBytes, operand_.rows.numbered<bf16>(numbers_[i]) + column,
                        numbers_[i] >= 0 && column < operand_.rows.columns);
      }
    }

   private:
    static constexpr int kChunks = kRowBytes / 16;
    static constexpr int kStep = kWarpgroup / kChunks;
    static constexpr int kOwn = kBox / kStep;

    __device__ static int top() { return threadIdx.x % kWarpgroup / kChunks; }

    const SlotOperand& operand_;
    int first_;
    bool by_tma_;
    int numbers_[kOwn];
  };

  __device__ explicit Producer(int warp) : warp_(warp) {}

  /// The next stage, with the boxes that `load_boxes()` loads.
  template <typename LoadBoxes>
  __device__ void fill(LoadBoxes load_boxes) {
    SharedLayout::emptied(pipeline_.stage).wait(pipeline_.parity ^ 1);
    load_boxes();
    SharedLayout::filled(pipeline_.stage).arrive_after_copies();
    pipeline_.advance();
  }

  /// The warps share out the boxes.
  __device__ void load(int box, const CUtensorMap& map, Corner at) const {
    if (box % (kWarpgroup / kWarp) != warp_ || !is_elected()) return;
    SharedLayout::filled(pipeline_.stage).expect(kBoxBytes);
    load_box(SharedLayout::box(pipeline_.stage, box), map, at, SharedLayout::filled(pipeline_.stage));
  }

 private:
  int warp_;
  PipelineState<kStages> pipeline_;
};

/// One warp of a warpgroup that multiplies. A *piece* is 16 columns of its strip: one Fragments, or eight sums.
class Consumer {
 public:
  using Sums = float[kWideColumns / 2];
  static constexpr int kPiecesOfABox = kBox / 16;

  __device__ explicit Consumer(int warp) : warp_(warp) {}

  /// Of its strip, and of its warpgroup's rows, in the tile.
  [[nodiscard]] __device__ int top() const { return warp_ * kStripRows; }
  [[nodiscard]] __device__ int group_top() const { return warp_ / 4 * kBox; }

  /// Over the next stages, which hold `length` elements along k. An operand that is by k has a row for each k.
  template <bool kAByK, bool kBByK>
  __device__ void multiply(Sums& sums, int length) {
    const auto step = [&](int index, bool add) {
      const uint32_t a = SharedLayout::box(pipeline_.stage, warp_ / 4);
      const uint32_t b = SharedLayout::box(pipeline_.stage, kABoxes);
      hopper::multiply<kAByK, kBByK>(sums, part_of<kAByK>(a, index), part_of<kBByK>(b, index), add);
    };
    int previous = -1;
    const auto slice = [&](auto steps) {
      await();
      publish_shared();  // what cp.async has written
      wgmma_fence();
      steps();
      wgmma_commit();
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = static_cast<int>(pipeline_.stage);
      pipeline_.advance();
    };
    int left = length;
    for (; left > 16; left -= kBox) {
      slice([&] {
#pragma unroll
        for (int index = 0; index < kBox / 16; ++index) step(index, index > 0 || previous >= 0);
      });
    }
    // LoRA's usual rank takes one step.
    if (left > 0) slice([&] { step(0, previous >= 0); });
    wgmma_wait<0>();
    release(previous);
    pin(sums);
  }

  /// Lets stages go by.
  __device__ void skip(int stages) {
    for (int i = 0; i < stages; ++i) read([] {});
  }

  /// `use()` may call `piece`, for the next stage.
  template <typename Use>
  __device__ void read(Use use) {
    await();
    use();
    __syncwarp();
    release(pipeline_.stage);
    pipeline_.advance();
  }

  /// Of a pair of boxes, one below the other.
  [[nodiscard]] __device__ Fragments piece(int first_box, int index) const {
    return load_fragments(SharedLayout::box(pipeline_.stage, first_box) + top() * kRowBytes + place_of(index));
  }

  [[nodiscard]] __device__ static Fragments rounded(const Sums& sums, int piece) {
    Fragments result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result[i] = packed(sums[8 * piece + 2 * i], sums[8 * piece + 2 * i + 1]);
    return result;
  }

  /// The slots from `end` on are another expert's.
  __device__ void store(const SlotResult& result, Corner at, int end, const Fragments (&pieces)[kPiecesOfABox]) {
    const uint32_t outbox = SharedLayout::outbox(2 * warp_ + next_outbox_);
    next_outbox_ ^= 1;
    if (is_elected()) wait_for_store_sources<1>();
    __syncwarp();
#pragma unroll
    for (int index = 0; index < kPiecesOfABox; ++index) store_fragments(outbox + place_of(index), pieces[index]);
    publish_shared();
    __syncwarp();
    const bool is_whole = at.row + kStripRows <= end;
    if (!is_whole) store_rows(result, at, end - at.row, outbox);
    if (is_elected()) {
      if (is_whole) stream_box_out(result.map, at, outbox);
      commit_stores();
    }
  }

 private:
  template <bool kByK>
  __device__ static Descriptor part_of(uint32_t boxes, int step) {
    return kByK ? Descriptor::of_columns(boxes, kBoxBytes) + step * 16 * kRowBytes
                : Descriptor::of_rows(boxes) + step * kStepBytes;
  }

  __device__ static uint32_t place_of(int piece) { return swizzled(lane() % 16, piece * 32 + lane() / 16 * 16); }

  __device__ static void store_rows(const SlotResult& result, Corner at, int rows, uint32_t outbox) {
    const int column = at.column + lane() % 8 * 8;
#pragma unroll 1
    for (int row = lane() / 8; row < rows && column < result.columns; row += kWarp / 8) {
      copy_words<bf16, 8>(result.start + (int64_t{at.row + row} * result.parts + at.head) * result.columns + column,
                          __cvta_shared_to_generic(outbox + swizzled(row, lane() % 8 * 16)));
    }
    __syncwarp();
  }

  __device__ void await() const { SharedLayout::filled(pipeline_.stage).wait(pipeline_.parity); }

  __device__ static void release(uint32_t stage) {
    if (lane() == 0) SharedLayout::emptied(stage).arrive();
  }

  int warp_;
  PipelineState<kStages> pipeline_;
  uint32_t next_outbox_ = 0;
};

template <typename Job>
__global__ __launch_bounds__(kConsumerWarps* kWarp + kWarpgroup, 1) void kernel(const __grid_constant__ Job job) {
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      SharedLayout::filled(stage).init(kWarpgroup);
      SharedLayout::emptied(stage).init(kConsumerWarps);
    }
    publish_barriers();
  }
  __syncthreads();
  typename Job::Tile tile;
  if (const int warp = warp_in_block(); warp < kConsumerWarps) {
    claim_registers<224>();
    Consumer consumer(warp);
    for (int index = blockIdx.x; job.locate(index, tile); index += gridDim.x) job.finish(tile, consumer);
    if (is_elected()) wait_for_store_sources<0>();
  } else {
    give_up_registers<56>();
    Producer producer(warp - kConsumerWarps);
    for (int index = blockIdx.x; job.locate(index, tile); index += gridDim.x) job.load(tile, producer);
    mma::commit_copies();
    mma::await_copies();
  }
}

template <typename Job>
Launch over_tiles(const Context& context, const Job& job) {
  const auto blocks = static_cast<unsigned>(context.multiprocessors);
  return launcher(kernel<Job>, {blocks, kConsumerWarps * kWarp + kWarpgroup, SharedLayout::kBytes}, job);
}

}  // namespace whelp::cuda::hopper::wide
