#include "backends/cuda/elementwise/swiglu.cuh"
#include "backends/cuda/mma/lora_strip.cuh"
#include "backends/cuda/mma/lora_sums.h"

// Bound by memory, as a SwiGLU without LoRA is, and they move hardly more. A warp has one patch of the gate, and the
// same of up and of y. The backward pass computes the forward pass's sums and y again.

namespace whelp::cuda::mma {
namespace {

constexpr int kStripColumns = kStripWarps * kPatchColumns;
constexpr int kForwardBlocksPerMultiprocessor = 2;
/// Its weights and their gradients take too many registers for more.
constexpr int kBackwardBlocksPerMultiprocessor = 1;

enum Band : uint8_t { kGate, kUp, kBands };

__device__ int strip_column() { return static_cast<int>(blockIdx.x) * kStripColumns; }
__device__ int column_in_strip() { return warp_in_strip() * kPatchColumns; }
__device__ int warp_column() { return strip_column() + column_in_strip(); }

/// What both passes read.
template <typename T>
struct Inputs {
  using Op = op::LoraSwiGlu;

  Inputs(const Instruction& call, float lora_scale)
      : gate_up(pointer<T>(call.inputs[Op::kGateUp])),
        low_rank(pointer<T>(call.inputs[Op::kLowRank])),
        b(pointer<T>(call.inputs[Op::kB])),
        a(pointer<T>(call.inputs[Op::kA])),
        tokens(call.inputs[Op::kGateUp].rows()),
        columns(static_cast<int>(call.inputs[Op::kA].columns())),
        scale(lora_scale) {}

  template <int kRank>
  __device__ Weights<kRank, false> own_b(int band) const {
    return weights_by_column<kRank>(b + (int64_t{band} * columns + warp_column()) * kRank, columns - warp_column());
  }
  template <int kRank>
  __device__ Weights<kRank, true> own_a() const {
    return weights_by_rank<kRank>(a + warp_column(), columns, columns - warp_column());
  }
  /// How many rows from `token` on this warp has to write.
  __device__ int64_t own_tokens(int64_t token) const { return warp_column() < columns ? tokens - token : 0; }

  const T* gate_up;
  const T* low_rank;
  const T* b;
  const T* a;
  int64_t tokens;
  int columns;  // of y
  float scale;
};

template <typename T, int kRank>
struct ForwardStage {
  __device__ void start_copy(const Inputs<T>& p, int64_t token) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      gate_up[band].start_copy(p.gate_up + (token * kBands + band) * p.columns + strip_column(), kBands * p.columns,
                               p.tokens - token, p.columns - strip_column());
      low_rank[band].start_copy(p.low_rank + (token * kBands + band) * kRank, kBands * kRank, p.tokens - token);
    }
  }

  FullWidthTile<T, kStripColumns> gate_up[kBands];
  LowRankTile<T, kRank> low_rank[kBands];
};

template <typename T, int kRank>
using ForwardWalk = StripWalk<ForwardStage<T, kRank>, 3, StripSums<kRank, 1>>;

template <typename T, int kRank, bool kGelu>
__global__ __launch_bounds__(kStripThreads,
                             kForwardBlocksPerMultiprocessor) void forward_kernel(const Inputs<T> p, T* result,
                                                                                  float* next_low_rank_partial_sums) {
  using Stage = ForwardStage<T, kRank>;
  const Weights<kRank, false> b[kBands]{p.template own_b<kRank>(kGate), p.template own_b<kRank>(kUp)};
  const Weights<kRank, true> a = p.template own_a<kRank>();

  const auto start = [&](Stage& stage, int64_t token) { stage.start_copy(p, token); };
  const auto work = [&](const Stage& stage, int64_t token, auto& sums) {
    const Patch<T> frozen[kBands]{stage.gate_up[kGate].patch(column_in_strip()),
                                  stage.gate_up[kUp].patch(column_in_strip())};
    const LowRank<kRank> low_rank[kBands]{stage.low_rank[kGate].get(), stage.low_rank[kUp].get()};
    Patch<T> y;
#pragma unroll
    for (int j = 0; j < kPatchMatrices; ++j) {
      Floats<4> values = plus_low_rank(frozen[kGate], j, p.scale, low_rank[kGate], b[kGate]);
      const Floats<4> up = plus_low_rank(frozen[kUp], j, p.scale, low_rank[kUp], b[kUp]);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = Glu<kGelu>::value(values[i], up[i]);
      y.set(j, values);
    }
    y.write(result + token * p.columns + warp_column(), p.columns, p.own_tokens(token));
    LowRankSums<kRank> next_low_rank;
    next_low_rank.add(y, a);
    sums.put(0, next_low_rank);
  };
  ForwardWalk<T, kRank>::run(p.tokens, next_low_rank_partial_sums, start, work);
}

