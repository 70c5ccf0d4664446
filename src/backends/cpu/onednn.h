#pragma once

#include <optional>

#include "backends/cpu/kernels.h"

// All calls of oneDNN's products.

namespace whelp::cpu {

/// c = a · b, or c += a · b, on this thread. False if oneDNN had no memory to pack the operands in.
[[nodiscard]] bool sgemm(const op::Matmul& product, Floats a, Floats b, Floats c, int64_t m, int64_t n, int64_t k,
                         bool accumulate);

/// A whole product in the operands' own types, on oneDNN's threads: inputs 0 and 1 and the bias, if there is one, into
/// the output `result`. Nothing if all that oneDNN has for it here is its reference code.
std::optional<Kernel> native_product(const op::Matmul& product, bool biased, int result, const Instruction& plan,
                                     int threads);

}  // namespace whelp::cpu
