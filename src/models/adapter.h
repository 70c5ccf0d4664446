#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "formats/safetensors.h"
#include "models/lora.h"

// LoRA as PEFT stores it.

namespace whelp {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
/// PEFT's keys are the parameters' names with this in front.
constexpr const char* kAdapterPrefix = "base_model.model.";

/// adapter_config.json. `base` is the base model's name on the hub, perhaps with "@revision", or its absolute path.
nlohmann::json adapter_config_json(const Lora& model, const std::string& base);

/// A folder's adapter, whose weights are mapped.
class Adapter {
 public:
  static bool is_in(const std::filesystem::path& folder);

  /// Refuses any setting with which PEFT would compute something else than plain LoRA.
  explicit Adapter(const std::filesystem::path& folder);

  /// A path, or a name for locate_model.
  [[nodiscard]] const std::string& base() const { return base_; }
  [[nodiscard]] const Metadata& metadata() const { return weights_.metadata(); }

  /// Refuses a model that the tensors do not fit.
  [[nodiscard]] std::shared_ptr<const Lora> applied_to(std::shared_ptr<const Architecture> model) const;

  /// Whether it is an A or a B of this adapter.
  [[nodiscard]] bool has(const Parameter& parameter) const;
  [[nodiscard]] TensorView view(const Parameter& parameter) const;
  /// Adds scale · B · A to an f32 weight of the base, if that is adapted.
  void merge_into(const Parameter& parameter, HostTensor& weight) const;

 private:
  void read_settings(const nlohmann::json& file);

  SafetensorsFile weights_;
  std::string base_;
  LoraConfig config_;
};

}  // namespace whelp
