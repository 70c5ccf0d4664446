#include <algorithm>

#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/quant/codes.cuh"

// Integer GEMMs on the tensor cores. With a short sum, as in BDH's projections, it is bound by writing the result,
// so the scales are applied in registers: cuBLASLt would write i32, and a second pass would read it again.
//
// A block computes 128 x 128, and each of its eight warps 64 x 32. Slices of 128 codes arrive by asynchronous copies,
// some stages ahead.

namespace whelp::cuda {
namespace {

constexpr int kTile = 128;
constexpr int kSlice = 128;
constexpr int kStages = 3;
constexpr int kThreads = 256;
constexpr int kStageBytes = 2 * kTile * kSlice;
constexpr int kExactSlices = op::IntegerMatmul::kExactTerms / kSlice;

struct Arguments {
  const int8_t* a;
  const int8_t* b;
  RowScales a_scales, b_scales;
  void* result;
  DType dtype;
  int64_t tokens, k;
  int heads, n;
  /// Rows of `a` for each token: 1, or the heads.
  int a_rows;
};

/// Rows are 128 bytes, and their 16-byte chunks are permuted so that eight rows never share a bank.
__device__ uint32_t swizzled(int row, int byte) { return row * kSlice + (byte ^ (row % 8 * 16)); }

/// The tensor cores give a thread two columns of each of four tiles. With b's rows in this order, those are eight
/// neighbours, which it can store at once.
__device__ int b_row_at(int row) { return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2; }

/// Writes zeros if it is not `inside`.
template <int kBytes>
__device__ void copy_async(uint32_t target, const int8_t* source, bool inside) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(inside ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(inside ? 4 : 0));
  }
}

__device__ uint4 load_fragments(uint32_t address) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(address));
  return r;
}

/// sums += a [16, 32] · b [8, 32]ᵀ
template <bool kUnsigned>
__device__ void multiply(int (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define WHELP_MMA(TYPES)                                           \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPES               \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
      "{%0, %1, %2, %3};"                                          \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kUnsigned) {  // NOLINT(bugprone-branch-clone): it does not compare the instructions' text
    WHELP_MMA("u8.s8");
  } else {
    WHELP_MMA("s8.s8");
  }
#undef WHELP_MMA
}

/// A warp's share of one slice.
template <bool kUnsigned>
__device__ void multiply_slice(int (&sums)[4][4][4], uint32_t a_tile, uint32_t b_tile) {
  constexpr uint32_t kAdd128 = kUnsigned ? 0x80808080 : 0;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int byte = 0; byte < kSlice; byte += 32) {
    uint4 b[2];
#pragma unroll
    for (int j = 0; j < 2; ++j)
      b[j] = load_fragments(b_tile + swizzled(16 * j + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint4 a = load_fragments(a_tile + swizzled(16 * i + lane % 16, byte + lane / 16 * 16));
      a = {a.x ^ kAdd128, a.y ^ kAdd128, a.z ^ kAdd128, a.w ^ kAdd128};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        multiply<kUnsigned>(sums[i][2 * j], a, b[j].x, b[j].y);
        multiply<kUnsigned>(sums[i][2 * j + 1], a, b[j].z, b[j].w);
      }
    }
  }
}

template <typename T, typename From>
__device__ void store_run(void* result, int64_t at, const Vector<From, 8>& values, int count, bool aligned) {
  T* target = static_cast<T*>(result) + at;
  if (aligned) {
    store(target, values);
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) target[i] = static_cast<T>(values[i]);
  }
}

