#pragma once

#include <algorithm>

#include "backends/cuda/hopper/attention_order.cuh"

// The one kernel behind all three passes of attention. A block is persistent, and takes item after item:
// a few tiles of one KV head, one for each consumer. A consumer is a warpgroup that keeps its tile's sums in registers
// and walks, step by step, over the tokens that the tile sees or is seen by. One producer warp streams those through a
// ring that all consumers read; one more for each consumer fetches the consumer's next tile while it works on this one.
// Consumers meet only at the ring, so one's start and end hide behind the others' MMAs.
//
// A pass says what is loaded, and is a consumer's state during one task. Each step goes through
//   prepare       loads into registers
//   start_scores  MMAs that give scores
//   weigh         arithmetic that turns them into weights
//   round         to 16 bits
//   start_sums    MMAs of the weights with the step's rows

namespace whelp::cuda::hopper {

/// A consumer's part of an item. It takes `own` of the item's steps, which may be none.
struct alignas(16) Task {
  int sequence, head, tile;
  Steps own, all;

  [[nodiscard]] __device__ Corner corner(int at_head) const { return {0, tile * kTileRows, at_head, sequence}; }
};

/// Tells the compiler that all lanes have the same value, so that it can live in a warp's own registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// Multiplies each of the thread's two rows by its factor, and stores them as a head of the result. Neighbouring lanes
/// swap a pair of columns, so that each store fills whole sectors.
template <typename F>
__device__ void store_result(const Problem& p, const Task& task, int head, TileAccumulators<F>& sums,
                             Floats<2> factors) {
  using T = typename F::Element;
#pragma unroll
  for (int i = 0; i < F::kBoxes * kSums; ++i) sums[i] *= factors[half_of(i)];
  const bool is_odd = lane() % 2 != 0;
  const int first = is_odd ? first_column() + 6 : first_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int t = task.tile * kTileRows + own_row(half);
    uint16_t* row = p.result + ((int64_t{task.sequence} * p.length + t) * p.result_heads + head) * p.head_size + first;
    const int columns_left = t < p.length ? p.head_size - first : 0;
#pragma unroll
    for (int i = 2 * half; i < F::kBoxes * kSums; i += 8) {
      const uint32_t left = packed<T>(sums[i], sums[i + 1]);
      const uint32_t right = packed<T>(sums[i + 4], sums[i + 5]);
      const uint32_t other = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
      const uint2 four{is_odd ? other : left, is_odd ? right : other};
      if (column_step(i) < columns_left) *reinterpret_cast<uint2*>(row + column_step(i)) = four;
    }
  }
}

template <typename Pass>
struct Walk {
  static constexpr int kConsumers = Pass::kConsumers;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  using Owners = typename Pass::Owners;
  using Items = Order<Owners, kConsumers>;

  static constexpr int kConsumerBytes = sizeof(typename Pass::Own) + sizeof(typename Pass::Notes);
  static constexpr int kStages =
      (kSharedBytes - kAtomBytes - kConsumers * kConsumerBytes) / sizeof(typename Pass::Stage);
  static constexpr int kQueuedItems = 2;

  /// Hands a piece of shared memory back and forth.
  struct Handover {
    uint64_t words[2];

    [[nodiscard]] __device__ Barrier full() const { return {address_of(&words[0])}; }
    [[nodiscard]] __device__ Barrier free() const { return {address_of(&words[1])}; }
    /// Once by each warp that reads it.
    __device__ void release() const {
      __syncwarp();
      if (is_elected()) free().arrive();
    }
  };

  struct Shared {
    typename Pass::Stage stages[kStages];
    typename Pass::Own own[kConsumers];
    typename Pass::Notes notes[kConsumers];
    Task tasks[kConsumers];
    Item items[kQueuedItems];
    Handover of_stages[kStages], of_consumers[kConsumers], of_items[kQueuedItems];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  const Problem& p;
  Shared& shared;

  __device__ void init() const {
    for (const Handover& stage : shared.of_stages) {
      stage.full().init(1);
      stage.free().init(4 * kConsumers);
    }
    for (const Handover& consumer : shared.of_consumers) {
      consumer.full().init(2);  // the loads, and what the warp writes itself
      consumer.free().init(4);
    }
    for (const Handover& item : shared.of_items) {
      item.full().init(1);
      item.free().init(kConsumers + 1);
    }
    publish_barriers();
  }

