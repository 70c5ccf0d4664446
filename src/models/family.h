#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "models/gguf_layout.h"
#include "models/multimodal.h"
#include "whelp/nn.h"
#include "whelp/settings.h"

// All that whelp knows of a family of models. The file models/families/NAME.cpp defines `Family family::NAME()`, and
// the build finds it there. No other code asks which family a model is of.

namespace whelp {

class ConfigReader;
class GgufKeys;

/// What a family makes of one config.json.
struct ModelSpec {
  nn::Sizes sizes;
  /// The layers, whose scopes are the names in Hugging Face's files.
  std::function<nn::Logits(const nn::Scope& root)> logits;
  /// Empty if llama.cpp lacks the family. It refuses a model that llama.cpp would run differently.
  std::function<GgufLayout()> gguf;
  /// May be empty. What a run that starts from the model inherits, beside its sizes and dropout.
  std::function<SettingValues(const SettingValues& given)> inherited_settings;
  /// How the names begin of tensors that its files may have and nothing computes with. A saved model carries them on.
  std::vector<std::string> carried;
  /// Parameter::file_columns, by how the names of parameters end.
  std::vector<std::pair<std::string, Parameter::ColumnOrder>> file_columns;
};

/// A setting of runs that only some families have. Those that share one declare it alike.
struct FamilySetting {
  std::string_view name;
  /// Its heading in the help and in run.toml.
  std::string_view group;
  /// Its type and its default. One that could not be given means that it is unset.
  SettingValue initial;
  std::string_view help;
  /// Of a number.
  double low = 0;
  double high = 0;
  /// Of a text.
  std::vector<std::string_view> choices;
  /// More sentences for the reference page, in Markdown.
  std::string_view details;
};

struct Family {
  /// Files in recipes/, which may be another family's.
  struct Presets {
    /// A run that names no model takes its sizes and schedule from the first, or with a GPU and much data the second.
    std::string_view small, large;
    /// The trained models on the hub for which a preset's name could be taken.
    std::map<std::string_view, std::string_view> namesakes;
  };

  /// How it is read from GGUF. Tensors need nothing here, since their GgufLayout is inverted.
  struct FromGguf {
    /// general.architecture. Of the families that write one, only one reads it.
    std::string_view architecture;
    /// Gives the config.json that a file stands for, but for its model_type.
    nlohmann::json (*config)(GgufKeys& keys) = nullptr;
  };

  /// In config.json, and as the setting `architecture`.
  std::string model_type;
  /// For people.
  std::string title;
  /// transformers' class, if it has one.
  std::string_view class_name;
  /// transformers' class for a vocab.json whose settings name none, if whelp reads it.
  std::string_view tokenizer_class;
  /// Refuses a key with which transformers would compute something else, and sizes that make no model.
  std::function<ModelSpec(ConfigReader& file)> read;
  /// If it is also published with towers.
  std::optional<Multimodal> multimodal;
  FromGguf from_gguf;

  /// A run may lengthen a trained model's context, since no parameter depends on it.
  bool context_may_grow = false;
  /// It keeps only a recurrent state, so training can take a sequence in chunks, and its context is just the length
  /// that it was last trained with.
  bool carries_state = false;
  bool takes_lora = true;
  /// Its trained models have activations above 65,504.
  bool overflows_f16 = false;
  /// If not, a run from a trained model is more like pretraining, and takes its defaults from a preset.
  bool is_fine_tuned = true;
  /// Of a run that names no model and no architecture.
  bool is_default = false;
  /// It is a user's Definition.
  bool is_defined = false;

  Presets presets;
  std::vector<FamilySetting> settings;

  // Each of these may be empty. They are given the family's own settings, and layers, heads, width, context, dropout
  // and precision.

  /// Fills in those of its own that are unset.
  std::function<void(SettingValues& run)> derive_settings;
  /// Refuses those that contradict each other, or would do nothing.
  std::function<void(const SettingValues& run, bool from_scratch)> check_settings;
  /// The start of the model's description, in place of "GPT-2: ".
  std::function<std::string(const SettingValues& run)> describe_model;
  /// As in "ternary weights, int8 activations"; empty for floats.
  std::function<std::string(const SettingValues& run)> describe_formats;

  [[nodiscard]] bool has_setting(std::string_view name) const {
    return std::ranges::find(settings, name, &FamilySetting::name) != settings.end();
  }
};

template <typename T>
T setting_in(const SettingValues& run, const std::string& name) {
  return std::get<T>(run.at(name));
}

}  // namespace whelp
