#pragma once

#include "backends/cuda/runtime/vectors.cuh"

namespace whelp::cuda {

/// The larger of a magnitude and that of x. A NaN is the largest, so that it reaches the scale and is not rounded away.
__device__ inline float larger_magnitude(float magnitude, float x) {
  return __uint_as_float(max(__float_as_uint(magnitude), __float_as_uint(x) & 0x7fffffffU));
}

/// Likewise, of a vector. Two bf16 are compared at once, as integers.
template <typename T, int N>
__device__ float larger_magnitude(float magnitude, const Vector<T, N>& values) {
  if constexpr (std::is_same_v<T, bf16> && N % 2 == 0) {
    uint32_t pair = 0;
#pragma unroll
    for (int i = 0; i < N; i += 2) pair = __vmaxu2(pair, reinterpret_cast<const uint32_t&>(values[i]) & 0x7fff7fffU);
    return larger_magnitude(magnitude, __uint_as_float(max(pair << 16, pair & 0xffff0000U)));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) magnitude = larger_magnitude(magnitude, static_cast<float>(values[i]));
    return magnitude;
  }
}

/// Likewise, over an aligned group of lanes.
template <int kLanes = kWarp>
__device__ float lanes_magnitude(float magnitude) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2)
    magnitude = larger_magnitude(magnitude, __shfl_xor_sync(kAllLanes, magnitude, step));
  return magnitude;
}

/// code_of() in core/low_bit.h, for many values with one scale. A true division takes a slow path for each 0.
class Coder {
 public:
  __device__ Coder(float scale, CodeRange range) : scale_(scale), inverse_(scale > 0 ? 1 / scale : 0), range_(range) {}

  __device__ int operator()(float x) const {
    float steps = x * inverse_;
    if (fabsf(steps) < 1024) steps = fmaf(fmaf(-steps, scale_, x), inverse_, steps);
    // With the float just below a half, what is just below a half does not round up.
    const int code = __float2int_rz(range_.as_in_bitnet ? rintf(steps) : steps + copysignf(0.49999997F, steps));
    return min(max(code, range_.lowest()), range_.qmax);
  }

 private:
  float scale_, inverse_;
  CodeRange range_;
};

/// A vector of scales that is shared out evenly among some rows. Without one, each is 1.
struct RowScales {
  RowScales(const Operand& operand, int64_t rows)
      : scales(pointer<float>(operand)), rows_each(operand ? rows / operand.elements() : 1) {}

  __device__ float operator[](int64_t row) const {
    return scales == nullptr ? 1 : scales[rows_each == 1 ? row : row / rows_each];
  }

  const float* scales;
  int64_t rows_each;
};

}  // namespace whelp::cuda
