#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "models/family.h"
#include "models/lora.h"
#include "models/output_head.h"
#include "nn/layer_graph.h"
#include "whelp/options.h"

namespace whelp {

/// By the names of parameters.
using BlockTypes = std::map<std::string, DType>;

/// A model without its weights: a family at one config, perhaps with LoRA and trainable tokens. It is cheap to copy.
class Architecture {
 public:
  /// `source` names the config.json in a refusal, and comes quoted.
  static Architecture read(const Family& family, const nlohmann::json& config, std::string_view source,
                           const NoticeCallback& on_notice = {});
  /// At the sizes in a run's settings.
  static Architecture from_scratch(const Family& family, int64_t vocabulary, SettingValues settings);

  /// With other values for some settings of runs, such as dropout or context.
  [[nodiscard]] Architecture with(const SettingValues& settings) const;
  /// Refuses a model that has no linear layers, or lacks one of the modules.
  [[nodiscard]] Architecture with_lora(LoraConfig config) const;
  /// See models/trainable_tokens.h.
  [[nodiscard]] Architecture with_trainable_tokens(std::vector<int32_t> tokens) const;
  /// Its extra embeddings stay in bf16 whatever a pass computes in, so they cannot be trained.
  [[nodiscard]] Architecture with_narrow_embeddings(bool narrow) const;
  /// These parameters are frozen, and kept as blocks. Any that cannot be, by Parameter::takes_blocks or by the length
  /// of its rows, stays floats.
  [[nodiscard]] Architecture with_blocks(BlockTypes types) const;
  /// Without LoRA and trainable tokens.
  [[nodiscard]] Architecture base() const;

  [[nodiscard]] const Family& family() const;
  /// Null unless it is the text model of such a checkpoint.
  [[nodiscard]] const Multimodal* multimodal() const;
  /// Of one of its modules or parameters, in transformers' class for its checkpoint.
  [[nodiscard]] std::string name_in_class(const std::string& name) const;
  /// Whether a tensor in its files is a tower's, or one of ModelSpec::carried.
  [[nodiscard]] bool carries(std::string_view key) const;
  [[nodiscard]] const nn::Sizes& sizes() const;
  [[nodiscard]] int64_t vocabulary() const { return sizes().vocabulary; }
  /// The most tokens that it can see at once.
  [[nodiscard]] int64_t context() const { return sizes().context; }
  [[nodiscard]] const LayerGraph& layers() const;
  /// Its modules are spelled out.
  [[nodiscard]] const std::optional<LoraConfig>& lora() const { return lora_; }
  [[nodiscard]] const BlockTypes& blocks() const { return blocks_; }
  [[nodiscard]] std::span<const int32_t> trainable_tokens() const { return trainable_tokens_; }

  /// Appends the forward pass of i32 [tokens], up to the output head.
  [[nodiscard]] OutputHead head(const Scope& root, Value tokens) const;
  /// And the head too: [the tokens that the pass predicts, at least vocabulary].
  [[nodiscard]] Value logits(const Scope& root, Value tokens) const;

  /// Hugging Face's config.json, of the base. That of a multimodal checkpoint keeps all its keys.
  [[nodiscard]] nlohmann::json config_json() const;
  [[nodiscard]] bool has_gguf() const;
  [[nodiscard]] GgufLayout gguf() const;
  /// See LayerGraph::checksum.
  [[nodiscard]] std::string checksum() const { return layers().checksum(); }
  /// Refuses the config.json of a Definition that computed something else. `source` names it, and comes quoted.
  void check_same_computation(const nlohmann::json& config, std::string_view source) const;

  /// The settings of runs that its parameters fix: layers, heads, width and the family's own sizes.
  [[nodiscard]] SettingValues fixed_settings() const;
  /// Those that a run which starts from it inherits, and may change. The context is not among them.
  [[nodiscard]] SettingValues inherited_settings(const SettingValues& given) const;

 private:
  struct Base;

  Architecture(const Family& family, ModelSpec spec, const ConfigReader& file, nlohmann::json multimodal_config);

  std::shared_ptr<const Base> base_;
  std::optional<LoraConfig> lora_;
  std::vector<int32_t> trainable_tokens_;
  BlockTypes blocks_;
  bool narrow_embeddings_ = false;
};

/// In the order that the model declares them.
std::vector<Parameter> parameters_of(const Architecture& model);

}  // namespace whelp
