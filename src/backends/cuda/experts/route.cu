#include <cmath>

#include "backends/cuda/experts/problem.h"
#include "backends/cuda/runtime/overlap.cuh"

// Routing reads little, and is bound by latency. A warp chooses for a token, and a block finds the slots of an expert.

namespace whelp::cuda {
namespace {

constexpr int kExpertsOfALane = op::Route::kMostExperts / kWarp;
static_assert(op::Route::kMostChosen <= kWarp);

template <typename T>
struct Choosing {
  op::Route route;
  const T* logits;
  float* weights;
  float* probabilities;
  float* picks;
  int32_t* chosen;
  int tokens, experts;
};

/// An integer that sorts as the logit does. None is 0.
__device__ uint32_t rank_of(float logit) {
  const uint32_t bits = __float_as_uint(isnan(logit) ? -INFINITY : logit + 0.0F);  // -0 becomes 0
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

template <typename T>
__global__ void choose_kernel(const Choosing<T> p) {
  await_earlier_kernels();
  const int64_t token = thread_in_grid() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (token >= p.tokens) return;
  const T* const logits = p.logits + token * p.experts;

  uint32_t ranks[kExpertsOfALane];
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kExpertsOfALane; ++i) {
    const int expert = i * kWarp + lane;
    const float logit = expert < p.experts ? static_cast<float>(logits[expert]) : -INFINITY;
    ranks[i] = expert < p.experts ? rank_of(logit) : 0;
    largest = fmaxf(largest, logit);
  }
  largest = lanes_max(largest);
  const auto power = [&](int expert) { return expf(static_cast<float>(logits[expert]) - largest); };
  float total = 0;
  for (int expert = lane; expert < p.experts; expert += kWarp) total += power(expert);
  total = lanes_sum(total);

  // Lane j keeps choice j.
  int own = 0;
  for (int j = 0; j < p.route.top_k; ++j) {
    uint32_t best = 0;
    int candidate = 0;
#pragma unroll
    for (int i = 0; i < kExpertsOfALane; ++i) {
      if (ranks[i] > best) candidate = i * kWarp + lane;
      best = max(best, ranks[i]);
    }
    const bool leads = best == __reduce_max_sync(kAllLanes, best);
    const int winner = __reduce_min_sync(kAllLanes, leads ? candidate : p.experts);
#pragma unroll
    for (int i = 0; i < kExpertsOfALane; ++i) ranks[i] = i * kWarp + lane == winner ? 0 : ranks[i];
    if (lane == j) own = winner;
  }

#pragma unroll
  for (int i = 0; i < kExpertsOfALane; ++i) {
    const int expert = i * kWarp + lane;
    if (expert >= p.experts) break;
    p.probabilities[token * p.experts + expert] = power(expert) / total;
    if (p.picks != nullptr) p.picks[token * p.experts + expert] = ranks[i] == 0 ? 1 : 0;
  }
  const float weight = lane < p.route.top_k ? power(own) / total : 0;
  const float divisor = p.route.normalizes ? lanes_sum(weight) : 1;
  if (lane >= p.route.top_k) return;
  p.weights[token * p.route.top_k + lane] = weight / divisor;
  p.chosen[token * p.route.top_k + lane] = own;
}

struct Sorting {
  const int32_t* chosen;
  int32_t* offsets;
  int32_t* choices;
  int32_t* slots;
  int count;
  /// Of the choices, for each warp.
  int share;
};

/// A counting sort in which each block reads all the choices, twice. They lie in the cache.
__global__ void sort_kernel(const Sorting p) {
  constexpr int kBatch = 8;
  await_earlier_kernels();
  const int expert = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int end = min(p.count, (warp + 1) * p.share);
  const auto for_each_choice = [&](auto visit) {
    for (int first = warp * p.share; first < end; first += kBatch * kWarp) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int choice = first + i * kWarp + lane;
        experts[i] = choice < end ? p.chosen[choice] : op::Route::kMostExperts;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(first + i * kWarp + lane, experts[i]);
    }
  };

  int lower = 0;
  int own = 0;
  for_each_choice([&](int, int chosen) {
    lower += chosen < expert ? 1 : 0;
    own += chosen == expert ? 1 : 0;
  });
  __shared__ int own_of_warps[kWarp];
  own = lanes_sum(own);
  if (lane == 0) own_of_warps[warp] = own;
  const int offset = block_sum(lower);
  if (threadIdx.x == 0) p.offsets[expert] = offset;
  if (thread_in_grid() == 0) p.offsets[gridDim.x] = p.count;

