#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/tensor_type.h"

namespace whelp {

/// A tensor in the host's memory, on its way between a file and a device.
struct HostTensor {
  TensorType type;
  std::vector<std::byte> bytes;

  static HostTensor zeros(TensorType type);
  static HostTensor from(TensorType type, std::span<const double> values);

  [[nodiscard]] HostTensor to(DType dtype) const;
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

/// Converts `count` elements, rounding to nearest. Both arrays are aligned for their types.
void convert(const void* source, DType source_type, void* target, DType target_type, int64_t count);

}  // namespace whelp
