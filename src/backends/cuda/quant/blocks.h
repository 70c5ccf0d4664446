#pragma once

#include "backends/cuda/runtime/kernels.h"

namespace whelp::cuda {

/// A matrix of GGUF's blocks, as a kernel's argument. quant/blocks.cuh reads it.
struct BlockMatrix {
  BlockMatrix() = default;
  explicit BlockMatrix(const Operand& matrix)
      : start(pointer(matrix)), type(matrix.dtype), row_bytes(static_cast<int>(matrix.row_bytes())) {}

  [[nodiscard]] constexpr const std::byte* row(int64_t number) const { return start + number * row_bytes; }

  const std::byte* start = nullptr;
  DType type = DType::f32;
  int row_bytes = 0;
};

/// Fills `result` with the weights of as many rows as it has.
Launch dequantize_rows(const BlockMatrix& matrix, int64_t first_row, const Operand& result);

/// op::Embedding, for a table of blocks.
Launch look_up_blocks(const Operand& table, const Operand& ids, const Operand& y);

/// op::FusedGemv, for a matrix of blocks. It takes any number of rows.
Launch gemv_on_blocks(const Context& context, const op::FusedGemv& fused, const Instruction& call);

}  // namespace whelp::cuda
