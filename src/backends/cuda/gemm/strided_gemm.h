#pragma once

#include <array>

#include "backends/cuda/runtime/kernels.h"

namespace whelp::cuda {

/// GEMMs of matrices that lie inside larger tensors, one for each place in a grid such as sequences x heads.
struct StridedGemm {
  struct View {
    Operand tensor;
    int64_t rows, columns;
    /// In elements: from row to row, and along each axis of the grid.
    int64_t row_stride;
    std::array<int64_t, 2> grid_strides;
    /// Of the first matrix in the tensor.
    int64_t offset = 0;
  };

  op::Matmul layout;
  std::array<int64_t, 2> grid;
  /// The result is added to if its tensor says so.
  View a, b, result;
  float factor = 1;
};

/// `workspace` has Cublas::kWorkspaceBytes.
Launch compile(Context& context, const StridedGemm& gemm, Address workspace);

}  // namespace whelp::cuda
