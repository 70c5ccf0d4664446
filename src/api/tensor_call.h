#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/internals.h"

namespace whelp {

/// One call of a function on a library user's tensors. It takes the arguments in turn, refusing bad ones by name.
class TensorCall {
 public:
  explicit TensorCall(std::string_view function) : function_(function) {}

  /// Refuses an empty handle, another type, another device than the first's, and a tensor that is already there.
  void add(const Tensor& tensor, const std::string& name, std::initializer_list<DType> types);
  /// Likewise, for a tensor of the shape [1] or [].
  void add_number(const Tensor& tensor, const std::string& name, DType type);
  /// Takes an argument's place, with an absent value.
  void skip() { arguments_.emplace_back(); }

  /// The first tensor's.
  [[nodiscard]] const DeviceHandle& device() const { return device_.value(); }
  [[nodiscard]] const Storages& arguments() const { return arguments_; }

  /// Queues the function and gives its results. `options` must spell out all that `build` depends on besides the
  /// arguments. `inputs` are the graph's, each f32 [1]: numbers that can change without a new program.
  std::vector<Tensor> run(const std::string& options, const GraphBuilder& build,
                          const std::map<std::string, float>& inputs = {}) const;

 private:
  std::string_view function_;
  std::optional<DeviceHandle> device_;
  Storages arguments_;
  std::map<const Storage*, std::string> names_;
};

}  // namespace whelp
