#pragma once

#include <cublasLt.h>

#include <string>
#include <vector>

#include "backends/cuda/runtime/resources.h"

namespace whelp::cuda {

/// A batch of row-major matrices in a tensor. Strides count elements.
struct Matrices : Operand {
  /// The whole tensor, which is a batch if it has three dimensions.
  Matrices(const Operand& tensor)  // NOLINT(google-explicit-constructor)
      : Operand(tensor),
        count(shape.size() == 3 ? shape[0] : 1),
        height(rows() / count),
        width(columns()),
        row_stride(width),
        batch_stride(height * width) {}

  int64_t count, height, width, row_stride, batch_stride;
  /// See Gemm::repeats.
  int64_t repeat_stride = 0;
  /// Of the first matrix in the tensor.
  int64_t offset = 0;
};

/// result = epilogue(factor · a · b + addend_factor · addend + bias)
struct Gemm {
  enum class Epilogue : uint8_t { none, gelu, gelu_grad };

  op::Matmul layout;
  Matrices a, b;
  Operand bias;
  Matrices result;
  /// Launches, each a repeat_stride further into a, b and the result.
  int64_t repeats = 1;
  Epilogue epilogue = Epilogue::none;
  /// GELU's argument: `gelu` writes it if it is present, and `gelu_grad` reads it.
  Operand gelu_input;
  float factor = 1;
  /// Absent where the result accumulates: then it is its own addend.
  Operand addend;
  float addend_factor = 1;
  /// The op::Fp8Scalings of operands in fp8.
  Operand a_scaling, b_scaling;
  /// Cublas::kWorkspaceBytes of it.
  Address workspace;
};

class Cublas {
 public:
  /// What NVIDIA recommends for Hopper.
  static constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

  Cublas();
  static std::string version();

  /// Up to `count` ways to compute a GEMM, in the order of the library's guess. There may be none for an epilogue.
  [[nodiscard]] std::vector<Launch> algorithms(const Gemm& gemm, int count) const;

 private:
  Owner<cublasLtHandle_t, cublasLtDestroy> handle_;
};

}  // namespace whelp::cuda
