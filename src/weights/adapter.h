#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "models/architecture.h"
#include "models/lora.h"
#include "weights/source.h"

// LoRA as PEFT stores it.

namespace whelp {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
/// PEFT's keys are the parameters' names with this in front.
constexpr const char* kAdapterPrefix = "base_model.model.";

/// adapter_config.json, for an adapter in `folder`. `base` is the base model's name on the hub, perhaps with
/// "@revision", or its absolute path, which is written as a relative one.
nlohmann::json adapter_config_json(const Architecture& model, const std::string& base,
                                   const std::filesystem::path& folder);

/// In the metadata of an adapter that whelp trained: ModelStore::base_fingerprint of the model that it was trained on,
/// and the context that the model had then.
constexpr const char* kBaseFingerprintKey = "base_fingerprint";
constexpr const char* kContextKey = "context";

/// A folder's adapter, as an overlay on the tensors of its base.
class Adapter final : public TensorSource {
 public:
  static bool is_in(const std::filesystem::path& folder);

  /// Refuses any setting with which PEFT would compute something else than plain LoRA.
  explicit Adapter(const std::filesystem::path& folder);

  /// A path, or a name for locate_model.
  [[nodiscard]] const std::string& base_name() const { return base_name_; }
  [[nodiscard]] const Metadata& metadata() const override { return file_.metadata(); }

  /// For a base that may have towers. What adapts those changes no text, and is left out with a notice.
  void keep_to_text_model(const Multimodal& base, const NoticeCallback& on_notice);
  /// Gives the model with LoRA, and refuses one that the tensors do not fit. `base` reads its weights. A table with
  /// trained rows is no longer blocks, which could not hold them.
  [[nodiscard]] Architecture lay_over(const Architecture& model, StoredWeights base);
  [[nodiscard]] bool has_token_rows() const { return !tokens_.empty(); }

  /// Its own A or B, or else the base's weight. Trained tokens' rows are written into their table, which is then in
  /// f32.
  [[nodiscard]] StoredWeight read(const Parameter& parameter) const override;
  /// Adds scale · B · A to an f32 weight of the base, if that is adapted.
  void merge_into(const Parameter& parameter, HostTensor& weight) const;

 private:
  [[nodiscard]] Names names() const override { return {kAdapterWeightsFile, kAdapterConfigFile}; }
  [[nodiscard]] std::vector<std::string> keys() const override { return keys_of(file_.entries()); }
  [[nodiscard]] TensorType type(const std::string& key) const override { return file_.type(key); }
  [[nodiscard]] std::vector<Entry> entries_for(const Parameter& parameter) const override;
  void check_contents(std::span<const Parameter> parameters) const override;

  void read_settings(const nlohmann::json& file);
  /// Settles the layout of the experts' factors, which the file's shapes tell better than its version.
  void read_expert_layout(std::span<const Parameter> base_parameters);
  /// An A or a B.
  [[nodiscard]] StoredWeight read_factor(const Parameter& factor) const;
  /// Those whose rows of this parameter it replaces, or null.
  [[nodiscard]] const std::vector<int32_t>* tokens_in(const Parameter& table) const;

  SafetensorsFile file_;
  std::string base_name_;
  StoredWeights base_;
  LoraConfig config_;
  /// By the module of their table.
  std::map<std::string, std::vector<int32_t>> tokens_;
};

}  // namespace whelp
