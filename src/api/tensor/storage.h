#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/device.h"

namespace whelp {

/// The memory of a library user's tensor. It must not outlive its device.
struct Storage {
  /// As the user sees it.
  TensorType type;
  /// As a graph sees it: see shape_in_graphs. It has no pieces if there are no elements.
  DeviceTensor placed;
  std::vector<std::shared_ptr<Buffer>> buffers;
  /// Of memory that belongs to another library; else 0.
  uintptr_t foreign_address = 0;
};

/// Mostly the shape itself. A tensor that must lie in pieces, but whose rows are too long to cut between, is a vector.
/// A weight and its 16-bit copy always agree in this.
Shape shape_in_graphs(const TensorType& type, const DeviceInfo& device);

/// Zeros, side by side and cut into pieces as variables are.
std::vector<std::shared_ptr<const Storage>> allocate_storage(Device& device, std::span<const TensorType> types);

}  // namespace whelp
