#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "api/tensor/storage.h"

namespace whelp {

/// The memory of other libraries that a device has wrapped. The same address, type and shape give the same Storage
/// again, by which ProgramCache finds its programs. Nothing here touches the memory, so it may be long gone.
class ForeignMemory {
 public:
  explicit ForeignMemory(Device& device) : device_(&device) {}

  std::shared_ptr<const Storage> wrap(const TensorType& type, void* memory);

  /// If there are too many, forgets those that nothing holds and that were not wrapped lately, and gives true.
  bool trim();

 private:
  struct Entry {
    std::shared_ptr<const Storage> storage;
    int64_t last_use = 0;
  };
  static constexpr int64_t kRecentUses = 16384;

  Device* device_;
  std::map<std::tuple<uintptr_t, DType, Shape>, Entry> entries_;
  int64_t uses_ = 0;
  int64_t new_entries_ = 0;
};

}  // namespace whelp