template <typename T>
struct Gradients {
  const T* dy;
  const T* dnext_low_rank;
  T* dgate_up;  // it may be gate_up
  float* dlow_rank_partial_sums;
  float* db_partial_sums;
  float* da_partial_sums;
};

template <typename T, int kRank>
struct BackwardStage : ForwardStage<T, kRank> {
  FullWidthTile<T, kStripColumns> dy;
  LowRankTile<T, kRank> dnext_low_rank;
};

template <typename T, int kRank>
using BackwardWalk = StripWalk<BackwardStage<T, kRank>, 3, StripSums<kRank, kBands>>;

template <typename T, int kRank, bool kGelu>
__global__ __launch_bounds__(kStripThreads,
                             kBackwardBlocksPerMultiprocessor) void backward_kernel(const Inputs<T> p,
                                                                                    const Gradients<T> g) {
  using Stage = BackwardStage<T, kRank>;
  const Weights<kRank, false> b[kBands]{p.template own_b<kRank>(kGate), p.template own_b<kRank>(kUp)};
  const Weights<kRank, true> b_by_rank[kBands]{b[kGate].flipped(), b[kUp].flipped()};
  const Weights<kRank, false> a = p.template own_a<kRank>().flipped();
  WeightSums<kRank> db[kBands];
  WeightSums<kRank> da;

  const auto start = [&](Stage& stage, int64_t token) {
    stage.start_copy(p, token);
    stage.dy.start_copy(g.dy + token * p.columns + strip_column(), p.columns, p.tokens - token,
                        p.columns - strip_column());
    stage.dnext_low_rank.start_copy(g.dnext_low_rank + token * kRank, kRank, p.tokens - token);
  };
  const auto work = [&](const Stage& stage, int64_t token, auto& sums) {
    const Patch<T> frozen[kBands]{stage.gate_up[kGate].patch(column_in_strip()),
                                  stage.gate_up[kUp].patch(column_in_strip())};
    const LowRank<kRank> low_rank[kBands]{stage.low_rank[kGate].get(), stage.low_rank[kUp].get()};
    const Patch<T> frozen_dy = stage.dy.patch(column_in_strip());
    const LowRank<kRank> dnext_low_rank = stage.dnext_low_rank.get();
    Patch<T> y;
    Patch<T> dgate_up[kBands];
#pragma unroll
    for (int j = 0; j < kPatchMatrices; ++j) {
      Floats<4> gate = plus_low_rank(frozen[kGate], j, p.scale, low_rank[kGate], b[kGate]);
      Floats<4> up = plus_low_rank(frozen[kUp], j, p.scale, low_rank[kUp], b[kUp]);
      const Floats<4> dy = plus_low_rank(frozen_dy, j, 1, dnext_low_rank, a);
      Floats<4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = Glu<kGelu>::value(gate[i], up[i]);
        const auto [dgate, dup] = Glu<kGelu>::gradients(dy[i], gate[i], up[i]);
        gate[i] = dgate;
        up[i] = dup;
      }
      y.set(j, values);
      dgate_up[kGate].set(j, gate);
      dgate_up[kUp].set(j, up);
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      dgate_up[band].write(g.dgate_up + (token * kBands + band) * p.columns + warp_column(), kBands * p.columns,
                           p.own_tokens(token));
      LowRankSums<kRank> dlow_rank;
      dlow_rank.add(dgate_up[band], b_by_rank[band]);
      db[band].add(dgate_up[band], low_rank[band]);
      sums.put(band, dlow_rank);
    }
    da.add(y, dnext_low_rank);
  };
  BackwardWalk<T, kRank>::run(p.tokens, g.dlow_rank_partial_sums, start, work);

  const int64_t group = blockIdx.y;
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    db[band].write_by_column(g.db_partial_sums + ((group * kBands + band) * p.columns + warp_column()) * kRank,
                             p.columns - warp_column());
  }
  da.write_by_rank(g.da_partial_sums + group * kRank * p.columns + warp_column(), p.columns, p.columns - warp_column());
}

