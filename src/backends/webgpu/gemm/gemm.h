#pragma once

#include "backends/webgpu/runtime/boxes.h"

// Every GEMM of floats, on shaders/matmul.wgsl.

namespace whelp::webgpu {

/// A matrix for each sequence and head, somewhere in a tensor. All of it counts elements.
struct Matrices {
  const Operand& tensor;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = tensor ? tensor.columns() : 0;
  int64_t start = 0;
};

/// result = epilogue(factor · a · b + addend_factor · addend + bias)
struct Gemm {
  /// Work that can be left out; as in the shader.
  enum class Triangle : uint8_t {
    none,
    lower_result,  // what the result holds above its diagonal does not matter
    lower_a,       // a is 0 above its diagonal
    upper_a,       // a, once transposed as the layout says, is 0 below its diagonal
  };

  Box box;
  op::Matmul layout;
  Matrices a, b, result;
  Triangle triangle = Triangle::none;
  /// Even if the result's tensor does not ask for it.
  bool accumulate = false;
  /// The operands are whole tensors, and the scratch is free.
  bool is_plain = false;
  Operand bias;
  /// Null, "GELU" or "GELU_GRAD".
  const char* epilogue = nullptr;
  /// These two lie as the result does.
  Operand gelu_input, addend;
  float factor = 1;
  float addend_factor = 1;
};

void multiply(Lowering& out, const Gemm& gemm);

/// Gives shaders/matmul_tile.wgsl its constants.
void use_tile(Kernel& kernel, Tile tile);

}  // namespace whelp::webgpu
