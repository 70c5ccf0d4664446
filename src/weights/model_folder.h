#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "device/runtime.h"
#include "hub/hub.h"
#include "models/architecture.h"
#include "text/tokenizer.h"
#include "weights/adapter.h"
#include "weights/stored_weights.h"

// A model as Hugging Face lays it out: config.json, the tokenizer's files and the weights, or in place of the first and
// the last a PEFT adapter.

namespace whelp {

class Definition;

/// `source` names the config.json in a refusal, and comes quoted. With a definition, it must be of that one.
std::unique_ptr<Architecture> read_architecture(const nlohmann::json& config, std::string_view source,
                                                const NoticeCallback& on_notice = {},
                                                const std::shared_ptr<const Definition>& definition = {});

/// For a caller that has no bar to show: a large download gives a notice as it starts, and for each tenth of it.
HubCallbacks hub_notices(const NoticeCallback& on_notice, const std::function<bool()>& cancelled = {});

/// A model whose config, tokenizer and weights have been found to agree. The weights are mapped, not copied.
class ModelFolder {
 public:
  /// `model` is what a user gave: a model's or an adapter's folder, a packed model's file, or a name on the hub.
  explicit ModelFolder(const std::filesystem::path& model, const HubCallbacks& callbacks = {},
                       std::shared_ptr<const Definition> definition = {});

  /// For an adapter, a Lora.
  [[nodiscard]] const Architecture& architecture() const { return lora_ ? *lora_ : *base_; }
  /// Without the adapter, if there is one.
  [[nodiscard]] const std::shared_ptr<const Architecture>& base() const { return base_; }
  /// The name of base() on the hub, or its absolute path.
  [[nodiscard]] const std::string& base_name() const { return base_name_; }
  /// Reads all of base()'s weights.
  [[nodiscard]] std::string base_fingerprint() const;
  /// Null unless it is an adapter.
  [[nodiscard]] const Lora* lora() const { return lora_.get(); }
  /// Where the model was found, and where base() was; the same unless it is an adapter.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::filesystem::path& base_path() const { return base_path_; }

  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  [[nodiscard]] Tokenizer& tokenizer() { return *tokenizer_; }
  [[nodiscard]] const Metadata& metadata() const;
  /// It has only the codes of its low-bit matrices, so it runs with CodeSource::variables and cannot be trained.
  [[nodiscard]] bool is_packed() const { return packed_ != nullptr; }

  /// The runtime has reserved a plan of architecture().
  void load_weights(Runtime& runtime) const;
  /// Of a parameter of architecture(), as it lies in its file.
  [[nodiscard]] TensorView stored_weight(const Parameter& parameter) const;
  /// Of a parameter of architecture(), in its own shape and the type that it is stored in, or in f32 if an adapter
  /// replaces some of its rows. A packed model has none for a low-bit matrix.
  [[nodiscard]] HostTensor weight(const Parameter& parameter) const;
  /// Of a parameter of base(), in f32, with the adapter merged in.
  [[nodiscard]] HostTensor merged_weight(const Parameter& parameter) const;

 private:
  void open_packed_file();
  void open_folder(const NoticeCallback& on_notice);
  void open_adapter(const HubCallbacks& callbacks);
  void locate_base(const std::string& name, const HubCallbacks& callbacks);

  std::shared_ptr<const Definition> definition_;
  std::filesystem::path path_;
  std::filesystem::path base_path_;
  std::string base_name_;
  /// One of these two.
  std::unique_ptr<SafetensorsFile> packed_;
  std::unique_ptr<StoredWeights> weights_;
  std::optional<Adapter> adapter_;
  std::shared_ptr<const Architecture> base_;
  std::shared_ptr<const Lora> lora_;
  std::unique_ptr<Tokenizer> tokenizer_;
};

}  // namespace whelp