int strips_of(const Instruction& call) {
  return static_cast<int>(ceil_div(call.inputs[op::LoraSwiGlu::kA].columns(), kStripColumns));
}

LoraSums forward_sums(const Context& context, const Instruction& call) {
  return {.low_rank = {call.outputs[op::LoraSwiGlu::kNextLowRank]},
          .strips_of_bands = {strips_of(call)},
          .groups = token_groups(context, kForwardBlocksPerMultiprocessor, strips_of(call), call.inputs[0].rows()),
          .scratch = call.scratch};
}

LoraSums backward_sums(const Context& context, float scale, const Instruction& call) {
  using Op = op::LoraSwiGluGrad;
  return {.low_rank = {call.outputs[Op::kDlowRank], scale},
          .strips_of_bands = {strips_of(call), strips_of(call)},
          .weights = {{call.outputs[Op::kDb], scale}, {call.outputs[Op::kDa]}},
          .groups = token_groups(context, kBackwardBlocksPerMultiprocessor, strips_of(call), call.inputs[0].rows()),
          .scratch = call.scratch};
}

Launch lora_swiglu(const Context& context, const op::LoraSwiGlu& fused, const Instruction& call) {
  using Op = op::LoraSwiGlu;
  const LoraSums sums = forward_sums(context, call);
  const Launch pass = with_rank<8, 16>(call.inputs[Op::kB], [&]<typename T, int kRank>() {
    return launcher(fused.glu.gelu ? forward_kernel<T, kRank, true> : forward_kernel<T, kRank, false>,
                    {dim3(strips_of(call), sums.groups), kStripThreads, sizeof(ForwardWalk<T, kRank>)},
                    Inputs<T>(call, fused.scale), pointer<T>(call.outputs[Op::kY]), sums.low_rank_partial_sums());
  });
  return in_order({pass, sums.finish()});
}

Launch lora_swiglu_grad(const Context& context, const op::LoraSwiGlu& fused, const Instruction& call) {
  using Op = op::LoraSwiGluGrad;
  const LoraSums sums = backward_sums(context, fused.scale, call);
  const Launch pass = with_rank<8, 16>(call.inputs[Op::kB], [&]<typename T, int kRank>() {
    const Gradients<T> gradients{pointer<T>(call.inputs[Op::kDy]),
                                 pointer<T>(call.inputs[Op::kDnextLowRank]),
                                 pointer<T>(call.outputs[Op::kDgateUp]),
                                 sums.low_rank_partial_sums(),
                                 sums.weight_partial_sums(0),
                                 sums.weight_partial_sums(1)};
    return launcher(fused.glu.gelu ? backward_kernel<T, kRank, true> : backward_kernel<T, kRank, false>,
                    {dim3(strips_of(call), sums.groups), kStripThreads, sizeof(BackwardWalk<T, kRank>)},
                    Inputs<T>(call, fused.scale), gradients);
  });
  return in_order({pass, sums.finish()});
}

}  // namespace
}  // namespace whelp::cuda::mma

namespace whelp::cuda {

int64_t scratch_bytes(Context& context, const op::LoraSwiGlu&, const Instruction& call) {
  return mma::forward_sums(context, call).scratch_bytes();
}

Launch compile(Context& context, const op::LoraSwiGlu& fused, const Instruction& call) {
  return mma::lora_swiglu(context, fused, call);
}

int64_t scratch_bytes(Context& context, const op::LoraSwiGluGrad& fused, const Instruction& call) {
  return mma::backward_sums(context, fused.forward.scale, call).scratch_bytes();
}

Launch compile(Context& context, const op::LoraSwiGluGrad& fused, const Instruction& call) {
  return mma::lora_swiglu_grad(context, fused.forward, call);
}

}  // namespace whelp::cuda
