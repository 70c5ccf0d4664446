#include "api/tensor/foreign_memory.h"

#include <utility>

#include "core/error.h"

namespace whelp {
namespace {

Storage storage_over(Device& device, const TensorType& type, void* memory) {
  if (type.elements() == 0) return {type, {type}};
  const auto address = reinterpret_cast<uintptr_t>(memory);
  if (address == 0) refuse("its address is null");
  if (address % size_of(type.dtype) != 0) {
    refuse("its address must be a multiple of {} bytes: use a copy of it", size_of(type.dtype));
  }
  const std::shared_ptr<Buffer> buffer = device.wrap(memory, type.bytes());
  const TensorType seen{type.dtype, shape_in_graphs(type, device.info())};
  return {type, {seen, seen.bytes(), {Address{buffer.get(), 0}}}, {buffer}, address};
}

}  // namespace

std::shared_ptr<const Storage> ForeignMemory::wrap(const TensorType& type, void* memory) {
  std::tuple key{reinterpret_cast<uintptr_t>(memory), type.dtype, type.shape};
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    auto storage = std::make_shared<const Storage>(storage_over(*device_, type, memory));
    found = entries_.emplace(std::move(key), Entry{std::move(storage)}).first;
    ++new_entries_;
  }
  found->second.last_use = ++uses_;
  return found->second.storage;
}

bool ForeignMemory::trim() {
  if (new_entries_ < kRecentUses) return false;
  new_entries_ = 0;
  std::erase_if(entries_, [&](const auto& item) {
    return item.second.storage.use_count() == 1 && uses_ - item.second.last_use > kRecentUses;
  });
  return true;
}

}  // namespace whelp
