#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/hopper/async.cuh"

// Warpgroup MMAs, which run while its threads go on: sums [64, n] += a [64, k] · b [n, k]ᵀ, where k is 32
// bytes. Lane l of warp w holds, as sums[4j + 2r + c], row 16w + 8r + l / 4 and column 8j + 2 (l % 4) + c.

namespace whelp::cuda::hopper {

using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;

/// Of k, in one instruction.
constexpr int kStepBytes = 32;

/// An operand of an MMA in boxes of shared memory.
struct Descriptor {
  uint64_t bits;

  /// A row of the box for each row of the operand. Groups of eight rows are `group_stride` bytes apart.
  __device__ static Descriptor of_rows(uint32_t address, uint32_t group_stride = kAtomBytes) {
    return {encoded(address, 16, group_stride)};
  }
  /// Stored transposed, which only 16-bit types can be: a row of the box for each k, and a box for every 64 rows of the
  /// operand.
  __device__ static Descriptor of_columns(uint32_t address, uint32_t box_stride = 0) {
    return {encoded(address, box_stride, kAtomBytes)};
  }
  /// A step along k is kStepBytes, or in a transposed operand 16 · kRowBytes.
  __device__ Descriptor operator+(uint32_t bytes) const {
    return {(bits & 0xffffffff00000000) | (static_cast<uint32_t>(bits) + bytes / 16)};
  }

