#include "weights/expert_factors.h"

#include <string_view>
#include <utility>

#include "weights/weights.h"

namespace whelp {
namespace {

constexpr std::string_view kExperts = ".experts";
constexpr std::string_view kInnerWrapper = ".base_layer";
/// If both are adapted, the first has the inner wrapper.
constexpr const char* kGateUp = ".gate_up_proj";
constexpr const char* kDown = ".down_proj";

std::string wrapper_of(const std::string& matrices, const std::set<std::string>& adapted) {
  const std::string experts = matrices.substr(0, matrices.rfind('.'));
  const bool is_inner = matrices.ends_with(kGateUp) && adapted.contains(experts + kDown);
  return is_inner ? experts + std::string(kInnerWrapper) : experts;
}

TensorView as_matrix(const TensorView& tensor, int64_t rows) {
  return {{tensor.type.dtype, {rows, tensor.type.elements() / rows}}, tensor.bytes};
}

}  // namespace

std::optional<std::string> wrapped_by(const std::string& wrapper, const std::set<std::string>& targets) {
  const bool is_inner = wrapper.ends_with(kInnerWrapper);
  const std::string experts = wrapper.substr(0, wrapper.size() - (is_inner ? kInnerWrapper.size() : 0));
  if (!experts.ends_with(kExperts)) return std::nullopt;
  const std::string matrices = experts + (!is_inner && is_listed(experts + kDown, targets) ? kDown : kGateUp);
  return is_listed(matrices, targets) ? std::optional(matrices) : std::nullopt;
}

StoredFactor::StoredFactor(const Parameter& factor, const LoraConfig& config)
    : experts_(factor.experts.count),
      is_swapped_(config.swaps_expert_factors),
      is_stored_as_b_(factor.name.ends_with(kLoraB) != is_swapped_),
      rows_(factor.shape[0] / experts_),
      columns_(factor.shape[1]) {
  if (is_swapped_) std::swap(rows_, columns_);
  name_ = wrapper_of(factor.name.substr(0, factor.name.size() - kLoraA.size()), config.modules);
  name_ += is_stored_as_b_ ? kLoraB : kLoraA;
}

Shape StoredFactor::shape() const {
  return is_stored_as_b_ ? Shape{rows_, columns_ * experts_} : Shape{experts_ * rows_, columns_};
}

HostTensor StoredFactor::to_peft(const TensorView& factor) const {
  HostTensor stored = is_swapped_ ? transposed(factor, experts_) : factor.to(DType::f32);
  if (is_stored_as_b_) stored = transposed(as_matrix(stored, experts_));
  stored.type.shape = shape();
  return stored;
}

HostTensor StoredFactor::from_peft(const TensorView& stored) const {
  HostTensor factor = is_stored_as_b_ ? transposed(as_matrix(stored, rows_ * columns_)) : stored.to(DType::f32);
  factor.type.shape = {experts_ * rows_, columns_};
  return is_swapped_ ? transposed(factor, experts_) : std::move(factor);
}

}  // namespace whelp
