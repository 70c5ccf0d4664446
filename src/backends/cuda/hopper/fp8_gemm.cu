#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/hopper/quick_gelu.cuh"
#include "backends/cuda/hopper/tile_gemm.cuh"

// A GEMM in fp8, GELU or its gradient, and the cast to both layouts. Bound by the epilogue's instructions, and
// then by four bytes of memory for each element.

namespace whelp::cuda {
namespace hopper {
namespace {

using Op = op::Fp8MatmulToFp8;

/// A is e4m3 for GELU and e5m2 for its gradient, and so is the result.
template <typename A>
struct GeluToFp8 {
  static constexpr bool kGradient = std::is_same_v<A, e5m2>;

  /// A lane's part of a strip.
  struct Codes {
    __device__ void set(int block, int i, float2 pair) {
      amax = fmaxf(amax, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      const uint32_t bytes = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kGradient ? __NV_E5M2 : __NV_E4M3);
      words[block][i / 2] = i % 2 == 0 ? bytes : words[block][i / 2] | bytes << 16;
    }

    Vector<uint32_t, 2> words[kBlocks];
    float amax = 0;
  };

  Mainloop<A> mainloop;
  /// GELU's argument, which the gradient reads.
  Boxes x, codes;
  Tiling tiling;
  const op::Fp8Scaling* a_scaling;
  const op::Fp8Scaling* b_scaling;
  op::Fp8Scaling* scaling;
  const uint32_t* bias;  // or null, as the next two may be
  uint8_t* transposed;
  float* partial_sums;
  int rows, columns;
  bool keeps_x;

  __device__ void load(Producer& producer) const { producer.load(mainloop); }

  __device__ void finish(Consumer& consumer) const {
    const Corner corner = consumer.corner;
    if (kGradient) consumer.fetch(x);
    const PerPair biases(kGradient ? nullptr : bias, columns / 2, corner.column);
    const float a_scale = a_scaling->scale;
    const float b_scale = b_scaling->scale;
    const op::Fp8Scaling& own = *scaling;
    const float own_scale = own.scale;
    const float amax_so_far = own.amax;
    Accumulators sums;
    consumer.multiply(mainloop, sums);

    // From here on, results are in units of the codes. Scales are powers of two, so that loses nothing.
    const float scale = a_scale * b_scale;
    const float per_scale = 1 / own_scale;
    Codes result;
    if constexpr (kGradient) {
      consumer.wait_for_fetch();
      WarpSums<kBlocks> totals;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const Fragments arguments = consumer.fetched(block);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 at = unpacked(arguments[i]);
          const float2 dx{sums.pair(block, i).x * quick_gelu_slope(at.x, scale * per_scale),
                          sums.pair(block, i).y * quick_gelu_slope(at.y, scale * per_scale)};
          totals.add(block, dx);
          result.set(block, i, dx);
        }
      }
      PartialSums{partial_sums, rows, columns}.store(totals, corner, own_scale);
    } else {
      Floats<4> row_factors;  // the transposed layout ends in zeros
#pragma unroll
      for (int i = 0; i < 4; ++i) row_factors[i] = corner.row + 8 * i + lane() / 4 < rows ? per_scale : 0;
      Fragments arguments[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const float2 added = unpacked(biases[block]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          arguments[block][i] =
              packed(fmaf(sums.pair(block, i).x, scale, added.x), fmaf(sums.pair(block, i).y, scale, added.y));
      }
      if (keeps_x) consumer.store(x, [&](int block) { return arguments[block]; });
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 at = unpacked(arguments[block][i]);
          result.set(block, i, {quick_gelu(at.x, row_factors[i]), quick_gelu(at.y, row_factors[i])});
        }
      }
    }
    const uint32_t box = consumer.store_bytes(codes, result.words);
    if (transposed != nullptr) store_transposed(box, corner);
    // Magnitudes are ordered as their bits are.
    const unsigned bits = __reduce_max_sync(kAllLanes, __float_as_uint(result.amax * own_scale));
    if (lane() == 0 && bits > __float_as_uint(amax_so_far))
      atomicMax(reinterpret_cast<unsigned*>(&scaling->amax), bits);
  }

  /// A transposed load of 16-bit elements, from rows in the right order, gives a lane eight tokens of two columns.
  __device__ void store_transposed(uint32_t box, Corner corner) const {
    const int64_t length = (rows + op::kFp8Alignment - 1) / op::kFp8Alignment * op::kFp8Alignment;
    const int token = corner.row + lane() % 4 * 8;
    const int source_row = lane() % 8 / 2 * 8 + lane() / 8 * 2 + lane() % 2;
#pragma unroll
    for (int first = 0; first < kTile; first += 16) {
      const Fragments f = load_fragments<true>(box + swizzled(source_row, first));
      const int column = corner.column + first + lane() / 4 * 2;
      if (token >= length || column >= columns) continue;
      uint8_t* target = transposed + column * length + token;
      *reinterpret_cast<uint2*>(target) = {__byte_perm(f[0], f[1], 0x6420), __byte_perm(f[2], f[3], 0x6420)};
      *reinterpret_cast<uint2*>(target + length) = {__byte_perm(f[0], f[1], 0x7531), __byte_perm(f[2], f[3], 0x7531)};
    }
    // TMA may be the next to write the box.
    publish_shared();
    __syncwarp();
  }
};

template <typename A>
Launch gelu_to_fp8(const Instruction& call, const Operand& x) {
  const MatrixGrid codes = whole(call.outputs[Op::kCodes]);
  const Operand& sums = call.outputs[Op::kSums];
  float* partial_sums = sums ? pointer<float>(call.scratch) : nullptr;
  const GeluToFp8<A> job{{whole(call.inputs[op::Fp8Matmul::kA]), whole(call.inputs[op::Fp8Matmul::kB])},
                         x ? Boxes(whole(x)) : Boxes(),
                         Boxes(codes),
                         Tiling(codes),
                         pointer<op::Fp8Scaling>(call.inputs[op::Fp8Matmul::kAScaling]),
                         pointer<op::Fp8Scaling>(call.inputs[op::Fp8Matmul::kBScaling]),
                         pointer<op::Fp8Scaling>(call.inputs[Op::kScaling]),
                         pointer<uint32_t>(call.inputs[op::Fp8Matmul::kBias]),
                         pointer<uint8_t>(call.outputs[Op::kTransposed]),
                         partial_sums,
                         static_cast<int>(codes.rows.size),
                         static_cast<int>(codes.columns),
                         x.present};
  return in_order(
      {over_tiles(job),
       sums ? finish_column_sums(partial_sums, PartialSums::groups(job.rows), job.columns, {&sums, 1}) : Launch{}});
}

}  // namespace
}  // namespace hopper

int64_t scratch_bytes(Context&, const op::Fp8MatmulToFp8&, const Instruction& call) {
  return call.outputs[op::Fp8MatmulToFp8::kSums] ? hopper::gelu_grad_scratch_bytes(call.outputs[0]) : 0;
}

Launch compile(Context&, const op::Fp8MatmulToFp8&, const Instruction& call) {
  using Op = op::Fp8MatmulToFp8;
  const Operand& gelu_input = call.inputs[Op::kGeluInput];
  return gelu_input ? hopper::gelu_to_fp8<hopper::e5m2>(call, gelu_input)
                    : hopper::gelu_to_fp8<hopper::e4m3>(call, call.outputs[Op::kPreactivation]);
}

}  // namespace whelp::cuda
