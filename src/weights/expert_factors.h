#pragma once

#include <optional>
#include <set>
#include <string>

#include "core/host_tensor.h"
#include "models/lora.h"

// LoRA on experts, as PEFT stores it. Their matrices are no modules there, but `target_parameters` of the module
// "experts". PEFT wraps that module once for each, and the inner wrapper is the outer one's "base_layer".

namespace whelp {

/// The experts' matrices that a wrapper adapts, if it is one. `targets` are the target_parameters.
std::optional<std::string> wrapped_by(const std::string& wrapper, const std::set<std::string>& targets);

/// The A or the B of all experts, which whelp holds one below the other. So does PEFT hold A, but in its B the experts
/// are the innermost dimension. See also LoraConfig::swaps_expert_factors.
class StoredFactor {
 public:
  StoredFactor(const Parameter& factor, const LoraConfig& config);

  /// Without kAdapterPrefix.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Shape shape() const;

  /// Both give f32.
  [[nodiscard]] HostTensor to_peft(const TensorView& factor) const;
  [[nodiscard]] HostTensor from_peft(const TensorView& stored) const;

 private:
  std::string name_;
  int64_t experts_;
  bool is_swapped_;
  bool is_stored_as_b_;
  /// Of one expert's factor, after any swap.
  int64_t rows_, columns_;
};

}  // namespace whelp
