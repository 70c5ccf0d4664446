#pragma once

#include <algorithm>

#include "backends/cpu/runtime/parallel.h"
#include "backends/cpu/simd/simd.h"
#include "device/host_device.h"

// How kernels see their operands and their scratch.

namespace whelp::cpu {

/// Null for an absent operand.
template <typename T>
T* data(const Operand& operand) {
  return reinterpret_cast<T*>(host_pointer(operand.address()));
}

/// An operand of either storage type.
class Matrix {
 public:
  explicit Matrix(const Operand& operand)
      : data_(data<std::byte>(operand)), columns_(operand.columns()), element_bytes_(size_of(operand.dtype)) {}

  explicit operator bool() const { return data_ != nullptr; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] std::byte* element(int64_t index) const { return data_ + index * element_bytes_; }
  [[nodiscard]] std::byte* at(int64_t row, int64_t column = 0) const { return element(row * columns_ + column); }

  void zero(int64_t row, int64_t column, int64_t count) const {
    std::fill_n(at(row, column), count * element_bytes_, std::byte{0});
  }
  void copy(const std::byte* source, int64_t row, int64_t column, int64_t count) const {
    std::copy_n(source, count * element_bytes_, at(row, column));
  }

 private:
  std::byte* data_;
  int64_t columns_;
  int64_t element_bytes_;
};

/// The scale of a row of codes, among which the scales are shared out evenly. It is 1 if they are absent.
class RowScales {
 public:
  RowScales(const Operand& scales, int64_t rows)
      : scales_(data<float>(scales)), rows_each_(scales ? rows / scales.elements() : rows) {}

  float operator[](int64_t row) const { return scales_ == nullptr ? 1 : scales_[row / rows_each_]; }

 private:
  const float* scales_;
  int64_t rows_each_;
};

/// Lays out an instruction's scratch while its kernel is prepared.
class Scratch {
 public:
  /// An array for each part of a job.
  struct Arrays {
    int64_t offset = 0;
    int64_t stride = 0;

    template <typename T = float>
    [[nodiscard]] T* of(const Instruction& call, int part = 0) const {
      return reinterpret_cast<T*>(host_pointer(call.scratch) + offset + part * stride);
    }
  };

  template <typename T = float>
  Arrays reserve(int parts, int64_t count) {
    // Chips fetch cache lines in pairs.
    const Arrays arrays{bytes_, round_up(count * int64_t{sizeof(T)}, 128)};
    bytes_ += parts * arrays.stride;
    return arrays;
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

/// Sums over the rows of a matrix. Each part of a job adds up its own rows, and their sums are added in order.
class ColumnSums {
 public:
  ColumnSums(Scratch& scratch, int parts, int64_t columns)
      : partial_(scratch.reserve(parts, columns)), parts_(parts), columns_(columns) {}

  /// A part's sums for some columns, set to 0.
  [[nodiscard]] float* start(const Instruction& call, int part, Range columns) const {
    float* sums = partial_.of(call, part) + columns.begin;
    std::fill_n(sums, columns.size(), 0.F);
    return sums;
  }
  [[nodiscard]] float* start(const Instruction& call, int part) const { return start(call, part, {0, columns_}); }

  /// Does nothing for an absent output.
  void finish(const Instruction& call, const Routines& simd, const Operand& output) const {
    if (!output) return;
    if (!output.accumulate) std::fill_n(data<float>(output), columns_, 0.F);
    for (int part = 0; part < parts_; ++part) simd.f32.add_to(partial_.of(call, part), data<float>(output), columns_);
  }

 private:
  Scratch::Arrays partial_;
  int parts_;
  int64_t columns_;
};

}  // namespace whelp::cpu
