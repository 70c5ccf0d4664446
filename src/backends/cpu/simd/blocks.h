#pragma once

#include "backends/cpu/simd/panels.h"
#include "core/arithmetic.h"

// The SIMD code for matrices of blocks; see core/blocks.h.

namespace whelp::cpu {

/// A corner of a matrix of blocks. Nothing outside its blocks is read.
struct BlockView {
  /// The column must be the first of a block.
  [[nodiscard]] BlockView from(int64_t row, int64_t column = 0) const {
    return {data + row * row_bytes + bytes_of(dtype, column), row_bytes, dtype};
  }

  const std::byte* data;
  int64_t row_bytes;
  DType dtype;
};

/// Rows rounded to 8 bits for one type of blocks, with a scale for each group of its weights. Zeros fill the last
/// vector of its codes.
class RoundedRows {
 public:
  /// The extra line keeps rows out of each other's sets in the cache.
  static constexpr int64_t row_bytes(int64_t k) { return round_up(k, kUnit) / 4 * 7 + 64; }

  RoundedRows(std::byte* data, int64_t k) : data_(data), stride_(row_bytes(k)), quarter_(round_up(k, kUnit) / 4) {}

  [[nodiscard]] RoundedRows from(int64_t row) const {
    RoundedRows rest = *this;
    rest.data_ += row * stride_;
    return rest;
  }

  [[nodiscard]] int8_t* codes() const { return reinterpret_cast<int8_t*>(data_); }
  [[nodiscard]] float* scales() const { return reinterpret_cast<float*>(data_ + 4 * quarter_); }
  /// Of each group's rounded values.
  [[nodiscard]] float* sums() const { return reinterpret_cast<float*>(data_ + 5 * quarter_); }
  /// What a group's dot product starts from, to make up for the weights' codes being unsigned.
  [[nodiscard]] int32_t* corrections() const { return reinterpret_cast<int32_t*>(data_ + 6 * quarter_); }

 private:
  /// So many columns give each array whole vectors.
  static constexpr int64_t kUnit = 256;

  std::byte* data_;
  int64_t stride_, quarter_;
};

/// sums [m, n] = a [m, k] · bᵀ. A row of the sums has room for a multiple of kWidestPanel.
struct RoundedGemm {
  RoundedRows a;
  BlockView b;
  Floats sums;
  int64_t m, n, k;
};

struct BlockRoutines {
  /// The first `count` weights of the first row.
  using Dequantize = void (*)(BlockView blocks, void* weights, int64_t count);

  Dequantize to_f32, to_bf16;
  /// Into the first row. A NaN or an infinity stays one, in its group's scale.
  void (*round)(const float* x, int64_t k, DType blocks, RoundedRows rounded);
  void (*multiply)(const RoundedGemm& gemm);

  [[nodiscard]] Dequantize to(DType dtype) const { return dtype == DType::bf16 ? to_bf16 : to_f32; }
};

const BlockRoutines& choose_block_routines(Vectors vectors);

}  // namespace whelp::cpu
