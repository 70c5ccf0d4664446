#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <variant>

#include "models/bdh.h"
#include "models/gpt2.h"
#include "models/model_folder.h"
#include "train/settings.h"

namespace whelp {

/// The trained model that a run starts from, where --model names no preset.
class BaseModel {
 public:
  /// Refuses what is no model that can be trained, and the folder that the run writes to.
  static BaseModel open(const std::filesystem::path& path, const std::filesystem::path& out);
  /// What keep() left in a run's folder. It has no weights: those are in the run's checkpoints.
  static BaseModel kept_in(const std::filesystem::path& out);

  /// Writes all but the weights to a run's folder, so that its checkpoints are enough to go on from.
  void keep(const std::filesystem::path& out, const Architecture& trained) const;

  /// The preset that gives a run its length, batches and rates: that of the same sizes, if there is one.
  [[nodiscard]] std::optional<std::string_view> own_preset() const;
  /// Lays checked values over the model's own. Refuses those that its weights or its tokenizer contradict.
  [[nodiscard]] SettingValues under(const SettingValues& given) const;

  [[nodiscard]] const Tokenizer& tokenizer() const { return folder_ ? folder_->tokenizer() : *kept_tokenizer_; }
  /// The same model, with the run's dropout and, for BDH, its context and formats.
  [[nodiscard]] std::unique_ptr<Architecture> architecture_for(const Settings& settings) const;
  /// `parameters` are that architecture's.
  void load_weights(Runtime& runtime, std::span<const Parameter> parameters) const;

 private:
  BaseModel() = default;

  [[nodiscard]] SettingValues sizes() const;

  std::string name_;
  std::variant<Gpt2Config, BdhConfig> config_;
  std::optional<ModelFolder> folder_;
  std::unique_ptr<Tokenizer> kept_tokenizer_;
};

}  // namespace whelp
