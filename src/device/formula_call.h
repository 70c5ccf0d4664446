#pragma once

#include <vector>

#include "device/instruction.h"

namespace whelp {

/// One formula of an op::Elementwise instruction, with where its reads and writes are.
struct FormulaCall {
  /// The element for a row and a column is `first + row · row_stride + column`, without the column if `is_splat`.
  struct Access {
    /// Among the instruction's inputs or its outputs.
    int operand;
    DType dtype;
    int64_t first;
    int64_t row_stride;
    bool is_splat;
  };

  FormulaCall(const Formula& formula, const Instruction& call);

  /// Whether it can go along its rows so many elements at a time, with every access aligned.
  [[nodiscard]] bool moves_in_vectors_of(int64_t elements) const;

  /// Nothing is sliced or broadcast. It then counts as one long row.
  bool is_flat = true;
  int64_t rows;
  int64_t columns;
  std::vector<Access> reads;
  std::vector<Access> writes;
};

}  // namespace whelp