 private:
  __device__ static uint64_t encoded(uint32_t address, uint32_t leading_stride, uint32_t stride) {
    constexpr uint32_t kSwizzle128 = 1U << 30;
    return uint64_t{kSwizzle128 | stride / 16} << 32 | (address % (1 << 18) / 16 | leading_stride / 16 << 16);
  }
};

/// Before the first MMA that reads or writes registers which the thread has touched.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
/// Makes a group of the MMAs that were started since the last.
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// Until all but the newest groups are done.
template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of these registers across a wait for the MMAs that write them.
template <typename T, int N>
__device__ void pin(T (&registers)[N]) {
#pragma unroll
  for (T& one : registers) {
    if constexpr (std::is_same_v<T, float>) {  // NOLINT(bugprone-branch-clone): the constraints differ
      asm volatile("" : "+f"(one)::"memory");
    } else {
      asm volatile("" : "+r"(one)::"memory");
    }
  }
}

// clang-format off
#define WHELP_8(KIND, I) KIND(sums[I]), KIND(sums[(I) + 1]), KIND(sums[(I) + 2]), KIND(sums[(I) + 3]), \
                         KIND(sums[(I) + 4]), KIND(sums[(I) + 5]), KIND(sums[(I) + 6]), KIND(sums[(I) + 7])
#define WHELP_32(KIND, I) WHELP_8(KIND, I), WHELP_8(KIND, (I) + 8), WHELP_8(KIND, (I) + 16), WHELP_8(KIND, (I) + 24)
#define WHELP_64(KIND) WHELP_32(KIND, 0), WHELP_32(KIND, 32)
#define WHELP_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
                       "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WHELP_FIRST_64 WHELP_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
                       "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WHELP_WGMMA(ADD, REST) "{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned." REST "; }"

/// In bf16, for n of 128. Without `add`, the sums start at 0.
template <bool kTransposeB = false>
__device__ void multiply(float (&sums)[64], Descriptor a, Descriptor b, bool add) {
  asm volatile(WHELP_WGMMA("%66", "m64n128k16.f32.bf16.bf16 {" WHELP_FIRST_64 "}, %64, %65, add, 1, 1, 0, %67")
               : WHELP_64("+f") : "l"(a.bits), "l"(b.bits), "r"(int{add}), "n"(int{kTransposeB}));
}

/// In bf16, for n of 256.
template <bool kTransposeA, bool kTransposeB>
__device__ void multiply(float (&sums)[128], Descriptor a, Descriptor b, bool add) {
  asm volatile(WHELP_WGMMA("%130", "m64n256k16.f32.bf16.bf16 {" WHELP_FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, "
                           "%71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, "
                           "%89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, "
                           "%105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, "
                           "%119, %120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, add, 1, 1, %131, %132")
               : WHELP_64("+f"), WHELP_32("+f", 64), WHELP_32("+f", 96)
               : "l"(a.bits), "l"(b.bits), "r"(int{add}), "n"(int{kTransposeA}), "n"(int{kTransposeB}));
}

/// In bf16 or f16, for n of 64.
template <typename T>
__device__ void multiply(float (&sums)[32], Descriptor a, Descriptor b, bool add) {
#define WHELP_FROM_SHARED(TYPES)                                                                      \
  asm volatile(WHELP_WGMMA("%34", "m64n64k16.f32." TYPES " {" WHELP_FIRST_32 "}, %32, %33, add, 1, 1, 0, 0") \
               : WHELP_32("+f", 0) : "l"(a.bits), "l"(b.bits), "r"(int{add}))
  if constexpr (std::is_same_v<T, bf16>) WHELP_FROM_SHARED("bf16.bf16");
  if constexpr (std::is_same_v<T, f16>) WHELP_FROM_SHARED("f16.f16");
#undef WHELP_FROM_SHARED
}

/// For n of 64 or 128, with `a` in registers, laid out as sixteen columns of sums are.
template <bool kTransposeB = false, typename T = bf16, int N>
__device__ void multiply(float (&sums)[N], const Fragments& a, Descriptor b, bool add) {
  static_assert(N == 32 || N == 64);
#define WHELP_SIDES "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits), "r"(int{add}), "n"(int{kTransposeB})
#define WHELP_NARROW(TYPES)                                                                                   \
  asm volatile(WHELP_WGMMA("%37", "m64n64k16.f32." TYPES " {" WHELP_FIRST_32 "}, {%32, %33, %34, %35}, %36, " \
                                  "add, 1, 1, %38") : WHELP_32("+f", 0) : WHELP_SIDES)
#define WHELP_WIDE(TYPES)                                                                                      \
  asm volatile(WHELP_WGMMA("%69", "m64n128k16.f32." TYPES " {" WHELP_FIRST_64 "}, {%64, %65, %66, %67}, %68, " \
                                  "add, 1, 1, %70") : WHELP_64("+f") : WHELP_SIDES)
  if constexpr (N == 32 && std::is_same_v<T, bf16>) WHELP_NARROW("bf16.bf16");
  if constexpr (N == 32 && std::is_same_v<T, f16>) WHELP_NARROW("f16.f16");
  if constexpr (N == 64 && std::is_same_v<T, bf16>) WHELP_WIDE("bf16.bf16");
  if constexpr (N == 64 && std::is_same_v<T, f16>) WHELP_WIDE("f16.f16");
#undef WHELP_WIDE
#undef WHELP_NARROW
#undef WHELP_SIDES
}

/// Of one-byte codes, for n of 128: A is int8_t, e4m3 or e5m2, and b is int8 or e4m3. For integers, the
/// registers hold the bits of i32 sums, so that one set of them serves MMAs of both kinds.
template <typename A>
__device__ void multiply_codes(float (&sums)[64], Descriptor a, Descriptor b, bool add) {
  static_assert(std::is_same_v<A, int8_t> || std::is_same_v<A, e4m3> || std::is_same_v<A, e5m2>);
#define WHELP_CODES(TYPES, SIGNS)                                                                \
  asm volatile(WHELP_WGMMA("%66", "m64n128k32." TYPES " {" WHELP_FIRST_64 "}, %64, %65, add" SIGNS) \
               : WHELP_64("+f") : "l"(a.bits), "l"(b.bits), "r"(int{add}))
#define WHELP_BITS(SUM) "+r"(reinterpret_cast<int32_t&>(SUM))
  if constexpr (std::is_same_v<A, e4m3>) WHELP_CODES("f32.e4m3.e4m3", ", 1, 1");
  if constexpr (std::is_same_v<A, e5m2>) WHELP_CODES("f32.e5m2.e4m3", ", 1, 1");
  if constexpr (std::is_same_v<A, int8_t>) {
    asm volatile(WHELP_WGMMA("%66", "m64n128k32.s32.s8.s8 {" WHELP_FIRST_64 "}, %64, %65, add")
                 : WHELP_64(WHELP_BITS) : "l"(a.bits), "l"(b.bits), "r"(int{add}));
  }
#undef WHELP_BITS
#undef WHELP_CODES
}
// clang-format on

#undef WHELP_WGMMA
#undef WHELP_FIRST_64
#undef WHELP_FIRST_32
#undef WHELP_64
#undef WHELP_32
#undef WHELP_8

}  // namespace whelp::cuda::hopper
