#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

// A multimodal checkpoint holds a text model beside towers for images or sound. whelp computes with the text model
// alone, whose parameters keep the names that they have without towers. Only files know of the rest.

namespace whelp {

constexpr const char* kTextConfigKey = "text_config";

/// How transformers puts a family's text model into such a checkpoint.
struct Multimodal {
  /// At the top of its config.json. The family's own keys are in text_config.
  std::string_view model_type;
  /// The modules beside the text model, as in "vision_tower".
  std::vector<std::string_view> towers;
  /// What its config class takes for an absent tie_word_embeddings.
  bool tied = true;
  /// Its files have "language_model.model." and "language_model.lm_head", as LLaVA's do, and not the names of its
  /// modules.
  bool nests_head = false;
  /// Keys of text_config that only the family's own class computes with.
  std::vector<std::string_view> ignored_keys;

  /// Of a tensor or a module.
  [[nodiscard]] bool is_of_tower(std::string_view name) const;
  /// The key in its files for a parameter of the text model.
  [[nodiscard]] std::string key_of(std::string_view name) const;
  /// Its config.json, with the same tie_word_embeddings inside text_config and outside. Refuses keys outside that
  /// would change the result.
  [[nodiscard]] nlohmann::json completed(nlohmann::json config) const;
  /// What the family reads of a completed one.
  [[nodiscard]] nlohmann::json text_config(const nlohmann::json& config) const;
};

/// From "model.layers" to "model.language_model.layers": the name in the checkpoint's class, which PEFT goes by.
std::string multimodal_name(std::string_view name);
/// The way back, from any form that files have. Other names stay as they are.
std::string text_model_name(std::string_view name);

}  // namespace whelp
