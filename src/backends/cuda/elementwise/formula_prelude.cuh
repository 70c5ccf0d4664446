// NVRTC gets this text before each generated kernel, so it includes nothing. Those kernels are bound by memory: a
// thread loads 16 bytes of each operand, computes in registers, and stores 16 bytes.

struct f32 {
  float number;
  __device__ float get() const { return number; }
  __device__ void set(float x) { number = x; }
};

struct bf16 {
  unsigned short bits;
  __device__ float get() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ void set(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};

struct f16 {
  unsigned short bits;
  __device__ float get() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  __device__ void set(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};

template <typename T, int N>
union Vector {
  T at[N];
  uint4 words[(sizeof(T) * N + 15) / 16];
};

template <int N, typename T>
__device__ Vector<T, N> load(const T* from) {
  Vector<T, N> v;
  if (N == 1) v.at[0] = *from;
  for (int i = 0; i < sizeof(T) * N / 16; ++i) v.words[i] = ((const uint4*)from)[i];
  return v;
}

template <int N, typename T>
__device__ void store(T* to, const Vector<T, N>& v) {
  if (N == 1) *to = v.at[0];
  for (int i = 0; i < sizeof(T) * N / 16; ++i) ((uint4*)to)[i] = v.words[i];
}
