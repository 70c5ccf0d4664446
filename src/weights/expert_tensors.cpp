#include "weights/expert_tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <memory>

namespace whelp {

std::vector<std::string> expert_keys(const Parameter& parameter, const std::string& key) {
  const std::string module = key.substr(0, key.rfind('.'));
  std::vector<std::string> keys;
  for (int64_t expert = 0; expert < parameter.experts.count; ++expert) {
    for (const std::string& part : parameter.experts.parts) {
      keys.push_back(fmt::format("{}.{}.{}.weight", module, expert, part));
    }
  }
  return keys;
}

Shape expert_part_shape(const Parameter& parameter) {
  return {parameter.shape[0] / parameter.experts.count / std::ssize(parameter.experts.parts), parameter.shape[1]};
}

HostTensor joined_experts(const Parameter& parameter, std::span<const StoredWeight> parts) {
  const DType first = parts.front().type.dtype;
  const bool are_alike = std::ranges::all_of(parts, [&](const TensorView& part) { return part.type.dtype == first; });
  HostTensor whole{{are_alike ? first : DType::f32, stored_shape(parameter)}};
  whole.bytes.reserve(whole.type.bytes());
  const auto append = [&](const TensorView& part) {
    whole.bytes.insert(whole.bytes.end(), part.bytes.begin(), part.bytes.end());
  };
  for (const TensorView& part : parts) are_alike ? append(part) : append(part.to(DType::f32));
  return whole;
}

std::vector<TensorToWrite> split_experts(const Parameter& parameter, const TensorToWrite& whole) {
  struct Shared {
    std::function<HostTensor()> fetch;
    size_t parts_left;
    HostTensor tensor;
  };
  const std::vector<std::string> keys = expert_keys(parameter, whole.name);
  const TensorType type{whole.type.dtype, expert_part_shape(parameter)};
  const auto shared = std::make_shared<Shared>(Shared{whole.fetch, keys.size()});
  std::vector<TensorToWrite> parts;
  parts.reserve(keys.size());
  for (int64_t index = 0; index < std::ssize(keys); ++index) {
    parts.push_back({keys[index], type, [=] {
                       if (shared->tensor.bytes.empty()) shared->tensor = shared->fetch();
                       const auto first = shared->tensor.bytes.begin() + index * type.bytes();
                       HostTensor part{type, {first, first + type.bytes()}};
                       if (--shared->parts_left == 0) shared->tensor = {};
                       return part;
                     }});
  }
  return parts;
}

}  // namespace whelp