  /// By each warp that loads. The one that leads finds the items, and tells the others.
  template <typename Visitor>
  __device__ void for_each_item(bool leads, Visitor visit) const {
    int turn = 0;
    for (PipelineState<kQueuedItems> at;; at.advance()) {
      const Handover& handover = shared.of_items[at.stage];
      if (leads) {
        Item next = Items::next(p, turn, Pass::kLastFirst);
        next.mirrored = static_cast<int>(at.stage % 2);
        handover.free().wait(at.parity ^ 1);
        if (is_elected()) {
          shared.items[at.stage] = next;
          handover.full().arrive();
        }
      }
      handover.full().wait(at.parity);
      const Item item = shared.items[at.stage];
      handover.release();
      if (item.sequence == Item::kNone) return;
      visit(item);
    }
  }

  /// By one warp: fills the ring.
  __device__ void stream() const {
    PipelineState<kStages> at;
    for_each_item(false, [&](const Item& item) {
#pragma unroll 1
      for (int step = item.steps.first; step < item.steps.end; ++step, at.advance()) {
        const Handover& handover = shared.of_stages[at.stage];
        handover.free().wait(at.parity ^ 1);
        if (is_elected()) Pass::load_stage(p, item, step, shared.stages[at.stage], handover.full());
      }
    });
  }

  /// By one warp: hands a consumer its tasks.
  __device__ void serve(int consumer) const {
    const Handover& handover = shared.of_consumers[consumer];
    PipelineState<1> at;
    const auto hand_over = [&](const Task& task) {
      const bool works = task.own.first < task.own.end;
      const auto for_each_own_box = [&](auto visit) {
        Pass::for_each_own(p, task, shared.own[consumer], [&](const auto& tile, const CUtensorMap& map, Corner start) {
          for_each_box(tile, start, [&](uint32_t target, Corner corner) { visit(target, map, corner); });
        });
      };
      // A task may take less time than a trip to memory, so the next is asked for before there is room. Those that work
      // in place take so long that their tiles would leave the cache again.
      const auto facts = works ? Pass::look_up(p, task) : typename Pass::Facts{};
      if (works && !Pass::kInPlace && is_elected()) {
        for_each_own_box([](uint32_t, const auto& map, Corner corner) { prefetch_box(map, corner); });
      }
      handover.free().wait(at.parity ^ 1);
      publish_shared();
      if (is_elected()) {
        shared.tasks[consumer] = task;
        handover.full().arrive_expecting(works ? sizeof(typename Pass::Own) : 0);
        // No other task reads them, and the L2 cache is needed for the steps.
        if (works) for_each_own_box([&](auto&&... box) { stream_box_in(box..., handover.full()); });
      }
      if (works) Pass::take_notes(p, task, facts, shared.notes[consumer]);
      __syncwarp();
      if (is_elected()) handover.full().arrive();
      at.advance();
    };
    for_each_item(consumer == 0, [&](const Item& item) {
      const int place = item.rank * kConsumers + (item.mirrored != 0 ? kConsumers - 1 - consumer : consumer);
      const int tile = Owners::tile_at(p, place);
      const Steps none{item.steps.first, item.steps.first};
      hand_over({item.sequence, Owners::head_at(p, item.kv_head, place), tile,
                 place < Owners::places(p) ? Owners::steps_of(p, item.sequence, tile) : none, item.steps});
    });
    hand_over({.sequence = Item::kNone});
  }

  /// For steps that only other consumers take.
  __device__ void pass_over(PipelineState<kStages>& at, int steps) const {
#pragma unroll 1
    for (int i = 0; i < steps; ++i, at.advance()) {
      shared.of_stages[at.stage].full().wait(at.parity);
      shared.of_stages[at.stage].release();
    }
  }

  /// A step is weighed while the MMAs of the step before it run. Both groups of MMAs must be under way
  /// together: where a loop waits for one before it starts the other, ptxas 13.0 puts the weights into the registers
  /// of the own tile, which the next round still needs.
  __device__ void walk(Pass& pass, PipelineState<kStages>& at, Steps steps, const Handover& own) const {
    shared.of_stages[at.stage].full().wait(at.parity);
    pass.prepare(shared.stages[at.stage]);
    wgmma_fence();
    pass.start_scores(shared.stages[at.stage]);
    wgmma_commit();
    wgmma_wait<0>();
    // Only now have the loads of the own tiles surely been done. An arrival may overtake them, and then a copy can.
    own.release();
    pass.weigh(shared.stages[at.stage], steps.first);
    pass.round();
    uint32_t before = at.stage;
    if (steps.first + 1 < steps.end) at.advance();
    shared.of_stages[at.stage].full().wait(at.parity);
#pragma unroll 1
    for (int step = steps.first + 1; step < steps.end; ++step) {
      const uint32_t now = at.stage;
      pass.prepare(shared.stages[now]);
      wgmma_fence();
      pass.start_scores(shared.stages[now]);
      wgmma_commit();
      pass.start_sums(shared.stages[before]);
      wgmma_commit();
      if (step + 1 < steps.end) at.advance();
      wgmma_wait<1>();
      pass.weigh(shared.stages[now], step);
      // For the next stage, or this one again. Being a loop, it keeps ptxas from moving the wait below it upwards.
      shared.of_stages[at.stage].full().wait(at.parity);
      wgmma_wait<0>();
      shared.of_stages[before].release();
      pass.round();
      before = now;
    }
    wgmma_fence();
    pass.start_sums(shared.stages[before]);
    wgmma_commit();
    wgmma_wait<0>();
    shared.of_stages[before].release();
    at.advance();
  }

