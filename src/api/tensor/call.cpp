#include "api/tensor/call.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>

#include "core/error.h"

namespace whelp {

const TensorType& TensorCall::check(const Tensor& tensor, const std::string& name, std::initializer_list<DType> types) {
  if (!tensor) refuse("{}: {} is an empty handle, and must be a tensor", function_, name);
  const auto& storage = Internals::of(tensor).storage;
  if (std::ranges::find(types, storage->type.dtype) == types.end()) {
    refuse("{}: {} is {}, and must be {}", function_, name, storage->type, fmt::join(types, " or "));
  }
  if (!device_) device_ = tensor.device();
  if (tensor.device() != *device_) {
    refuse("{}: {} is on another device ({}) than the tensors before it ({}): make them all with one DeviceHandle",
           function_, name, tensor.device().id(), device_->id());
  }
  return storage->type;
}

void TensorCall::add(const Tensor& tensor, const std::string& name, std::initializer_list<DType> types) {
  check(tensor, name, types);
  const auto& storage = Internals::of(tensor).storage;
  if (const auto [first, is_new] = names_.emplace(storage.get(), name); !is_new && tensor.elements() > 0) {
    refuse("{}: {} and {} are the same tensor: give each one once", function_, first->second, name);
  }
  if (storage->foreign_address != 0) refuse_overlap(*storage);
  arguments_.push_back(storage);
}

void TensorCall::refuse_overlap(const Storage& storage) {
  const auto check_order = [&](const Storage& lower, const Storage& upper) {
    if (lower.foreign_address + lower.type.bytes() <= upper.foreign_address) return;
    refuse("{}: {} and {} overlap in memory: give each its own", function_, names_.at(&lower), names_.at(&upper));
  };
  const auto next = foreign_.lower_bound(storage.foreign_address);
  if (next != foreign_.end()) check_order(storage, *next->second);
  if (next != foreign_.begin()) check_order(*std::prev(next)->second, storage);
  foreign_.emplace(storage.foreign_address, &storage);
}

void TensorCall::add_number(const Tensor& tensor, const std::string& name, DType type) {
  add(tensor, name, {type});
  if (const Storage& storage = *arguments_.back(); storage.placed.shape != Shape{1}) {
    refuse("{}: {} is {}, and must be {}[1]", function_, name, storage.type, type);
  }
}

size_t TensorCall::add_view(const Tensor& tensor, const TensorType& view) {
  views_.arguments[arguments_.size()] = view;
  arguments_.push_back(Internals::of(tensor).storage);
  return arguments_.size() - 1;
}

std::vector<Tensor> TensorCall::run(const std::string& options, const GraphBuilder& build,
                                    const std::map<std::string, float>& inputs) const {
  TensorProgram& program =
      Internals::of(device()).programs.find(fmt::format("{}({})", function_, options), arguments_, build, views_);
  for (const auto& [name, value] : inputs) program.executable().write_one(name, value);
  program.executable().run();
  std::vector<Tensor> results;
  for (const auto& storage : program.results()) results.push_back(Internals::tensor(device(), storage));
  return results;
}

}  // namespace whelp
