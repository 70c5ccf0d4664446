#include "api/tensor_call.h"

#include <fmt/ranges.h>

#include <algorithm>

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
  if (const auto [first, is_new] = names_.emplace(storage.get(), name); !is_new) {
    refuse("{}: {} and {} are the same tensor: give each one once", function_, first->second, name);
  }
  arguments_.push_back(storage);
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
