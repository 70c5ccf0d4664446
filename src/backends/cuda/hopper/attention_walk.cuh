#pragma once

#include <algorithm>

#include "backends/cuda/hopper/attention_problem.cuh"

// The one kernel behind all three passes of attention. A block stays on its multiprocessor and takes item after item:
// a few neighbouring tiles of one head, one for each team. A team is a warpgroup that keeps its tile's sums in
// registers and walks, step by step, over the tokens that the tile sees or is seen by. One warp streams those through
// a ring that all teams read; one more for each team fetches the team's next tile while it works on this one. Teams
// meet only at the ring, so one's start and end hide behind the others' products.
//
// A pass says what is loaded, and is a team's state during one task. Each step goes through
//   prepare       loads into registers
//   start_scores  products that give scores
//   weigh         arithmetic that turns them into weights
//   round         to bf16
//   start_sums    products of the weights with the step's rows

namespace whelp::cuda::hopper {

struct Steps {
  int first, end;
};

/// Counted from the tile with most steps, the item has tiles rank · teams and on.
struct Item {
  int sequence, head, rank;
  /// The teams take its tiles in the opposite order, which evens out their work.
  bool mirrored;
};

/// A team's part of an item. It takes `own` of the item's steps, which may be none.
struct alignas(16) Task {
  int sequence, head, tile;
  Steps own, all;

  [[nodiscard]] __device__ Corner corner(int at_head) const { return {0, tile * kTileRows, at_head, sequence}; }
};

/// Tells the compiler that all lanes have the same value, so that it can live in a warp's own registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <typename Pass>
struct Walk {
  static constexpr int kTeams = Pass::kTeams;
  static constexpr int kThreads = (kTeams + 1) * kWarpgroup;
  static constexpr int kNoTask = -1;

  struct Team {
    typename Pass::Own own;
    typename Pass::Staging staging;
  };
  static constexpr int kStages = (kSharedBytes - kAtomBytes - kTeams * sizeof(Team)) / sizeof(typename Pass::Stage);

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
    Team teams[kTeams];
    Handover of_stages[kStages], of_teams[kTeams];
    Task tasks[kTeams];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  const Problem& p;
  Shared& shared;

  /// A head's items go in pairs, the heaviest with the lightest, so that all blocks get the same work. Neighbouring
  /// blocks take the same head, and find each other's loads in the L2 cache.
  static constexpr int ranks(const Problem& p) { return (p.tiles + kTeams - 1) / kTeams; }
  static constexpr int pairs_per_head(const Problem& p) { return (ranks(p) + 1) / 2; }
  static constexpr int pairs(const Problem& p) { return p.sequences * Pass::heads(p) * pairs_per_head(p); }

  template <typename Visitor>
  __device__ void for_each_item(Visitor visit) const {
    bool mirrored = false;
    for (int turn = static_cast<int>(blockIdx.x); turn < pairs(p); turn += static_cast<int>(gridDim.x)) {
      const int pair = Pass::kLastFirst ? pairs(p) - 1 - turn : turn;
      const int head = pair / pairs_per_head(p);
      const int heavy = pair % pairs_per_head(p);
      const int light = ranks(p) - 1 - heavy;
#pragma unroll 1
      for (int rank = heavy; rank <= light; rank += max(light - heavy, 1)) {
        visit(Item{head / Pass::heads(p), head % Pass::heads(p), rank, mirrored});
        mirrored = !mirrored;
      }
    }
  }

  __device__ void init() const {
    for (const Handover& stage : shared.of_stages) {
      stage.full().init(1);
      stage.free().init(4 * kTeams);
    }
    for (const Handover& team : shared.of_teams) {
      team.full().init(2);  // the loads, and what the warp writes itself
      team.free().init(4);
    }
    publish_barriers();
  }

  /// By one warp: fills the ring.
  __device__ void stream() const {
    Cursor<kStages> at;
    for_each_item([&](const Item& item) {
      const Steps steps = Pass::steps_of(p, item);
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step, at.advance()) {
        const Handover& handover = shared.of_stages[at.stage];
        handover.free().wait(at.parity ^ 1);
        if (is_elected()) Pass::load_stage(p, item, step, shared.stages[at.stage], handover.full());
      }
    });
  }

  /// By one warp: hands a team its tasks.
  __device__ void serve(int team) const {
    const Handover& handover = shared.of_teams[team];
    auto& own = shared.teams[team].own;
    Cursor<1> at;
    const auto hand_over = [&](const Task& task) {
      const bool works = task.own.first < task.own.end;
      handover.free().wait(at.parity ^ 1);
      if (is_elected()) {
        shared.tasks[team] = task;
        works ? Pass::load_own(p, task, own, handover.full()) : handover.full().arrive();
      }
      if (works) Pass::take_notes(p, task, own);
      __syncwarp();
      if (is_elected()) handover.full().arrive();
      at.advance();
    };
    for_each_item([&](const Item& item) {
      const int place = item.rank * kTeams + (item.mirrored ? kTeams - 1 - team : team);
      const int tile = Pass::tile_at(p, place);
      const Steps all = Pass::steps_of(p, item);
      hand_over({item.sequence, item.head, tile,
                 place < p.tiles ? Pass::steps_of(p, tile, all) : Steps{all.first, all.first}, all});
    });
    hand_over({.sequence = kNoTask});
  }

