#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/hopper/projection.cuh"

// GEMMs of int8 codes, with each other and with floats. Bound by the tensor cores where the sum is long.

namespace whelp::cuda {
namespace hopper {
namespace {

struct ScaledGemm {
  Projection<int8_t> mainloop;
  Boxes result;
  Tiling tiling;
  Division division;

  __device__ void load(Producer& producer) const { producer.load(mainloop); }

  __device__ void finish(Consumer& consumer) const {
    const float2 scales = mainloop.scales(division.token(consumer.corner), consumer.corner.head);
    Accumulators sums;
    consumer.multiply(mainloop, sums);
    const Floats<4> scale = Projection<int8_t>::row_factors(scales);
    consumer.store(result, [&](int block) {
      Fragments values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 y = Projection<int8_t>::scaled(sums.pair(block, i), scale[i]);
        values[i] = packed(y.x, y.y);
      }
      return values;
    });
  }
};

/// Codes [k, rows] and bf16 [k, columns]. The codes become bf16 in registers, which holds them exactly. Of a strip, a
/// lane then has as its row i the row 16 (i % 2) + 2 (lane / 4) + i / 2.
template <int kOffset>
struct CodesAndFloats {
  static constexpr int kSlice = kBoxRows;

  __device__ void load(Corner tile, int slice, uint32_t stage, Barrier filled) const {
    filled.arrive_expecting(3 * kBoxBytes);
    load_box(stage, codes.map, {tile.row, slice * kSlice, 0, 0}, filled);
    b.load(tile, slice * kSlice, stage, filled);
  }

  /// Of bytes 0 and 2. Their low seven bits count up from 128, and the sign takes 128 or 256 away.
  __device__ static uint32_t widened(uint32_t bytes) {
    constexpr uint32_t kTwice128 = 0x43004300;
    const auto above_128 = [&](uint32_t mask) {
      uint32_t bits = 0;  // (bytes & mask) | kTwice128, which the compiler would split for its two constants
      asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(bytes), "r"(mask), "n"(kTwice128));
      return as_pair(bits);
    };
    __nv_bfloat162 base = above_128(0x00800080);
    if constexpr (kOffset != 0) base -= as_pair(kTwice128);
    return bits_of(above_128(0x007f007f) - base);
  }

  /// An MMA reads its registers until it is done, so half a slice is prepared while the other half is under way.
  __device__ static void multiply(uint32_t stage, Accumulators& sums, bool add) {
    constexpr int kSteps = kSlice / 16;
    const uint32_t own = stage + swizzled(lane() % 16, threadIdx.x / kWarp % 4 * kStripRows + lane() / 16 * 16);
    Fragments bytes[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) bytes[step] = load_fragments<true>(own + step * 16 * kRowBytes);
#pragma unroll
    for (int first = 0; first < kSteps; first += 2) {
      wgmma_wait<1>();
      Fragments a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t early = bytes[first + i / 2][i % 2 * 2];
        const uint32_t late = bytes[first + i / 2][i % 2 * 2 + 1];
        a[i] = {widened(early), widened(early >> 8), widened(late), widened(late >> 8)};
        pin(a[i].elements);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int step = first + i / 2;
        hopper::multiply<true>(sums.halves[i % 2], a[i], MulticastB<true>::step(stage, step), add || step > 0);
      }
      wgmma_commit();
    }
  }

  Boxes codes;
  MulticastB<true> b;
  int slices;
};

template <int kOffset>
struct MatrixGradient {
  CodesAndFloats<kOffset> mainloop;
  Tiling tiling;
  float* result;
  int rows, columns;
  bool accumulate;

  __device__ void load(Producer& producer) const { producer.load(mainloop); }

  __device__ void finish(Consumer& consumer) const {
    Accumulators sums;
    consumer.multiply(mainloop, sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = consumer.corner.row + i % 2 * 16 + lane() / 4 * 2 + i / 2;
      const int column = consumer.corner.column + lane() % 4 * 2;
      auto* target = reinterpret_cast<float2*>(result + int64_t{row} * columns + column);
      const auto is_inside = [&](int block) { return row < rows && column + 8 * block < columns; };
      float2 so_far[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        so_far[block] = accumulate && is_inside(block) ? target[4 * block] : float2{};
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const float2 sum = sums.pair(block, i);
        if (is_inside(block)) target[4 * block] = {so_far[block].x + sum.x, so_far[block].y + sum.y};
      }
    }
  }
};

/// The tokens' scales go to the smaller operand. One thread for eight elements.
__global__ void scale_rows_kernel(const bf16* b, const float* scales, bf16* scaled, int64_t elements, int64_t columns) {
  const int64_t at = thread_in_grid() * 8;
  if (at >= elements) return;
  Floats<8> values = load<8>(b + at);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= scales[at / columns];
  store(scaled + at, values);
}

}  // namespace

bool suits(const op::IntegerMatmul& matmul, const Instruction& call) {
  using Op = op::IntegerMatmul;
  const Operand& a = call.inputs[Op::kA];
  const Operand& result = call.outputs[0];
  return result.dtype == DType::bf16 && result.columns() / matmul.heads % 8 == 0 && matmul.a_offset == 0 &&
         a.columns() % 16 == 0 && a.columns() <= Op::kExactTerms && call.inputs[Op::kAScales].elements() == a.rows() &&
         call.inputs[Op::kBScales].elements() == matmul.heads;
}

Launch integer_matmul(const op::IntegerMatmul& matmul, const Instruction& call) {
  const Division division{matmul.heads, static_cast<int>(call.outputs[0].rows())};
  const MatrixGrid result = division.of_tokens(call.outputs[0]);
  return over_tiles(ScaledGemm{{division, call.inputs.data()}, Boxes(result), Tiling(result), division});
}

}  // namespace hopper

int64_t scratch_bytes(Context&, const op::DequantizedMatmul&, const Instruction& call) {
  return call.inputs[op::DequantizedMatmul::kB].bytes();
}

Launch compile(Context&, const op::DequantizedMatmul& fused, const Instruction& call) {
  using Op = op::DequantizedMatmul;
  const Operand& b = call.inputs[Op::kB];
  const Operand& result = call.outputs[0];
  hopper::MatrixGrid scaled = hopper::whole(b);
  scaled.start = pointer(call.scratch);
  const auto gemm = [&]<int kOffset>() {
    return hopper::over_tiles(
        hopper::MatrixGradient<kOffset>{{hopper::Boxes(hopper::whole(call.inputs[Op::kCodes]), hopper::kBoxRows),
                                         {hopper::Boxes(scaled, hopper::kBoxRows)},
                                         static_cast<int>(ceil_div(b.rows(), hopper::kBoxRows))},
                                        hopper::Tiling(hopper::whole(result)),
                                        pointer<float>(result),
                                        static_cast<int>(result.rows()),
                                        static_cast<int>(result.columns()),
                                        result.accumulate});
  };
  return in_order(
      {launcher(hopper::scale_rows_kernel, threads_for(b.elements() / 8), pointer<bf16>(b),
                pointer<float>(call.inputs[Op::kScales]), pointer<bf16>(call.scratch), b.elements(), b.columns()),
       fused.dequantize.offset == 0 ? gemm.operator()<0>() : gemm.operator()<128>()});
}

}  // namespace whelp::cuda
