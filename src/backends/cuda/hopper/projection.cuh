#pragma once

#include "backends/cuda/hopper/tile_gemm.cuh"

// What the jobs on neuron tensors share.

namespace whelp::cuda::hopper {

/// How an instruction's tensors divide into a matrix for each head and sequence.
struct Division {
  int heads;
  int length;
  int sequences = 1;

  [[nodiscard]] int64_t tokens() const { return int64_t{sequences} * length; }

  /// Of a neuron tensor, head vectors or scores; with `parts` 1, of what all heads share.
  [[nodiscard]] MatrixGrid of_tokens(const Operand& x, int parts) const {
    const int64_t row = x.elements() / tokens();
    return {pointer(x), x.dtype, row / parts, {length, row}, {parts, row / parts}, {sequences, length * row}};
  }
  [[nodiscard]] MatrixGrid of_tokens(const Operand& x) const { return of_tokens(x, heads); }
  [[nodiscard]] MatrixGrid of_neurons(const Operand& matrix) const {
    return {pointer(matrix),
            matrix.dtype,
            matrix.columns(),
            {matrix.rows() / heads, matrix.columns()},
            {heads, matrix.elements() / heads}};
  }

  /// The token of this lane's row of a strip, or the last one.
  [[nodiscard]] __device__ int64_t token(Corner strip) const {
    return int64_t{strip.sequence} * length + min(strip.row + lane(), length - 1);
  }
};

/// An op::Projection, of bf16 or of int8 codes.
template <typename A>
struct Projection : Mainloop<A> {
  static constexpr bool kScaled = std::is_same_v<A, int8_t>;
  using Input = op::Projection::Input;

  Projection(const Division& division, const Operand* inputs)
      : Mainloop<A>(division.of_tokens(inputs[Input::kX], rows_per_token(division, inputs)),
                    division.of_neurons(inputs[Input::kMatrix])),
        x_scales(pointer<float>(inputs[Input::kXScales])),
        matrix_scales(pointer<float>(inputs[Input::kMatrixScales])) {}

  static int rows_per_token(const Division& division, const Operand* inputs) {
    return static_cast<int>(inputs[Input::kX].rows() / division.tokens());
  }

  /// Both scales of this lane's row. They are multiplied later, so that nothing waits for them yet.
  [[nodiscard]] __device__ float2 scales(int64_t token, int head) const {
    if constexpr (!kScaled) return {1, 1};
    return {x_scales[this->a.last_head == 0 ? token : token * (this->a.last_head + 1) + head], matrix_scales[head]};
  }

  __device__ static Floats<4> row_factors(float2 scales, float factor = 1) {
    return kScaled ? for_own_rows(scales.x * scales.y * factor) : filled<4>(factor);
  }

  __device__ static float2 scaled(float2 sum, float factor) {
    if constexpr (kScaled) sum = {static_cast<float>(__float_as_int(sum.x)), static_cast<float>(__float_as_int(sum.y))};
    return {sum.x * factor, sum.y * factor};
  }

  /// The result after ReLU, in bf16. NaN stays NaN.
  __device__ static void rectify(const Accumulators& sums, const Floats<4>& factors, Fragments (&result)[kBlocks]) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = scaled(sums.pair(block, i), factors[i]);
        asm volatile("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(result[block][i]) : "f"(x.y), "f"(x.x));
      }
    }
  }

  const float* x_scales;
  const float* matrix_scales;
};

__device__ inline __nv_bfloat162 as_pair(uint32_t bits) { return reinterpret_cast<const __nv_bfloat162&>(bits); }

__device__ inline uint32_t bits_of(const __nv_bfloat162& pair) { return reinterpret_cast<const uint32_t&>(pair); }

/// All ones in each half that is above 0.
__device__ inline uint32_t where_positive(uint32_t pair) { return __hgt2_mask(as_pair(pair), as_pair(0)); }

/// A bit for each of a lane's elements of a strip.
struct StripBits {
  static constexpr uint32_t kFirst = 1;
  static constexpr uint32_t kSecond = 1 << 16;

  /// All ones in each half of the pair whose bit is set.
  [[nodiscard]] __device__ uint32_t mask(int block, int i) const {
    uint32_t spread = 0;
    asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(spread) : "r"(rows[i] << (15 - block)));
    return spread;
  }

  /// A block's bits are kFirst and kSecond, shifted by its number.
  Vector<uint32_t, 4> rows{};
};

/// Calls make<A>() with the type of a projection's x.
template <typename Make>
Launch with_projection(const Operand& x, Make make) {
  return x.dtype == DType::i8 ? make.template operator()<int8_t>() : make.template operator()<bf16>();
}

}  // namespace whelp::cuda::hopper
