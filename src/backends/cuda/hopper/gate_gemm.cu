#include "backends/cuda/hopper/projection.cuh"
#include "core/paired_mask.h"

// BDH's gate as an epilogue. A projection is short, so computing u again costs about what reading it would. The gate is
// bound by its two GEMMs and the dropout's hash, and its gradient by three passes over neuron tensors.

namespace whelp::cuda {
namespace hopper {
namespace {

template <typename A>
struct Gate {
  Projection<A> u, v;
  Boxes y;
  Tiling tiling;
  Division division;
  Mask mask;
  int neurons;

  __device__ void load(Producer& producer) const {
    producer.load(u);
    producer.load(v);
  }

  __device__ void finish(Consumer& consumer) const {
    const Corner corner = consumer.corner;
    const int64_t token = division.token(corner);
    const float2 u_scales = u.scales(token, corner.head);
    const float2 v_scales = v.scales(token, corner.head);
    const DropoutKey key = mask.site.active() ? *mask.key : DropoutKey{};
    Accumulators sums;
    Fragments a[kBlocks], b[kBlocks];
    consumer.multiply(u, [&] { u.rectify(sums, u.row_factors(u_scales), a); }, v, sums);
    v.rectify(sums, v.row_factors(v_scales, mask.site.scale()), b);
    const StripBits kept = dropout_bits(key, token, corner.head * neurons + corner.column);
    consumer.store(y, [&](int block) {
      Fragments result;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        result[i] = kept.mask(block, i) & bits_of(as_pair(a[block][i]) * as_pair(b[block][i]));
      return result;
    });
  }

  /// As a loop: unrolled, the kernel would outgrow the instruction cache.
  __device__ StripBits dropout_bits(const DropoutKey& key, int64_t token, uint32_t first_column) const {
    if (!mask.site.active()) return {{~0U, ~0U, ~0U, ~0U}};
    const DropoutRow row = mask.site.row(key, token);
    const Vector<uint32_t, 4> offsets = for_own_rows(row.offset + first_column / 2);
    const Vector<uint32_t, 4> salts = for_own_rows(row.salt);
    StripBits kept;
#pragma unroll 4
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const KeptPair pair = kept_pair({offsets[i], salts[i], row.threshold}, 4 * block + lane() % 4);
        if (pair.even) kept.rows[i] |= StripBits::kFirst << block;
        if (pair.odd) kept.rows[i] |= StripBits::kSecond << block;
      }
    }
    return kept;
  }
};

template <typename A>
struct GateGrad {
  Projection<A> u;
  Mainloop<bf16> dy;
  Boxes y, du, dv;
  Tiling tiling;
  Division division;
  float dropout_scale;

  __device__ void load(Producer& producer) const {
    producer.load(u);
    producer.load(dy);
  }

  __device__ void finish(Consumer& consumer) const {
    const float2 scales = u.scales(division.token(consumer.corner), consumer.corner.head);
    Accumulators sums;
    Fragments held[kBlocks];  // relu(u), and then dv
    const auto between = [&] {
      u.rectify(sums, u.row_factors(scales), held);
      consumer.fetch(y);  // only now, when the last tile's two results have left
    };
    consumer.multiply(u, between, dy, sums);
    Fragments gradient[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) gradient[block] = sums.rounded(block);
    consumer.wait_for_fetch();
    consumer.store(du, [&](int block) {
      Fragments values = consumer.fetched(block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 d = unpacked(gradient[block][i]);
        const float2 input = unpacked(held[block][i]);
        const float2 output = unpacked(values[i]);
        const uint32_t passes = where_positive(values[i]);
        held[block][i] = passes & packed(d.x * input.x * dropout_scale, d.y * input.y * dropout_scale);
        values[i] = passes & packed(d.x * quotient(output.x, input.x), d.y * quotient(output.y, input.y));
      }
      return values;
    });
    consumer.store(dv, [&](int block) { return held[block]; });
  }

  /// Two instructions, for a divisor that is not subnormal.
  __device__ static float quotient(float dividend, float divisor) {
    float inverse = 0;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
    return dividend * inverse;
  }
};

}  // namespace
}  // namespace hopper

using hopper::Boxes;
using hopper::Division;
using hopper::MatrixGrid;
using hopper::Tiling;

Launch compile(Context&, const op::ProjectedGate& fused, const Instruction& call) {
  using Op = op::ProjectedGate;
  const Division division{fused.heads, static_cast<int>(call.outputs[0].rows())};
  const MatrixGrid y = division.of_tokens(call.outputs[0]);
  return hopper::with_projection(call.inputs[0], [&]<typename A>() {
    return hopper::over_tiles(hopper::Gate<A>{{division, call.inputs.data()},
                                              {division, &call.inputs[Op::kV]},
                                              Boxes(y),
                                              Tiling(y),
                                              division,
                                              {fused.gate.dropout, pointer<DropoutKey>(call.inputs[Op::kKey])},
                                              static_cast<int>(y.columns)});
  });
}

Launch compile(Context&, const op::ProjectedGateGrad& fused, const Instruction& call) {
  using Op = op::ProjectedGateGrad;
  // Three neuron tensors stream through the cache, and would push a wider panel's weights out.
  constexpr uint32_t kPanel = 16;
  const Division division{fused.heads, static_cast<int>(call.inputs[Op::kY].rows())};
  const MatrixGrid y = division.of_tokens(call.inputs[Op::kY]);
  return hopper::with_projection(call.inputs[0], [&]<typename A>() {
    return hopper::over_tiles(hopper::GateGrad<A>{
        {division, call.inputs.data()},
        {division.of_tokens(call.inputs[Op::kGradient], 1), division.of_neurons(call.inputs[Op::kDecoder])},
        Boxes(y),
        Boxes(division.of_tokens(call.outputs[op::ReluGateGrad::kDu])),
        Boxes(division.of_tokens(call.outputs[op::ReluGateGrad::kDv])),
        Tiling(y, kPanel),
        division,
        fused.grad.dropout_scale});
  });
}

}  // namespace whelp::cuda
