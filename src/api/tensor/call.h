#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/tensor/internals.h"

namespace whelp {

/// One call of a function on a library user's tensors. It takes the arguments in turn, refusing bad ones by name.
class TensorCall {
 public:
  explicit TensorCall(std::string_view function) : function_(function) {}

  /// Refuses an empty handle, another type, and another device than the first's. Gives the tensor's type.
  const TensorType& check(const Tensor& tensor, const std::string& name, std::initializer_list<DType> types);
  /// Checks it, and refuses a tensor that is already there or overlaps one that is.
  void add(const Tensor& tensor, const std::string& name, std::initializer_list<DType> types);
  /// Likewise, for a tensor of the shape [1] or [].
  void add_number(const Tensor& tensor, const std::string& name, DType type);
  /// Adds a checked tensor that is only read, and so may come twice. The graph sees it as `view`. Gives its index.
  size_t add_view(const Tensor& tensor, const TensorType& view);
  /// Takes an argument's place, with an absent value.
  void skip() { arguments_.emplace_back(); }

  /// The results' types as the caller sees them, if the graph has the same bytes in others.
  void view_results(std::vector<TensorType> types) { views_.results = std::move(types); }

  [[nodiscard]] std::string_view function() const { return function_; }
  /// The first tensor's.
  [[nodiscard]] const DeviceHandle& device() const { return device_.value(); }
  [[nodiscard]] const Storages& arguments() const { return arguments_; }

  /// Queues the function and gives its results. `options` must spell out all that `build` depends on besides the
  /// arguments. `inputs` are the graph's, each f32 [1]: numbers that can change without a new program.
  std::vector<Tensor> run(const std::string& options, const GraphBuilder& build,
                          const std::map<std::string, float>& inputs = {}) const;

 private:
  void refuse_overlap(const Storage& storage);

  std::string_view function_;
  std::optional<DeviceHandle> device_;
  Storages arguments_;
  Views views_;
  std::map<const Storage*, std::string> names_;
  /// Those of `names_` that are in another library's memory, by address.
  std::map<uintptr_t, const Storage*> foreign_;
};

}  // namespace whelp
