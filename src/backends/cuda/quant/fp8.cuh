#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/runtime/vectors.cuh"

// How a kernel casts what it produces to fp8.

namespace whelp::cuda {

/// A kernel's argument.
struct Fp8Target {
  Fp8Target() = default;
  Fp8Target(const Operand& scaling_operand, const Operand& codes_operand, DType format)
      : scaling(pointer<op::Fp8Scaling>(scaling_operand)),
        codes(pointer<uint8_t>(codes_operand)),
        is_e5m2(format == DType::e5m2) {}

  op::Fp8Scaling* scaling = nullptr;
  uint8_t* codes = nullptr;
  bool is_e5m2 = false;
};

/// One thread's part of a cast.
class Fp8Encoder {
 public:
  __device__ explicit Fp8Encoder(const Fp8Target& target) : target_(target), per_scale_(1 / target.scaling->scale) {}

  __device__ uint2 encode(const Floats<8>& values) {
    Vector<uint16_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      amax_ = fmaxf(amax_, fmaxf(fabsf(values[2 * i]), fabsf(values[2 * i + 1])));
      const float2 scaled{values[2 * i] * per_scale_, values[2 * i + 1] * per_scale_};
      pairs[i] = target_.is_e5m2 ? __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E5M2)
                                 : __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
    }
    return {pairs[0] | uint32_t{pairs[1]} << 16, pairs[2] | uint32_t{pairs[3]} << 16};
  }

  __device__ void store(int64_t index, const Floats<8>& values) {
    *reinterpret_cast<uint2*>(target_.codes + index) = encode(values);
  }

  /// Every thread of a block of whole warps calls it, once. One atomic for each warp would queue up at their address.
  __device__ void record_amax() const {
    __shared__ unsigned of_warps[kWarp];
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    // Magnitudes are ordered as their bits are.
    unsigned bits = __reduce_max_sync(kAllLanes, __float_as_uint(amax_));
    if (thread % kWarp == 0) of_warps[thread / kWarp] = bits;
    __syncthreads();
    if (thread >= kWarp) return;
    bits = __reduce_max_sync(kAllLanes, thread < blockDim.x * blockDim.y / kWarp ? of_warps[thread] : 0);
    if (thread == 0) atomicMax(reinterpret_cast<unsigned*>(&target_.scaling->amax), bits);
  }

 private:
  const Fp8Target& target_;
  float per_scale_;
  float amax_ = 0;
};

/// For a producer that holds whole rows, and so cannot write columns. It is empty if `transposed` is absent.
Launch transpose_codes(const Operand& codes, const Operand& transposed);

}  // namespace whelp::cuda
