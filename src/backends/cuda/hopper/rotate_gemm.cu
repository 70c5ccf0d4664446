#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/hopper/projection.cuh"
#include "backends/cuda/runtime/spans.cuh"
#include "core/rotation.h"

// BDH's rotation as an epilogue. It is bound by its sines and cosines, and its gradient by three passes over neuron
// tensors.

namespace whelp::cuda {
namespace hopper {
namespace {

static_assert(op::ProjectedRotate::kActiveRun == kTile);

/// What both directions know. `active` is [heads · tiles across, tokens, 4], a word of StripBits for each lane of a
/// row.
struct Rotation {
  Division division;
  int neurons;
  const uint64_t* turns_per_position;
  const int32_t* positions;
  uint32_t* active;

  [[nodiscard]] __host__ __device__ int across() const { return (neurons + kTile - 1) / kTile; }

  /// Calls visit(i, index into [heads · tiles across, tokens]) for each of this lane's rows that the tensor has.
  template <typename Visit>
  __device__ void for_each_row(Corner strip, Visit visit) const {
    const int64_t first = (strip.head * across() + strip.column / kTile) * int64_t{division.sequences} + strip.sequence;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = strip.row + 8 * i + lane() / 4;
      if (row < division.length) visit(i, first * division.length + row);
    }
  }
};

/// Calls visit(angles), where angles(block) gives the cosine and sine for each of a lane's rows, or zeros for padding.
/// Mostly a strip's positions are close together. Then only the first one's angle needs the exact reduction, and the
/// others are one multiply-add away, to within about 2^-15 radians.
template <typename Visit>
__device__ void with_angles(const PerPair<uint64_t>& turns, int32_t row_position, Visit visit) {
  constexpr int32_t kNear = 64;
  constexpr float kRadiansPerUnit = 3.14159265359F * 0x1p-31F;
  const int32_t first = __shfl_sync(kAllLanes, row_position, 0);
  if (__all_sync(kAllLanes, row_position >= 0 && abs(row_position - first) <= kNear)) {
    const Floats<4> distance = for_own_rows(static_cast<float>(row_position - first));
    const PerPair<float> steps(
        turns, [](uint64_t each) { return static_cast<float>(static_cast<int32_t>(each >> 32)) * kRadiansPerUnit; });
    const PerPair<float> starts(turns, [&](uint64_t each) {
      return static_cast<float>(static_cast<int32_t>(each * static_cast<uint32_t>(first) >> 32)) * kRadiansPerUnit;
    });
    visit([&](int block) {
      const float step = steps[block];
      const float start = starts[block];
      Vector<float2, 4> result;
#pragma unroll
      for (int i = 0; i < 4; ++i) __sincosf(fmaf(distance[i], step, start), &result[i].y, &result[i].x);
      return result;
    });
  } else {
    const Vector<int32_t, 4> position = for_own_rows(row_position);
    visit([&](int block) {
      const uint64_t each = turns[block];
      Vector<float2, 4> result;
#pragma unroll
      for (int i = 0; i < 4; ++i) result[i] = position[i] >= 0 ? cosine_and_sine(each, position[i], 1) : float2{};
      return result;
    });
  }
}

template <typename A>
struct Rotate : Rotation {
  Projection<A> u;
  Boxes keys;
  Tiling tiling;
  float* partial_fired;  // or null, as `active` may be

  __device__ void load(Producer& producer) const { producer.load(u); }

  __device__ void finish(Consumer& consumer) const {
    const Corner corner = consumer.corner;
    const int64_t token = division.token(corner);
    const float2 scales = u.scales(token, corner.head);
    const int32_t row_position = positions[token];
    const PerPair turns(turns_per_position, neurons / 2, corner.column);
    Accumulators sums;
    consumer.multiply(u, sums);
    Fragments a[kBlocks];
    u.rectify(sums, u.row_factors(scales), a);

    with_angles(turns, row_position, [&](auto angles) {
      consumer.store(keys, [&](int block) {
        const Vector<float2, 4> cos_sin = angles(block);
        Fragments result;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 x = unpacked(a[block][i]);
          result[i] = packed(x.x * cos_sin[i].x - x.y * cos_sin[i].y, x.y * cos_sin[i].x + x.x * cos_sin[i].y);
        }
        return result;
      });
    });

    StripBits fired;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fired.rows[i] |= where_positive(a[block][i]) & (StripBits::kFirst | StripBits::kSecond) << block;
    }
    Vector<int, 4> counts;
#pragma unroll
    for (int i = 0; i < 4; ++i) counts[i] = lanes_sum<4>(__popc(fired.rows[i]));
    const float share = 1 / static_cast<float>(division.heads * neurons);
    for_each_row(corner, [&](int i, int64_t index) {
      if (active != nullptr) active[4 * index + lane() % 4] = fired.rows[i];
      if (partial_fired != nullptr && lane() % 4 == 0) partial_fired[index] = static_cast<float>(counts[i]) * share;
    });
  }
};

