#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/tensor_type.h"

namespace whelp {

struct HostTensor;

/// A tensor whose bytes belong to another, or to a mapped file. They need not be aligned.
struct TensorView {
  TensorType type;
  std::span<const std::byte> bytes;

  /// `count` of them as a vector. Both numbers are whole blocks.
  [[nodiscard]] TensorView elements(int64_t first, int64_t count) const;
  /// `count` of them as a matrix.
  [[nodiscard]] TensorView rows(int64_t first, int64_t count) const;
  /// A copy. Blocks are dequantized; nothing is rounded into blocks here.
  [[nodiscard]] HostTensor to(DType dtype) const;
};

/// A tensor in the host's memory, on its way between a file and a device.
struct HostTensor {
  TensorType type;
  std::vector<std::byte> bytes;

  static HostTensor zeros(TensorType type);
  static HostTensor from(TensorType type, std::span<const double> values);

  operator TensorView() const { return {type, bytes}; }  // NOLINT(google-explicit-constructor)

  [[nodiscard]] HostTensor to(DType dtype) const { return TensorView(*this).to(dtype); }
  [[nodiscard]] std::vector<double> values() const;

  /// The elements as they are stored. T must be the C++ type of `type.dtype`.
  template <typename T>
  [[nodiscard]] std::span<T> as() {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
  template <typename T>
  [[nodiscard]] std::span<const T> as() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

/// Converts `count` elements, rounding to nearest. The target is aligned for its type. Only the source may be blocks.
void convert(const void* source, DType source_type, void* target, DType target_type, int64_t count);

}  // namespace whelp