/// Without kGeneral, rows are whole 16-byte chunks and no sum can overflow.
template <bool kUnsigned, bool kGeneral>
__global__ __launch_bounds__(kThreads, kGeneral ? 1 : 2) void integer_gemm_kernel(const Arguments p) {
  constexpr int kCopyBytes = kGeneral ? 4 : 16;
  constexpr int kCopiesPerRow = kSlice / kCopyBytes;
  extern __shared__ uint4 shared_words[];  // NOLINT(*-non-const-global-variables): each block has its own
  const auto stages = static_cast<uint32_t>(__cvta_generic_to_shared(shared_words));
  const unsigned tiles_per_head = (p.n + kTile - 1) / kTile;
  const int first_n = static_cast<int>(blockIdx.x % tiles_per_head) * kTile;
  const auto head = static_cast<int>(blockIdx.x / tiles_per_head % p.heads);
  const int64_t first_token = int64_t{blockIdx.x / tiles_per_head / p.heads} * kTile;
  const auto a_row_of = [&](int64_t token) { return p.a_rows == 1 ? token : token * p.a_rows + head; };
  const auto slices = static_cast<int>((p.k + kSlice - 1) / kSlice);

  const auto request = [&](int slice) {
    const int byte = threadIdx.x % kCopiesPerRow * kCopyBytes;
    const int64_t column = int64_t{slice} * kSlice + byte;
    const uint32_t stage = stages + slice % kStages * kStageBytes;
#pragma unroll 4
    for (int pass = 0; pass < kTile * kCopiesPerRow / kThreads && slice < slices; ++pass) {
      const int row = pass * (kThreads / kCopiesPerRow) + threadIdx.x / kCopiesPerRow;
      const int n = first_n + b_row_at(row);
      const bool has_a = column < p.k && first_token + row < p.tokens;
      const bool has_b = column < p.k && n < p.n;
      copy_async<kCopyBytes>(stage + swizzled(row, byte),
                             p.a + (has_a ? a_row_of(first_token + row) * p.k + column : 0), has_a);
      copy_async<kCopyBytes>(stage + swizzled(kTile + row, byte),
                             p.b + (has_b ? (int64_t{head} * p.n + n) * p.k + column : 0), has_b);
    }
    asm volatile("cp.async.commit_group;");
  };

  const int warp_row = threadIdx.x / kWarp / 4 * 64;
  const int warp_column = threadIdx.x / kWarp % 4 * 32;
  int sums[4][4][4] = {};
  float earlier[4][4][4] = {};  // the parts of a sum that is too long for i32
  for (int slice = 0; slice < kStages - 1; ++slice) request(slice);
  for (int slice = 0; slice < slices; ++slice) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    request(slice + kStages - 1);
    if (kGeneral && slice > 0 && slice % kExactSlices == 0) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        int& sum = sums[i / 16][i / 4 % 4][i % 4];
        earlier[i / 16][i / 4 % 4][i % 4] += static_cast<float>(sum);
        sum = 0;
      }
    }
    const uint32_t stage = stages + slice % kStages * kStageBytes;
    multiply_slice<kUnsigned>(sums, stage + warp_row * kSlice, stage + (kTile + warp_column) * kSlice);
  }

  const int n = first_n + warp_column + threadIdx.x % 4 * 8;
  if (n >= p.n) return;
  const float b_scale = p.b_scales[head];
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const int64_t token = first_token + warp_row + 8 * r + threadIdx.x % kWarp / 4;
    if (token >= p.tokens) break;
    const float scale = p.a_scales[a_row_of(token)] * b_scale;
    Vector<int, 8> exact;
    Floats<8> scaled;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      exact[c] = sums[r / 2][c / 2][r % 2 * 2 + c % 2];
      scaled[c] = (kGeneral ? earlier[r / 2][c / 2][r % 2 * 2 + c % 2] + exact[c] : exact[c]) * scale;
    }
    const int64_t at = (token * p.heads + head) * p.n + n;
    const bool aligned = p.n % 8 == 0;
    switch (p.dtype) {
      case DType::bf16: store_run<bf16>(p.result, at, scaled, p.n - n, aligned); break;
      case DType::f16: store_run<f16>(p.result, at, scaled, p.n - n, aligned); break;
      case DType::f32: store_run<float>(p.result, at, scaled, p.n - n, aligned); break;
      default: store_run<int>(p.result, at, exact, p.n - n, aligned);
    }
  }
}

}  // namespace

Launch compile(Context& context, const op::IntegerMatmul& matmul, const Instruction& call) {
  if (context.is_hopper && hopper::suits(matmul, call)) return hopper::integer_matmul(matmul, call);
  using Op = op::IntegerMatmul;
  const Operand& a = call.inputs[Op::kA];
  const Operand& result = call.outputs[0];
  if (result.dtype == DType::f64) throw Error("device cuda does not compute in f64");
  const Arguments p{pointer<int8_t>(a),
                    pointer<int8_t>(call.inputs[Op::kB]),
                    {call.inputs[Op::kAScales], a.rows()},
                    {call.inputs[Op::kBScales], matmul.heads},
                    pointer(result),
                    result.dtype,
                    result.rows(),
                    a.columns(),
                    matmul.heads,
                    static_cast<int>(result.columns() / matmul.heads),
                    static_cast<int>(a.rows() / result.rows())};
  const bool general = p.k % 16 != 0 || p.k > Op::kExactTerms;
  const auto kernel = matmul.a_offset != 0
                          ? (general ? integer_gemm_kernel<true, true> : integer_gemm_kernel<true, false>)
                          : (general ? integer_gemm_kernel<false, true> : integer_gemm_kernel<false, false>);
  const int64_t blocks = ceil_div(p.tokens, kTile) * p.heads * ceil_div(p.n, kTile);
  const int64_t stages = std::min<int64_t>(ceil_div(p.k, kSlice), kStages);
  return launcher(kernel, {static_cast<unsigned>(blocks), kThreads, static_cast<int>(stages * kStageBytes)}, p);
}

}  // namespace whelp::cuda
