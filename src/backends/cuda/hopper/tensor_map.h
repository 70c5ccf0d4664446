#pragma once

#include <cuda.h>

#include <array>

#include "backends/cuda/runtime/resources.h"

namespace whelp::cuda::hopper {

/// TMA moves boxes whose rows have this many bytes. In shared memory, a row's 16-byte chunks are swizzled
/// by the row's number, so that eight rows never share a bank.
constexpr int kRowBytes = 128;

/// A grid of row-major matrices in device memory, such as one for each head and sequence. Strides count elements, and
/// make whole 16-byte chunks.
struct MatrixGrid {
  struct Axis {
    int64_t size = 1;
    int64_t stride = 0;
  };

  void* start;
  DType dtype;
  int64_t columns;
  Axis rows, heads, sequences;
};

/// For boxes of `box_rows` rows. What lies outside a matrix is read as zeros, and is not written.
CUtensorMap tensor_map(const MatrixGrid& grid, int box_rows);

}  // namespace whelp::cuda::hopper