  int next = offset + lanes_sum(lane < warp ? own_of_warps[lane] : 0);
  for_each_choice([&](int choice, int chosen) {
    const uint32_t takers = __ballot_sync(kAllLanes, chosen == expert);
    if (chosen == expert) {
      const int slot = next + __popc(takers & ((1U << lane) - 1));
      p.choices[slot] = choice;
      p.slots[choice] = slot;
    }
    next += __popc(takers);
  });
}

template <typename T>
__global__ void route_grad_kernel(op::Route route, const float* probabilities, const int32_t* chosen,
                                  const float* dweights, const float* dprobabilities, T* dlogits, int tokens,
                                  int experts) {
  const int64_t token = thread_in_grid() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (token >= tokens) return;
  const int64_t row = token * experts;
  const auto given = [&](int expert) { return dprobabilities != nullptr ? dprobabilities[row + expert] : 0; };

  // Lane j has choice j, and what its weight adds to the gradient of its probability.
  const bool chooses = lane < route.top_k && dweights != nullptr;
  const int own = chooses ? chosen[token * route.top_k + lane] : -1;
  const float probability = chooses ? probabilities[row + own] : 0;
  float extra = chooses ? dweights[token * route.top_k + lane] : 0;
  if (route.normalizes && dweights != nullptr) {
    const float total = lanes_sum(probability);
    extra = (extra - lanes_sum(extra * probability) / total) / total;
  }
  float mean = extra * probability;
  for (int expert = lane; expert < experts; expert += kWarp) mean += given(expert) * probabilities[row + expert];
  mean = lanes_sum(mean);

  for (int first = 0; first < experts; first += kWarp) {
    const int expert = first + lane;
    float gradient = 0;
    for (int j = 0; j < route.top_k; ++j) {
      const float of_choice = __shfl_sync(kAllLanes, extra, j);
      if (__shfl_sync(kAllLanes, own, j) == expert) gradient = of_choice;
    }
    if (expert >= experts) continue;
    dlogits[row + expert] = static_cast<T>(probabilities[row + expert] * (gradient + given(expert) - mean));
  }
}

/// A thread for each expert.
__global__ void tile_kernel(const Routes routes, SlotTile* tiles, int most_tiles) {
  __shared__ int counts[op::Route::kMostExperts];
  const int expert = threadIdx.x;
  const int begin = routes.offsets[expert];
  const int end = routes.offsets[expert + 1];
  counts[expert] = (end - begin + SlotTile::kMostSlots - 1) / SlotTile::kMostSlots;
  __syncthreads();
  int next = 0;
  int total = 0;
  for (int other = 0; other < routes.experts; ++other) {
    if (other == expert) next = total;
    total += counts[other];
  }
  for (int first = begin; first < end; first += SlotTile::kMostSlots) {
    tiles[next++] = {expert, first, min(first + SlotTile::kMostSlots, end)};
  }
  for (int index = total + expert; index < most_tiles; index += routes.experts) tiles[index] = {};
}

}  // namespace

Launch compile(Context& context, const op::Route& route, const Instruction& call) {
  using Op = op::Route;
  const Operand& logits = call.inputs[0];
  const auto tokens = static_cast<int>(logits.rows());
  const auto experts = static_cast<int>(logits.columns());
  auto* const chosen = pointer<int32_t>(call.outputs[Op::kChosen]);
  const Launch choose = with_type(logits.dtype, [&]<typename T>() {
    return overlapping_launcher(context, choose_kernel<T>, threads_for(int64_t{tokens} * kWarp),
                                Choosing<T>{route, pointer<T>(logits), pointer<float>(call.outputs[Op::kWeights]),
                                            pointer<float>(call.outputs[Op::kProbabilities]),
                                            pointer<float>(call.outputs[Op::kPicks]), chosen, tokens, experts});
  });
  const int count = tokens * route.top_k;
  const auto share = static_cast<int>(round_up(ceil_div(count, kWarp), 8 * kWarp));
  const Geometry geometry{static_cast<unsigned>(experts), static_cast<unsigned>(ceil_div(count, share) * kWarp)};
  const Sorting sorting{chosen,
                        pointer<int32_t>(call.outputs[Op::kOffsets]),
                        pointer<int32_t>(call.outputs[Op::kChoices]),
                        pointer<int32_t>(call.outputs[Op::kSlots]),
                        count,
                        share};
  return in_order({choose, overlapping_launcher(context, sort_kernel, geometry, sorting)});
}

Launch compile(Context&, const op::RouteGrad& grad, const Instruction& call) {
  using Op = op::RouteGrad;
  const Operand& dlogits = call.outputs[0];
  return with_type(dlogits.dtype, [&]<typename T>() {
    return launcher(route_grad_kernel<T>, threads_for(dlogits.rows() * kWarp), grad.route,
                    pointer<float>(call.inputs[Op::kProbabilities]), pointer<int32_t>(call.inputs[Op::kChosen]),
                    pointer<float>(call.inputs[Op::kDweights]), pointer<float>(call.inputs[Op::kDprobabilities]),
                    pointer<T>(dlogits), static_cast<int>(dlogits.rows()), static_cast<int>(dlogits.columns()));
  });
}

Launch cut_into_tiles(const GroupedMatmul& problem) {
  return launcher(tile_kernel, {1, static_cast<unsigned>(problem.routes.experts)}, problem.routes, problem.tiles,
                  problem.most_tiles());
}

}  // namespace whelp::cuda