  /// For steps that only other teams take.
  __device__ void pass_over(Cursor<kStages>& at, int steps) const {
#pragma unroll 1
    for (int i = 0; i < steps; ++i, at.advance()) {
      shared.of_stages[at.stage].full().wait(at.parity);
      shared.of_stages[at.stage].release();
    }
  }

  /// A step is weighed while the products of the step before it run. Both groups of products must be under way
  /// together: where a loop waits for one before it starts the other, ptxas 13.0 puts the weights into the registers
  /// of the own tile, which the next round still needs.
  __device__ void walk(Pass& pass, Cursor<kStages>& at, Steps steps) const {
    shared.of_stages[at.stage].full().wait(at.parity);
    pass.prepare(shared.stages[at.stage]);
    begin_products();
    pass.start_scores(shared.stages[at.stage]);
    commit_products();
    wait_for_products<0>();
    pass.weigh(shared.stages[at.stage], steps.first);
    pass.round();
    uint32_t before = at.stage;
    if (steps.first + 1 < steps.end) at.advance();
    shared.of_stages[at.stage].full().wait(at.parity);
#pragma unroll 1
    for (int step = steps.first + 1; step < steps.end; ++step) {
      const uint32_t now = at.stage;
      pass.prepare(shared.stages[now]);
      begin_products();
      pass.start_scores(shared.stages[now]);
      commit_products();
      pass.start_sums(shared.stages[before]);
      commit_products();
      if (step + 1 < steps.end) at.advance();
      wait_for_products<1>();
      pass.weigh(shared.stages[now], step);
      // For the next stage, or this one again. Being a loop, it keeps ptxas from moving the wait below it upwards.
      shared.of_stages[at.stage].full().wait(at.parity);
      wait_for_products<0>();
      shared.of_stages[before].release();
      pass.round();
      before = now;
    }
    begin_products();
    pass.start_sums(shared.stages[before]);
    commit_products();
    wait_for_products<0>();
    shared.of_stages[before].release();
    at.advance();
  }

  __device__ void work(int team) const {
    const Handover& handover = shared.of_teams[team];
    Cursor<kStages> at;
    for (Cursor<1> round;; round.advance()) {
      handover.full().wait(round.parity);
      const Task given = fetch<1>(&shared.tasks[team])[0];
      const Task task{uniform(given.sequence),
                      uniform(given.head),
                      uniform(given.tile),
                      {uniform(given.own.first), uniform(given.own.end)},
                      {uniform(given.all.first), uniform(given.all.end)}};
      if (task.sequence == kNoTask) break;
      if (task.own.first == task.own.end) {
        handover.release();
      } else {
        Pass pass(p, task, shared.teams[team].own);
        handover.release();
        pass_over(at, task.own.first - task.all.first);
        walk(pass, at, task.own);
        wait_for_store_sources<0>();
        __syncwarp();
        pass.finish(shared.teams[team].staging);
      }
      pass_over(at, task.all.end - task.own.end);
    }
    wait_for_store_sources<0>();
  }
};

template <typename Pass>
__global__ __launch_bounds__(Walk<Pass>::kThreads, 1) void attention_kernel(const __grid_constant__ Problem p) {
  using W = Walk<Pass>;
  constexpr int kRegistersAtStart = (64 << 10) / W::kThreads / 8 * 8;
  // Without the bits that name a block of a cluster, the address is a constant and needs no register.
  const uint32_t start = shared_memory() % (1 << 18);
  const W walk{p, *static_cast<typename W::Shared*>(__cvta_shared_to_generic(start))};
  if (threadIdx.x == 0) walk.init();
  __syncthreads();
  const int warp = warp_in_block();
  if (warp < 4) {
    give_up_registers<(W::kTeams + 1) * kRegistersAtStart - W::kTeams * Pass::kRegisters>();
    if (warp == 3) {
      walk.stream();
    } else if (warp < W::kTeams) {
      walk.serve(warp);
    }
  } else {
    claim_registers<Pass::kRegisters>();
    walk.work(warp / 4 - 1);
  }
}

template <typename Pass>
Launch walk_launcher(const Problem& p, int multiprocessors) {
  using W = Walk<Pass>;
  const auto blocks = static_cast<unsigned>(std::min(W::pairs(p), multiprocessors));
  return launcher(attention_kernel<Pass>, {blocks, W::kThreads, sizeof(typename W::Shared)}, p);
}

}  // namespace whelp::cuda::hopper
