#pragma once

#include "backends/cuda/runtime/vectors.cuh"

// The instructions with which a warp feeds the tensor cores, from sm_80 on. All are built on the 8 × 8 matrix of 16-bit
// elements that takes one register: a lane holds row lane / 4, columns 2 · (lane % 4) and the next.

namespace whelp::cuda::mma {

/// Four such matrices. As the A operand of an MMA they are, of 16 × 16: top left, bottom left, top right, bottom
/// right.
using Fragment = Vector<uint32_t, 4>;

/// sums [16, 8] += left [16, 16] · rightᵀ, where right [8, 16] is the matrices `low` and `high` side by side. A lane's
/// sums are its two columns of row lane / 4, then those of the row 8 below.
template <typename T>
__device__ void multiply_add(Floats<4>& sums, const Fragment& left, uint32_t low, uint32_t high) {
#define WHELP_MMA(TYPES)                                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(low), "r"(high))
  if constexpr (std::is_same_v<T, bf16>) {
    WHELP_MMA("bf16.bf16");
  } else {
    static_assert(std::is_same_v<T, f16>);
    WHELP_MMA("f16.f16");
  }
#undef WHELP_MMA
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Each lane gives the address of 16 bytes of shared memory: row lane % 8 of matrix lane / 8.
__device__ inline Fragment load_matrices(uint32_t row) {
  Fragment result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(result[0]), "=r"(result[1]), "=r"(result[2]), "=r"(result[3])
               : "r"(row)
               : "memory");
  return result;
}

/// The same, with each of the four transposed.
__device__ inline Fragment load_transposed(uint32_t row) {
  Fragment result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(result[0]), "=r"(result[1]), "=r"(result[2]), "=r"(result[3])
               : "r"(row)
               : "memory");
  return result;
}

__device__ inline uint32_t transposed(uint32_t matrix) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

/// Rounds a lane's two elements of a matrix into their register.
template <typename T>
__device__ uint32_t pack(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) {  // NOLINT(bugprone-branch-clone): the instructions differ
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <typename T>
__device__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    return {__half2float(__ushort_as_half(pair & 0xffffU)), __half2float(__ushort_as_half(pair >> 16))};
  }
}

/// Starts to copy 16 aligned bytes to shared memory. If they are not `present`, it reads nothing and writes zeros.
__device__ inline void copy_async(uint32_t target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

/// Makes a group of the copies that this thread has started since the last one.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups but the latest kPending. Other threads see the bytes after a barrier.
template <int kPending = 0>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// 2^x in one instruction, to about 2^-22. Results below 2^-126 become 0.
__device__ inline float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace whelp::cuda::mma
