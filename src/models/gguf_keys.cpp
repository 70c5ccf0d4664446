#include "models/gguf_keys.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>

#include "core/error.h"
#include "graph/ops.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"

namespace whelp {
namespace {

using nlohmann::json;

/// Converters compute in f32.
constexpr double kTolerance = 1e-4;

/// Keys that a model need not write, each with the value at which it changes nothing.
json neutral_values() {
  return {{"attention.causal", true},
          {"attention.sliding_window", 0},
          {"expert_count", 0},
          {"expert_feed_forward_length", 0},
          {"expert_shared_feed_forward_length", 0},
          {"expert_used_count", 0},
          {"final_logit_softcapping", 0},
          {"nextn_predict_layers", 0},
          {"pooling_type", 0},
          {"rope.scaling.attn_factor", 1},
          {"rope.scaling.finetuned", true},
          {"rope.scaling.yarn_beta_fast", 32},
          {"rope.scaling.yarn_beta_slow", 1}};
}

/// Publishers leave a tower's keys in a file without its tensors, and older converters gave Qwen2 GPT-NeoX's
/// use_parallel_residual. llama.cpp reads neither.
bool is_idle(std::string_view key) {
  return key.starts_with("vision.") || key.starts_with("audio.") || key.starts_with("mm.") ||
         key == "use_parallel_residual";
}

bool are_close(const json& one, const json& other) {
  if (!one.is_number() || !other.is_number_float()) return one == other;
  return std::abs(one.get<double>() - other.get<double>()) <= kTolerance * std::abs(other.get<double>());
}

/// One value also stands for a list that only repeats it.
bool agree(const json& one, const json& other) {
  if (one.is_array() && other.is_array()) return std::ranges::equal(one, other, are_close);
  if (other.is_array()) return std::ranges::all_of(other, [&](const json& entry) { return are_close(one, entry); });
  if (one.is_array()) return std::ranges::all_of(one, [&](const json& entry) { return are_close(entry, other); });
  return are_close(one, other);
}

}  // namespace

GgufKeys::GgufKeys(const GgufFile& file) : file_(&file), architecture_(file.text("general.architecture").value_or("")) {
  const std::string start = architecture_ + '.';
  for (const auto& [key, value] : file.values()) {
    if (key.starts_with(start)) values_[std::string(key.substr(start.size()))] = file.setting(key);
  }
}

int64_t GgufKeys::vocabulary() const {
  const auto table = file_->tensors().find("token_embd.weight");
  if (table == file_->tensors().end()) refuse("it has no tensor 'token_embd.weight'");
  return table->second.type.rows();
}

const json& GgufKeys::at(std::string_view key) const { return member(values_, key); }

void GgufKeys::refuse_value(std::string_view key) const {
  if (at(key).is_null()) refuse("it lacks the key {}.{}", architecture_, key);
  refuse("{}.{} cannot be {}", architecture_, key, excerpt(at(key)));
}

int GgufKeys::size_in(const char* key, const json& value) const {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  if (!value.is_number_integer() || value < 0 || value > std::numeric_limits<int>::max()) refuse_value(key);
  return value.get<int>();
}

int GgufKeys::size(const char* key, std::optional<int> otherwise) const {
  if (at(key).is_null() && otherwise) return *otherwise;
  if (at(key).empty()) refuse_value(key);
  int largest = 0;
  for (const json& entry : at(key)) largest = std::max(largest, size_in(key, entry));  // a number is a range of one
  return largest;
}

std::vector<int> GgufKeys::by_layer(const char* key, std::optional<int> otherwise) const {
  const int layers = size("block_count");
  check_range("the number of layers", layers, kMaxLayers);
  std::vector<int> sizes(layers, size(key, otherwise));
  if (!at(key).is_array()) return sizes;
  if (at(key).size() != sizes.size()) refuse_value(key);
  std::ranges::transform(at(key), sizes.begin(), [&](const json& entry) { return size_in(key, entry); });
  return sizes;
}

double GgufKeys::number(const char* key, std::optional<double> otherwise) const {
  if (at(key).is_null() && otherwise) return *otherwise;
  if (!at(key).is_number()) refuse_value(key);
  return at(key).get<double>();
}

bool GgufKeys::has_in_a_block(std::string_view name) const {
  const std::string ending = fmt::format(".{}", name);
  return std::ranges::any_of(file_->tensors(), [&](const auto& entry) { return entry.first.ends_with(ending); });
}

std::vector<double> GgufKeys::constant(const std::string& name) const {
  const auto found = file_->tensors().find(name);
  if (found == file_->tensors().end()) return {};
  const TensorType& type = found->second.type;
  if (type.rows() != 1 || type.columns() > op::Attention::kMaxHeadSize) refuse("{} cannot be {}", name, type);
  std::vector<double> values = found->second.to(DType::f32).values();
  for (double& value : values) {
    if (!(value > 0 && std::isfinite(value))) refuse("{} cannot hold {}", name, value);
    value = shortest(static_cast<float>(value));
  }
  return values;
}

void GgufKeys::check(const GgufLayout& layout) const {
  json own = neutral_values();
  for (const auto& [key, setting] : layout.metadata) {
    own[key] = std::visit([](const auto& value) { return json(value); }, setting);
  }
  for (const auto& item : values_.items()) {
    if (taken_.contains(item.key()) || is_idle(item.key())) continue;
    const std::string key = quote(architecture_ + '.' + item.key());
    if (!own.contains(item.key())) refuse("it sets {} to {}, which whelp cannot follow", key, excerpt(item.value()));
    if (!agree(item.value(), own[item.key()])) {
      refuse("{} is {}, but whelp computes this model only with {}", key, excerpt(item.value()),
             excerpt(own[item.key()]));
    }
  }
  for (const auto& [name, values] : layout.constants) {
    if (taken_.contains(name) || !has_tensor(name) || agree(constant(name), values)) continue;
    refuse("{} scales RoPE in a way that whelp cannot follow", name);
  }
}

bool GgufKeys::is_spare(const std::string& tensor, const GgufLayout& layout) const {
  return layout.constants.contains(tensor) || taken_.contains(tensor) ||
         std::ranges::any_of(left_out_, [&](const std::string& start) { return tensor.starts_with(start); });
}

}  // namespace whelp
