#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/hopper/quick_gelu.cuh"
#include "backends/cuda/hopper/tile_gemm.cuh"

// Bound by the tensor cores, as long as k is some hundreds: then GELU hides behind the other warpgroup's GEMM.

namespace whelp::cuda::hopper {
namespace {

template <bool kTransposed>
struct Gelu {
  Mainloop<bf16, kTransposed> mainloop;
  Boxes y, preactivation;
  Tiling tiling;
  const uint32_t* bias;  // or null
  int columns;
  bool keeps_preactivation;

  __device__ void load(Producer& producer) const { producer.load(mainloop); }

  __device__ void finish(Consumer& consumer) const {
    const PerPair biases(bias, columns / 2, consumer.corner.column);
    Accumulators sums;
    consumer.multiply(mainloop, sums);
    Fragments x[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float2 added = unpacked(biases[block]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        x[block][i] = packed(sums.pair(block, i).x + added.x, sums.pair(block, i).y + added.y);
    }
    if (keeps_preactivation) consumer.store(preactivation, [&](int block) { return x[block]; });
    consumer.store(y, [&](int block) {
      Fragments result;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        result[i] = packed(quick_gelu(unpacked(x[block][i]).x), quick_gelu(unpacked(x[block][i]).y));
      return result;
    });
  }
};

template <bool kTransposed>
struct GeluGrad {
  Mainloop<bf16, kTransposed> mainloop;
  Boxes x, dx;
  Tiling tiling;
  PartialSums partial_sums;

  __device__ void load(Producer& producer) const { producer.load(mainloop); }

  __device__ void finish(Consumer& consumer) const {
    consumer.fetch(x);
    Accumulators sums;
    consumer.multiply(mainloop, sums);
    consumer.wait_for_fetch();
    WarpSums<kBlocks> totals;
    consumer.store(dx, [&](int block) {
      Fragments values = consumer.fetched(block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 at = unpacked(values[i]);
        const float2 gradient{sums.pair(block, i).x * quick_gelu_slope(at.x),
                              sums.pair(block, i).y * quick_gelu_slope(at.y)};
        totals.add(block, gradient);
        values[i] = packed(gradient.x, gradient.y);
      }
      return values;
    });
    partial_sums.store(totals, consumer.corner);
  }
};

/// Calls make<kTransposed>(). Hopper calls transposed what Matmul does not: b [k, n].
template <typename Make>
Launch with_layout(const op::Matmul& layout, Make make) {
  return layout.transpose_b ? make.template operator()<false>() : make.template operator()<true>();
}

}  // namespace

bool suits(const op::Matmul& layout, const Instruction& call) {
  const auto [m, n, k] = MatmulSizes(layout, call);
  return call.outputs[0].dtype == DType::bf16 && !layout.transpose_a && n % 8 == 0 && k % 8 == 0;
}

Launch matmul_gelu(const op::Matmul& layout, const Instruction& call) {
  const MatrixGrid y = whole(call.outputs[op::MatmulGelu::kY]);
  const Operand& preactivation = call.outputs[op::MatmulGelu::kPreactivation];
  return with_layout(layout, [&]<bool kTransposed>() {
    return over_tiles(Gelu<kTransposed>{{whole(call.inputs[0]), whole(call.inputs[1])},
                                        Boxes(y),
                                        preactivation ? Boxes(whole(preactivation)) : Boxes(),
                                        Tiling(y),
                                        pointer<uint32_t>(call.inputs[op::Matmul::kBias]),
                                        static_cast<int>(y.columns),
                                        preactivation.present});
  });
}

int64_t gelu_grad_scratch_bytes(const Operand& dx) {
  return PartialSums::groups(dx.rows()) * dx.columns() * size_of(DType::f32);
}

Launch matmul_gelu_grad(const op::Matmul& layout, const Instruction& call) {
  using Op = op::MatmulGeluGrad;
  const MatrixGrid dx = whole(call.outputs[Op::kDx]);
  const Operand& sums = call.outputs[Op::kSums];
  float* partial_sums = sums ? pointer<float>(call.scratch) : nullptr;
  const Launch gemm = with_layout(layout, [&]<bool kTransposed>() {
    return over_tiles(
        GeluGrad<kTransposed>{{whole(call.inputs[Op::kA]), whole(call.inputs[Op::kB])},
                              Boxes(whole(call.inputs[Op::kX])),
                              Boxes(dx),
                              Tiling(dx),
                              {partial_sums, static_cast<int>(dx.rows.size), static_cast<int>(dx.columns)}});
  });
  return in_order(
      {gemm,
       sums ? finish_column_sums(partial_sums, PartialSums::groups(dx.rows.size), dx.columns, {&sums, 1}) : Launch{}});
}

}  // namespace whelp::cuda::hopper