struct RotateGrad : Rotation {
  Mainloop<bf16, true> dkeys;
  Boxes du;
  Tiling tiling;
  bool accumulate;

  __device__ void load(Producer& producer) const { producer.load(dkeys); }

  __device__ void finish(Consumer& consumer) const {
    const Corner corner = consumer.corner;
    if (accumulate) consumer.fetch(du);
    const int32_t row_position = positions[division.token(corner)];
    const PerPair turns(turns_per_position, neurons / 2, corner.column);
    StripBits passes;
    for_each_row(corner, [&](int i, int64_t index) { passes.rows[i] = active[4 * index + lane() % 4]; });
    Accumulators sums;
    consumer.multiply(dkeys, sums);
    if (accumulate) consumer.wait_for_fetch();

    with_angles(turns, row_position, [&](auto angles) {
      consumer.store(du, [&](int block) {
        const Vector<float2, 4> cos_sin = angles(block);
        Fragments values = accumulate ? consumer.fetched(block) : Fragments{};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 d = sums.pair(block, i);
          const uint32_t rotated_back =
              packed(d.x * cos_sin[i].x + d.y * cos_sin[i].y, d.y * cos_sin[i].x - d.x * cos_sin[i].y);
          values[i] = bits_of(as_pair(values[i]) + as_pair(passes.mask(block, i) & rotated_back));
        }
        return values;
      });
    });
  }
};

/// Calls make(Rotation), and lets the launch own its table.
template <typename Make>
Launch with_rotation(const Context& context, const op::ReluRotate& rotation, const MatrixGrid& neurons,
                     const Operand& positions, const Operand& active, Make make) {
  const std::shared_ptr<const uint64_t> table = upload(context, turns_per_position(neurons.columns / 2, rotation.base));
  const Division division{rotation.heads, static_cast<int>(neurons.rows.size),
                          static_cast<int>(neurons.sequences.size)};
  const Launch launch = make(Rotation{division, static_cast<int>(neurons.columns), table.get(),
                                      pointer<int32_t>(positions), pointer<uint32_t>(active)});
  return [table, launch](cudaStream_t stream) { launch(stream); };
}

int fired_groups(const op::ReluRotate& rotation, const Operand& keys) {
  return static_cast<int>(rotation.heads * ceil_div(keys.columns() / rotation.heads, kTile));
}

}  // namespace

Launch rotate_grad(const Context& context, const op::ProjectedAttentionGrad& fused, const Operand& dscores,
                   const Instruction& call) {
  using Op = op::ProjectedAttentionGrad;
  const op::LinearAttention& attention = fused.grad.attention;
  const Operand& result = call.outputs[0];
  const Division division{attention.heads, static_cast<int>(attention.length),
                          static_cast<int>(result.rows() / attention.length)};
  const MatrixGrid du = division.of_tokens(result);
  const auto make = [&](const Rotation& rotation) {
    const MatrixGrid keys = division.of_tokens(call.inputs[op::LinearAttentionGrad::kKeys]);
    return over_tiles(
        RotateGrad{rotation, {division.of_tokens(dscores), keys}, Boxes(du), Tiling(du), result.accumulate});
  };
  return with_rotation(context, fused.rotation, du, call.inputs[Op::kRotatedPositions], call.inputs[Op::kActive], make);
}

}  // namespace hopper

using hopper::Boxes;
using hopper::Division;
using hopper::MatrixGrid;
using hopper::Rotation;
using hopper::Tiling;

int64_t scratch_bytes(Context&, const op::ProjectedRotate& fused, const Instruction& call) {
  const Operand& fired = call.outputs[op::ReluRotate::kFired];
  return fired ? hopper::fired_groups(fused.rotation, call.outputs[0]) * fired.bytes() : 0;
}

Launch compile(Context& context, const op::ProjectedRotate& fused, const Instruction& call) {
  using Op = op::ProjectedRotate;
  const Operand& result = call.outputs[op::ReluRotate::kKeys];
  const Operand& fired = call.outputs[op::ReluRotate::kFired];
  const Division division{fused.rotation.heads, static_cast<int>(result.rows())};
  const MatrixGrid keys = division.of_tokens(result);
  float* partial_fired = fired ? pointer<float>(call.scratch) : nullptr;
  const auto make = [&](const Rotation& rotation) {
    return hopper::with_projection(call.inputs[0], [&]<typename A>() {
      return hopper::over_tiles(
          hopper::Rotate<A>{rotation, {division, call.inputs.data()}, Boxes(keys), Tiling(keys), partial_fired});
    });
  };
  const int groups = hopper::fired_groups(fused.rotation, result);
  return in_order({hopper::with_rotation(context, fused.rotation, keys, call.inputs[Op::kPositions],
                                         call.outputs[Op::kActive], make),
                   fired ? finish_column_sums(partial_fired, groups, result.rows(), {&fired, 1}) : Launch{}});
}

}  // namespace whelp::cuda