  /// For a pass with no registers for two steps, or for its own tiles: those stay in shared memory until the last
  /// scores are made. While this consumer weighs, the other has the tensor cores.
  __device__ void walk_in_place(Pass& pass, PipelineState<kStages>& at, Steps steps, const Handover& own) const {
    const auto prepare = [&] {
      shared.of_stages[at.stage].full().wait(at.parity);
      pass.prepare(shared.stages[at.stage]);
    };
    prepare();
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      const uint32_t now = at.stage;
      wgmma_fence();
      pass.start_scores(shared.stages[now]);
      wgmma_commit();
      wgmma_wait<0>();
      if (step + 1 == steps.end) own.release();
      pass.weigh(shared.stages[now], step);
      pass.round();
      wgmma_fence();
      pass.start_sums(shared.stages[now]);
      wgmma_commit();
      // Loads are slow while both operands of an MMA come from shared memory, so they go beside the sums.
      at.advance();
      if (step + 1 < steps.end) prepare();
      wgmma_wait<0>();
      shared.of_stages[now].release();
    }
  }

  __device__ void work(int consumer) const {
    const Handover& handover = shared.of_consumers[consumer];
    PipelineState<kStages> at;
    for (PipelineState<1> round;; round.advance()) {
      handover.full().wait(round.parity);
      const Task given = fetch<1>(&shared.tasks[consumer])[0];
      const Task task{uniform(given.sequence),
                      uniform(given.head),
                      uniform(given.tile),
                      {uniform(given.own.first), uniform(given.own.end)},
                      {uniform(given.all.first), uniform(given.all.end)}};
      if (task.sequence == Item::kNone) break;
      if (task.own.first == task.own.end) {
        handover.release();
      } else {
        Pass pass(p, task, shared.own[consumer], shared.notes[consumer]);
        pass_over(at, task.own.first - task.all.first);
        if constexpr (Pass::kInPlace) {
          walk_in_place(pass, at, task.own, handover);
        } else {
          walk(pass, at, task.own, handover);
        }
        pass.finish();
      }
      pass_over(at, task.all.end - task.own.end);
    }
  }
};

template <typename Pass>
__global__ __launch_bounds__(Walk<Pass>::kThreads, 1) void attention_kernel(const __grid_constant__ Problem p) {
  using W = Walk<Pass>;
  constexpr int kRegistersAtStart = (64 << 10) / W::kThreads / 8 * 8;
  constexpr bool kTrades = kRegistersAtStart < Pass::kRegisters;
  // Without the bits that name a block of a cluster, the address is a constant and needs no register.
  const uint32_t start = shared_memory() % (1 << 18);
  const W walk{p, *static_cast<typename W::Shared*>(__cvta_shared_to_generic(start))};
  if (threadIdx.x == 0) walk.init();
  __syncthreads();
  const int warp = warp_in_block();
  if (warp < 4) {
    if constexpr (kTrades)
      give_up_registers<(W::kConsumers + 1) * kRegistersAtStart - W::kConsumers * Pass::kRegisters>();
    if (warp == 3) {
      walk.stream();
    } else if (warp < W::kConsumers) {
      walk.serve(warp);
    }
  } else {
    if constexpr (kTrades) claim_registers<Pass::kRegisters>();
    walk.work(warp / 4 - 1);
  }
}

template <typename Pass>
Launch walk_launcher(const Problem& p, int multiprocessors) {
  using W = Walk<Pass>;
  const auto blocks = static_cast<unsigned>(std::min(W::Items::shares(p), multiprocessors));
  const Launch scheduler = launcher(scheduler_kernel<typename W::Owners, W::kConsumers>, {1, kSchedulerThreads}, p,
                                    static_cast<int>(blocks));
  return in_order({p.is_ragged() ? scheduler : Launch{},
                   launcher(attention_kernel<Pass>, {blocks, W::kThreads, sizeof(typename W::Shared)}, p)});
}

}  // namespace whelp::cuda::hopper
