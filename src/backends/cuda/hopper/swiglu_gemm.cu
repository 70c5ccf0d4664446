#include "backends/cuda/elementwise/swiglu.cuh"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/hopper/tile_gemm.cuh"

// Bound by the tensor cores: SwiGLU and its gradient hide behind the other warpgroup's GEMM. To TMA, the
// gate and up are two heads of one matrix.

namespace whelp::cuda::hopper {
namespace {

constexpr int kGate = 0;
constexpr int kUp = 1;
constexpr int kHalfBlocks = kBlocks / 2;

MatrixGrid side_by_side(const Operand& gate_up) {
  const int64_t columns = gate_up.columns() / 2;
  return {pointer(gate_up), gate_up.dtype, columns, {gate_up.rows(), 2 * columns}, {2, columns}};
}

MatrixGrid one_below_the_other(const Operand& weights) {
  const int64_t rows = weights.rows() / 2;
  return {pointer(weights), weights.dtype, weights.columns(), {rows, weights.columns()}, {2, rows * weights.columns()}};
}

/// A tile is 64 columns of the gate beside the same columns of up. Each block of a cluster loads the weights of one.
struct GatedMainloop : Mainloop<bf16> {
  using Mainloop::Mainloop;

  __device__ void load(Corner tile, int slice, uint32_t stage, Barrier filled) const {
    const int own = static_cast<int>(blockIdx.x) % kCluster;
    Mainloop::load({tile.column / 2 - own * kBoxRows, tile.row, own, 0}, slice, stage, filled);
  }
};

struct SwiGlu {
  GatedMainloop mainloop;
  Boxes y, gate_up;
  Tiling tiling;
  bool keeps_gate_up;

  __device__ void load(Producer& producer) const { producer.load(mainloop); }

  __device__ void finish(Consumer& consumer) const {
    Accumulators sums;
    consumer.multiply(mainloop, sums);
    Fragments x[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) x[block] = sums.rounded(block);
    const auto at = [&](int head) { return Corner{consumer.corner.column / 2, consumer.corner.row, head, 0}; };
    if (keeps_gate_up) {
      consumer.store_half(gate_up, at(kGate), [&](int block) { return x[block]; });
      consumer.store_half(gate_up, at(kUp), [&](int block) { return x[kHalfBlocks + block]; });
    }
    consumer.store_half(y, at(0), [&](int block) {
      Fragments result;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 gate = unpacked(x[block][i]);
        const float2 up = unpacked(x[kHalfBlocks + block][i]);
        result[i] = packed(silu_gate(gate.x, up.x), silu_gate(gate.y, up.y));
      }
      return result;
    });
  }
};

/// A warp has room for half of its strip's gate and up at a time.
struct SwiGluGrad {
  Mainloop<bf16, true> mainloop;
  Boxes gate_up, dgate_up;
  Tiling tiling;

  __device__ void load(Producer& producer) const { producer.load(mainloop); }

  __device__ void finish(Consumer& consumer) const {
    const auto at = [&](int half, int head) {
      return Corner{consumer.corner.column + half * kTile / 2, consumer.corner.row, head, 0};
    };
    consumer.fetch(gate_up, at(0, kGate), at(0, kUp));
    Accumulators sums;
    consumer.multiply(mainloop, sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half > 0) consumer.fetch(gate_up, at(half, kGate), at(half, kUp));
      consumer.wait_for_fetch();
      Fragments dup[kHalfBlocks];
      consumer.store_half(dgate_up, at(half, kGate), [&](int block) {
        const Fragments gates = consumer.fetched(block);
        const Fragments ups = consumer.fetched(kHalfBlocks + block);
        Fragments dgate;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 dy = sums.pair(half * kHalfBlocks + block, i);
          const auto first = silu_gate_gradients(dy.x, unpacked(gates[i]).x, unpacked(ups[i]).x);
          const auto second = silu_gate_gradients(dy.y, unpacked(gates[i]).y, unpacked(ups[i]).y);
          dgate[i] = packed(first.dgate, second.dgate);
          dup[block][i] = packed(first.dup, second.dup);
        }
        return dgate;
      });
      consumer.store_half(dgate_up, at(half, kUp), [&](int block) { return dup[block]; });
    }
  }
};

}  // namespace

Launch matmul_swiglu(const Instruction& call) {
  const Operand& y = call.outputs[op::MatmulSwiGlu::kY];
  const Operand& gate_up = call.outputs[op::MatmulSwiGlu::kGateUp];
  MatrixGrid gemm_result = whole(y);
  gemm_result.columns *= 2;
  return over_tiles(SwiGlu{{whole(call.inputs[0]), one_below_the_other(call.inputs[1])},
                           Boxes(whole(y)),
                           gate_up ? Boxes(side_by_side(gate_up)) : Boxes(),
                           Tiling(gemm_result),
                           gate_up.present});
}

Launch matmul_swiglu_grad(const Instruction& call) {
  using Op = op::MatmulSwiGluGrad;
  const MatrixGrid dgate_up = side_by_side(call.outputs[0]);
  MatrixGrid gemm_result = dgate_up;
  gemm_result.heads = {};
  return over_tiles(SwiGluGrad{{whole(call.inputs[Op::kA]), whole(call.inputs[Op::kB])},
                               Boxes(side_by_side(call.inputs[Op::kGateUp])),
                               Boxes(dgate_up),
                               Tiling(gemm_result)});
}

}  // namespace whelp::cuda::hopper
