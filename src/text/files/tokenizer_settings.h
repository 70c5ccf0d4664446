#pragma once

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "text/tokenizer.h"

namespace whelp {

constexpr const char* kGenerationConfigFile = "generation_config.json";

/// Of a multimodal model. They travel with its tokenizer, and only the template is read, where there is no other.
constexpr const char* kProcessorTemplateFile = "chat_template.json";
constexpr std::array kProcessorFiles{kProcessorTemplateFile, "processor_config.json", "preprocessor_config.json",
                                     "video_preprocessor_config.json"};

/// What the files beside tokenizer.json say: tokenizer_config.json, special_tokens_map.json, added_tokens.json,
/// chat_template.jinja, generation_config.json and config.json. Any of them may be missing.
class TokenizerSettings {
 public:
  explicit TokenizerSettings(const std::filesystem::path& folder);

  /// A key of tokenizer_config.json or special_tokens_map.json.
  [[nodiscard]] const nlohmann::json& at(std::string_view key) const;
  /// The tokenizer_class, or else that of config.json's model_type, or else that type; empty if there is none.
  [[nodiscard]] std::string kind(const TokenizerClassOf& class_of) const;
  /// The text of the token that a key such as "bos_token" names.
  [[nodiscard]] std::optional<std::string> token(std::string_view key) const;
  void default_token(const std::string& key, std::string_view text);

  /// Gives a tokenizer.json the tokens that transformers would add to it. The new ones have no ids yet.
  void add_tokens(nlohmann::json& file) const;
  /// All but the post-processor's tokens.
  [[nodiscard]] TokenizerInfo info(const Tokenizer& tokenizer) const;

 private:
  std::string source_;
  std::map<std::string, std::string> files_;
  std::optional<std::string> chat_template_;
  nlohmann::json config_;
  nlohmann::json added_;
  nlohmann::json generation_;
  nlohmann::json model_;
};

/// One template that chooses between the two as transformers does, and so goes wherever a model's template goes.
std::string with_tool_use(std::string_view usual, std::string_view tool_use);

/// Writes those files but config.json, so that they give the tokenizer the info that it has.
void save_settings(const std::filesystem::path& folder, const Tokenizer& tokenizer);

}  // namespace whelp
