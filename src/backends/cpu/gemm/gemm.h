#pragma once

#include <optional>

#include "backends/cpu/gemm/local_gemm.h"

// The ways to multiply, among which matmul.cpp chooses.

namespace whelp::cpu {

/// The GEMM in an instruction: of inputs 0 and 1, plus input 2 if it is `biased`, into the output `result`.
struct Gemm : op::Matmul, MatmulSizes {
  bool biased;
  int result;
};

/// For a few rows of an `a` that is not transposed: the first if b is transposed, else the second.
Kernel gemv_kernel(const Gemm& gemm, const Instruction& plan, Machine machine);
Kernel skinny_gemm(const Gemm& gemm, const Instruction& plan, Machine machine);

/// In the operands' own types, on oneDNN's threads. Nothing if oneDNN cannot, or only with its reference code.
std::optional<Kernel> onednn_gemm(const Gemm& gemm, const Instruction& plan, int threads);

/// c = a · b, or c += a · b, on this thread. False if oneDNN had no memory to pack the operands in.
[[nodiscard]] bool sgemm(const op::Matmul& layout, Floats a, Floats b, Floats c, int64_t m, int64_t n, int64_t k,
                         bool accumulate);

/// On this thread, in the operands' own types. oneDNN compiles code for each size, and keeps about a thousand of those.
/// False if it cannot, or only with its reference code.
[[nodiscard]] bool onednn_local_gemm(const ViewGemm& gemm);

}  // namespace whelp::cpu
