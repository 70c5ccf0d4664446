#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "models/lora.h"

// LoRA as PEFT stores it.

namespace whelp {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
/// PEFT's keys are the parameters' names with this in front.
constexpr const char* kAdapterPrefix = "base_model.model.";

/// adapter_config.json, for an adapter in `folder`. `base` is the base model's name on the hub, perhaps with
/// "@revision", or its absolute path, which is written as a relative one.
nlohmann::json adapter_config_json(const Lora& model, const std::string& base, const std::filesystem::path& folder);

/// In the metadata of an adapter that whelp trained: ModelFolder::base_fingerprint of the model that it was trained on,
/// and the context that the model had then.
constexpr const char* kBaseFingerprintKey = "base_fingerprint";
constexpr const char* kContextKey = "context";

/// A folder's adapter, whose weights are mapped.
class Adapter {
 public:
  static bool is_in(const std::filesystem::path& folder);

  /// Refuses any setting with which PEFT would compute something else than plain LoRA.
  explicit Adapter(const std::filesystem::path& folder);

  /// A path, or a name for locate_model.
  [[nodiscard]] const std::string& base() const { return base_; }
  [[nodiscard]] const Metadata& metadata() const { return weights_.metadata(); }

  /// Refuses a model that the tensors do not fit. The result lacks the tokens' rows, which merge_into gives.
  [[nodiscard]] std::shared_ptr<const Lora> applied_to(std::shared_ptr<const Architecture> model) const;

  /// Whether it is an A or a B of this adapter.
  [[nodiscard]] bool has(const Parameter& parameter) const;
  [[nodiscard]] TensorView view(const Parameter& parameter) const;
  /// Whether it replaces some rows of this table of the base.
  [[nodiscard]] bool has_rows_of(const Parameter& table) const { return tokens_.contains(module_of(table)); }
  /// Adds scale · B · A to an f32 weight of the base, or replaces rows of it, if it is adapted.
  void merge_into(const Parameter& parameter, HostTensor& weight) const;

 private:
  void read_settings(const nlohmann::json& file);
  void check_token_rows(const Architecture& model) const;

  SafetensorsFile weights_;
  std::string base_;
  LoraConfig config_;
  /// By the module of their table.
  std::map<std::string, std::vector<int32_t>> tokens_;
};

}  // namespace whelp
