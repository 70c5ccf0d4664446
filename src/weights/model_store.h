#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/runtime.h"
#include "hub/hub.h"
#include "models/architecture.h"
#include "weights/adapter.h"
#include "weights/folder_source.h"
#include "weights/gguf_mix.h"

namespace whelp {

class Definition;

/// For a caller that has no bar to show: a large download gives a notice as it starts, and for each tenth of it.
HubCallbacks hub_notices(const NoticeCallback& on_notice, const std::function<bool()>& cancelled = {});

/// A model in any format, whose config, tokenizer and weights have been found to agree. The weights are mapped, not
/// copied. Threads may share it.
class ModelStore {
 public:
  /// `model` is what a user gave: a model's or an adapter's folder, a GGUF or packed file, or a name on the hub. Its
  /// matrices are rounded to `mix` as they are read, or else to the one that its adapter was trained on.
  explicit ModelStore(const std::filesystem::path& model, const HubCallbacks& callbacks = {},
                      const std::shared_ptr<const Definition>& definition = {}, const Mix* mix = nullptr);

  /// With the adapter, if there is one.
  [[nodiscard]] const Architecture& architecture() const { return *architecture_; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  /// The name on the hub of the model without its adapter, or its absolute path.
  [[nodiscard]] const std::string& base_name() const { return base_name_; }
  /// Null unless that model is rounded as it is read.
  [[nodiscard]] const Mix* mix() const { return mix_; }
  /// Reads all its weights. With a mix it is "WEIGHTS:MIX:ROUNDING".
  [[nodiscard]] std::string base_fingerprint() const;
  /// Where the model was found, and where its base was; the same unless it is an adapter.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::filesystem::path& base_path() const { return base_path_; }

  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  [[nodiscard]] Tokenizer& tokenizer() { return *tokenizer_; }
  [[nodiscard]] const Metadata& metadata() const { return adapter_ ? adapter_->metadata() : source_->metadata(); }
  /// It has only the codes of some matrices, so it runs with CodeSource::variables and cannot be trained.
  [[nodiscard]] bool is_packed() const;
  /// Whether its adapter replaces rows of the embedding or the head.
  [[nodiscard]] bool has_token_rows() const { return adapter_ && adapter_->has_token_rows(); }

  /// The runtime has reserved a plan of architecture().
  void load_weights(Runtime& runtime) const;
  [[nodiscard]] StoredWeight stored_weight(const Parameter& parameter) const {
    return adapter_ ? adapter_->read(parameter) : read_base_(parameter);
  }
  /// For a runtime that keeps this model's blocks. It leaves the rounding to load_weights, which is faster at it.
  [[nodiscard]] StoredWeight weight_to_load(const Parameter& parameter) const {
    return parameter.is_kept_as_blocks() ? source_->read(parameter) : stored_weight(parameter);
  }
  /// Of a parameter of the base, before any rounding: see TensorSource::read_parts.
  [[nodiscard]] std::vector<StoredWeight> stored_parts(const Parameter& parameter) const {
    return source_->read_parts(parameter);
  }
  /// See floats_of.
  [[nodiscard]] HostTensor weight(const Parameter& parameter) const {
    return floats_of(parameter, stored_weight(parameter));
  }
  /// Of a parameter of the base, in f32, with the adapter merged in.
  [[nodiscard]] HostTensor merged_weight(const Parameter& parameter) const;
  /// See ModelSource::carried.
  [[nodiscard]] std::vector<TensorToWrite> carried() const { return source_->carried(); }

 private:
  void open_base(const std::shared_ptr<const Definition>& definition, const NoticeCallback& on_notice);
  void open_adapter(const std::shared_ptr<const Definition>& definition, const Mix* mix, const HubCallbacks& callbacks);
  void round_base(const Mix* mix, const NoticeCallback& on_notice);
  /// `trained_on` is what the adapter's fingerprint has after that of the weights.
  void round_as_trained(std::string_view trained_on, const Mix* mix, const NoticeCallback& on_notice);
  /// The two parts of base_fingerprint().
  [[nodiscard]] std::string weights_checksum() const;
  [[nodiscard]] std::string rounding() const;
  void locate_base(const std::string& name, const HubCallbacks& callbacks);

  std::filesystem::path path_;
  std::filesystem::path base_path_;
  std::string base_name_;
  std::unique_ptr<ModelSource> source_;
  const Mix* mix_ = nullptr;
  StoredWeights read_base_;
  std::unique_ptr<Adapter> adapter_;
  /// Always set, once the constructor has found it.
  std::optional<Architecture> architecture_;
  std::vector<Parameter> parameters_;
  std::unique_ptr<Tokenizer> tokenizer_;
};

}  // namespace whelp
