#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <string>

#include "backends/cuda/runtime/kernels.h"
#include "core/arithmetic.h"
#include "whelp/error.h"

// What all kernels are written with. They move N elements at a time, and compute in f32.

namespace whelp::cuda {

using bf16 = __nv_bfloat16;
using f16 = __half;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

/// N elements as they are stored, so that they move in accesses of up to 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T elements[N];

  __device__ T& operator[](int i) { return elements[i]; }
  __device__ const T& operator[](int i) const { return elements[i]; }
};

template <int N>
using Floats = Vector<float, N>;

template <typename To, typename From, int N>
__device__ Vector<To, N> cast(const Vector<From, N>& from) {
  Vector<To, N> to;
  if constexpr (std::is_same_v<To, bf16> && std::is_same_v<From, float> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      reinterpret_cast<__nv_bfloat162&>(to[i]) = __floats2bfloat162_rn(from[i], from[i + 1]);
    }
  } else if constexpr (std::is_same_v<To, f16> && std::is_same_v<From, float> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) reinterpret_cast<__half2&>(to[i]) = __floats2half2_rn(from[i], from[i + 1]);
  } else if constexpr (sizeof(From) == 2 && std::is_same_v<To, double>) {
    to = cast<double>(cast<float>(from));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = static_cast<To>(from[i]);
  }
  return to;
}

/// The type in which a Vector moves. Copied as a struct, it would go element by element.
template <size_t kBytes>
using Word = std::conditional_t<
    kBytes >= 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <typename T, int N>
__device__ void copy_words(void* target, const void* source) {
  using W = Word<sizeof(T) * N>;
#pragma unroll
  for (size_t i = 0; i < sizeof(T) * N / sizeof(W); ++i) static_cast<W*>(target)[i] = static_cast<const W*>(source)[i];
}

template <int N, typename T>
__device__ Vector<T, N> fetch(const T* source) {
  Vector<T, N> vector;
  copy_words<T, N>(&vector, source);
  return vector;
}

template <int N, typename T>
__device__ Floats<N> load(const T* source) {
  return cast<float>(fetch<N>(source));
}

/// Returns what was stored, as it was rounded.
template <typename T, typename From, int N>
__device__ Floats<N> store(T* target, const Vector<From, N>& values) {
  const Vector<T, N> rounded = cast<T>(values);
  copy_words<T, N>(target, &rounded);
  return cast<float>(rounded);
}

template <int N>
__device__ Floats<N> filled(float value) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = value;
  return result;
}

template <int N>
__device__ Floats<N>& operator+=(Floats<N>& sum, const Floats<N>& term) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += term[i];
  return sum;
}

/// e^x in two instructions, to about 2^-22. Results below 2^-126 become 0.
__device__ inline float exp_of(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.4426950409F));
  return result;
}

/// The hardware's, in one instruction and to about 2^-11.
__device__ inline float quick_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Of a position times an entry of core/rotation.h's table. A sign of −1 rotates back.
__device__ inline float2 cosine_and_sine(uint64_t turns_per_position, int32_t position, float sign) {
  const auto turns = static_cast<int32_t>(turns_per_position * static_cast<uint32_t>(position) >> 32);
  const float angle = sign * static_cast<float>(turns) * (3.14159265359F * 0x1p-31F);
  return {__cosf(angle), __sinf(angle)};
}

/// Every lane of an aligned group of kLanes, kStride apart, gets the group's result.
template <int kLanes = kWarp, int kStride = 1, typename T>
__device__ T lanes_sum(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step * kStride);
  return value;
}

template <int kLanes = kWarp, int kStride = 1>
__device__ float lanes_max(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step * kStride));
  return value;
}

/// For a one-dimensional block of whole warps, in a fixed order. Every thread gets the sum. A second call needs a
/// barrier before it.
template <typename T>
__device__ T block_sum(T value) {
  __shared__ T of_warps[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = lanes_sum(value);
  if (lane == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lanes_sum(lane < blockDim.x / kWarp ? of_warps[lane] : T{0});
}

__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// A use of dropout, as a kernel's argument.
struct Mask {
  DropoutSite site;
  const DropoutKey* key = nullptr;

  template <int N>
  __device__ Floats<N> apply(Floats<N> values, int64_t token, int column) const {
    const DropoutRow row = site.row(*key, token);
    const float scale = site.scale();
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= row.keeps(column + i) ? scale : 0;
    return values;
  }
};

struct Geometry {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
};

/// One thread for each of `count` things.
inline Geometry threads_for(int64_t count) {
  constexpr int kThreads = 256;
  return {static_cast<unsigned>(ceil_div(count, kThreads)), kThreads};
}

/// It never lowers a kernel's limit, since one CUDA graph may have launches of several sizes.
template <typename... Parameters>
void reserve_shared_memory(void (*kernel)(Parameters...), const Geometry& geometry) {
  if (geometry.shared_bytes == 0) return;
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, kernel), "describing a kernel");
  if (geometry.shared_bytes <= compiled.maxDynamicSharedSizeBytes) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, geometry.shared_bytes),
        "reserving shared memory");
}

template <typename... Parameters, typename... Arguments>
Launch launcher(void (*kernel)(Parameters...), const Geometry& geometry, Arguments... arguments) {
  return [=](cudaStream_t stream) {
    reserve_shared_memory(kernel, geometry);
    kernel<<<geometry.blocks, geometry.threads, geometry.shared_bytes, stream>>>(arguments...);
    check(cudaGetLastError(), "launching a kernel");
  };
}

/// Calls `make<T>()` with the C++ type of a float operand.
template <typename Make>
Launch with_type(DType dtype, Make make) {
  if (dtype == DType::bf16) return make.template operator()<bf16>();
  if (dtype == DType::f16) return make.template operator()<f16>();
  if (dtype == DType::f32) return make.template operator()<float>();
  throw Error("device cuda does not compute in " + std::string(format_as(dtype)));
}

constexpr int vector_length(int64_t row_length) { return row_length % 8 == 0 ? 8 : 1; }

/// Calls `make<T, N>()`, with the N elements at a time that rows of this length allow.
template <typename Make>
Launch with_vectors(DType dtype, int64_t row_length, Make make) {
  return with_type(dtype, [&]<typename T>() {
    return vector_length(row_length) == 8 ? make.template operator()<T, 8>() : make.template operator()<T, 1>();
  });
}

}  // namespace whelp::cuda
