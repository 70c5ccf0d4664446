#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/batches/examples.h"
#include "train/config/settings.h"
#include "weights/model_store.h"

namespace whelp {

/// Those that train, and without LoRA the buffers too, since such a run goes on without its base.
inline bool is_in_checkpoints(const Parameter& parameter, const Architecture& model) {
  return parameter.trainable || (parameter.is_buffer && !model.lora());
}

/// The trained model that a run starts from, where the setting `model` names no preset.
class BaseModel {
 public:
  /// `model` is a folder, a GGUF file or a name on the hub, and is rounded to `mix`. Refuses what is no model that can
  /// be trained, and the folder that the run writes to.
  static BaseModel open(const std::string& model, const std::filesystem::path& out, const HubCallbacks& callbacks,
                        const std::shared_ptr<const Definition>& definition = {}, const Mix* mix = nullptr);
  /// What keep() left in a run's folder. It has no weights: those are in the run's checkpoints.
  static BaseModel kept_in(const std::filesystem::path& out, const std::shared_ptr<const Definition>& definition = {});

  /// Writes all but the weights that it computes with to a run's folder, so that its checkpoints are enough to go on
  /// from, unless they lack frozen weights.
  void keep(const std::filesystem::path& out, const Architecture& trained) const;

  /// What leads to the same model from anywhere, at any time: an absolute path, or a hub name with its commit.
  [[nodiscard]] const std::string& address() const { return address_; }
  /// bf16 or f16 if its files hold every matrix so, and else f32.
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] bool has_blocks() const { return !architecture_->blocks().empty(); }
  /// See ModelStore::carried.
  [[nodiscard]] std::vector<TensorToWrite> carried() const;
  /// Differs if any weight does, or its rounding.
  [[nodiscard]] std::string fingerprint() const;

  /// The preset of the same sizes, if there is one.
  [[nodiscard]] std::optional<std::string_view> own_preset() const;
  /// Lays checked values over the model's own. Refuses those that its weights or its tokenizer contradict.
  [[nodiscard]] SettingValues under(const SettingValues& given) const;

  [[nodiscard]] const Tokenizer& tokenizer() const { return folder_ ? folder_->tokenizer() : *kept_tokenizer_; }
  [[nodiscard]] Tokenizer& tokenizer() { return folder_ ? folder_->tokenizer() : *kept_tokenizer_; }
  /// Its own context. See Family::context_may_grow.
  [[nodiscard]] int64_t positions() const { return architecture_->context(); }
  /// Counts the template's end-of-turn token among the EOS tokens, so that other programs stop there.
  void end_at_turns();
  /// The added tokens in the examples that it has never learned, if the run would not teach it them as it is: those
  /// whose rows show it, and one that ends the template's turns although the model does not stop at it.
  [[nodiscard]] std::vector<int32_t> tokens_to_train(const Settings& settings, const Examples& examples,
                                                     const NoticeCallback& on_notice) const;
  /// The same model, with the run's dropout, context, LoRA and trainable tokens, and its family's own settings.
  [[nodiscard]] std::shared_ptr<const Architecture> architecture_for(const Settings& settings,
                                                                     std::optional<DType> frozen_dtype,
                                                                     const std::vector<int32_t>& tokens = {}) const;
  /// These two write all that such a model needs: what no step changes, and what trains as it is before the first.
  void load_constants(Runtime& runtime, const Architecture& model) const;
  void load_start(Runtime& runtime, const Architecture& model, uint64_t seed) const;

 private:
  BaseModel() = default;

  /// The template's end-of-turn tokens that are not EOS tokens.
  [[nodiscard]] std::vector<int32_t> other_turn_ends() const;
  /// Before any rounding, whose noise would set equal rows apart.
  [[nodiscard]] StoredWeight exact_table(const Parameter& table) const { return folder().stored_parts(table).front(); }
  [[nodiscard]] const ModelStore& folder() const;

  /// Quoted, for messages.
  std::string name_;
  std::string address_;
  DType dtype_ = DType::f32;
  std::optional<Architecture> architecture_;
  std::optional<ModelStore> folder_;
  std::unique_ptr<Tokenizer> kept_tokenizer_;
  std::optional<SafetensorsFile> kept_carried_;
};

}  // namespace whelp
