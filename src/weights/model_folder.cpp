#include "weights/model_folder.h"

#include <charconv>
#include <list>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "io/checksum.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/defined_model.h"
#include "models/families/bdh_config.h"
#include "models/families/gpt2_config.h"
#include "models/families/llama_config.h"
#include "models/passes.h"
#include "weights/generation_config.h"
#include "weights/packed_model.h"
#include "weights/weights.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool exists_here(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

fs::path locate(const fs::path& model, const HubCallbacks& callbacks) {
  return model.is_absolute() ? model : locate_model(model.string(), ModelFiles::all, callbacks);
}

std::string lasting_name(const fs::path& model) {
  return exists_here(model) ? fs::canonical(model).string() : model.string();
}

/// A rotary model's context may have grown under its adapter, which has no config.json to say so.
std::shared_ptr<const Architecture> with_trained_context(std::shared_ptr<const Architecture> base,
                                                         const Metadata& metadata) {
  const auto* llama = dynamic_cast<const Llama*>(base.get());
  const auto trained = metadata.find(kContextKey);
  if (llama == nullptr || trained == metadata.end()) return base;
  LlamaConfig config = llama->config();
  std::from_chars(trained->second.data(), trained->second.data() + trained->second.size(), config.context);
  return config.context > base->context() && config.context <= kMaxContext ? std::make_shared<Llama>(config) : base;
}

void check_defined_weights(const StoredWeights& weights, const DefinedModel& model) {
  try {
    weights.check(parameters_of(model));
  } catch (const InputError& error) {
    refuse("the definition gives other parameters than the model has; use the code that trained it ({})", error.what());
  }
}

}  // namespace

std::unique_ptr<Architecture> read_architecture(const json& config, std::string_view source,
                                                const NoticeCallback& on_notice,
                                                const std::shared_ptr<const Definition>& definition) {
  if (definition || is_defined_config(config)) {
    return std::make_unique<DefinedModel>(read_defined_config(config, source, definition));
  }
  const json& type = member(config, "model_type");
  if (type == "gpt2") return std::make_unique<Gpt2>(read_gpt2_config(config, source, on_notice));
  if (type == "bdh") return std::make_unique<Bdh>(read_bdh_config(config, source));
  if (is_llama_family(config)) return std::make_unique<Llama>(read_llama_config(config, source));
  refuse(R"({}: model_type is {}, but whelp runs only "gpt2", "llama", "qwen2", "qwen3" and "bdh")", source,
         excerpt(type));
}

HubCallbacks hub_notices(const NoticeCallback& on_notice, const std::function<bool()>& cancelled) {
  constexpr int64_t kLargeBytes = 16 << 20;
  using Tenth = std::pair<std::string, int64_t>;
  const auto on_progress = [on_notice, told = Tenth()](const DownloadProgress& progress) mutable {
    if (progress.total_bytes < kLargeBytes) return;
    const Tenth tenth(progress.file, progress.bytes / (progress.total_bytes / 10));
    if (std::exchange(told, tenth) == tenth) return;
    notify(on_notice, "downloading {}: {} of {} MiB", quote(progress.file), progress.bytes >> 20,
           progress.total_bytes >> 20);
  };
  return {on_notice, on_progress, cancelled};
}

ModelFolder::ModelFolder(const fs::path& model, const HubCallbacks& callbacks,
                         std::shared_ptr<const Definition> definition)
    : definition_(std::move(definition)),
      path_(locate(model, callbacks)),
      base_path_(path_),
      base_name_(lasting_name(model)) {
  if (std::error_code error; fs::is_regular_file(path_, error)) {
    open_packed_file();
  } else {
    // A repository's weights are the model, whatever else another program has fetched of it.
    const bool is_whole_repository = !exists_here(model) && StoredWeights::are_in(path_);
    if (Adapter::is_in(path_) && !is_whole_repository) {
      open_adapter(callbacks);
    } else {
      open_folder(callbacks.on_notice);
    }
  }
  if (tokenizer_->size() > base_->vocabulary()) {
    refuse("{}: the tokenizer has {} tokens, but the model only {}; they do not belong together", quote_path(path_),
           tokenizer_->size(), base_->vocabulary());
  }
}

void ModelFolder::open_packed_file() {
  try {
    packed_ = std::make_unique<SafetensorsFile>(path_);
    if (!is_packed_model(*packed_)) {
      refuse("{} is a safetensors file, but not a packed model", quote_path(path_));
    }
  } catch (const InputError& error) {
    refuse("{} (a model is a folder with {}, or a file from `whelp export --format packed`)", error.what(),
           kConfigFile);
  }
  base_ = read_architecture(packed_config(*packed_), "the config in " + quote_path(path_), {}, definition_);
  tokenizer_ = packed_tokenizer(*packed_);
  check_packed_tensors(*packed_, parameters_of(*base_));
}

void ModelFolder::open_adapter(const HubCallbacks& callbacks) {
  const Adapter& adapter = adapter_.emplace(path_);
  const auto trained_on = adapter.metadata().find(kBaseFingerprintKey);
  const bool knows_base = trained_on != adapter.metadata().end();
  // Weights beside an adapter are either its base or the two merged. A fingerprint tells which; without one, the base
  // that the adapter names gives the right model in both cases.
  const bool has_weights = StoredWeights::are_in(path_);
  if (!has_weights || !knows_base) locate_base(adapter.base(), callbacks);
  open_folder(callbacks.on_notice);
  if (knows_base && trained_on->second != base_fingerprint()) {
    if (!has_weights) {
      refuse(
          "{} was trained on other weights than {} now holds; point base_model_name_or_path in its {} to the old ones",
          quote_path(path_), quote_path(base_path_), kAdapterConfigFile);
    }
    notify(callbacks.on_notice,
           "the adapter in {} is left out: the weights beside it are not its base, so they count as merged",
           quote_path(path_));
    adapter_.reset();
    return;
  }
  base_ = with_trained_context(base_, adapter.metadata());
  lora_ = adapter.applied_to(base_);
}

void ModelFolder::locate_base(const std::string& name, const HubCallbacks& callbacks) {
  try {
    base_path_ = locate(name, callbacks);
    if (!exists_here(base_path_)) refuse("there is no folder {}", quote_path(base_path_));
    if (Adapter::is_in(base_path_) && !StoredWeights::are_in(base_path_)) {
      refuse("{} is an adapter too; merge it with `whelp export --format hf`", quote_path(base_path_));
    }
  } catch (const InputError& error) {
    refuse("{}: base_model_name_or_path does not lead to a model: {}{}", quote_path(path_ / kAdapterConfigFile),
           error.what(),
           StoredWeights::are_in(path_)
               ? R"(. If the weights beside it are merged, remove that file; if they are the base, set it to ".")"
               : "");
  }
  base_name_ = lasting_name(name);
}

void ModelFolder::open_folder(const NoticeCallback& on_notice) {
  weights_ = std::make_unique<StoredWeights>(base_path_);
  const json config = read_json_object(base_path_ / kConfigFile);
  const std::string source = quote_path(base_path_ / kConfigFile);
  base_ = read_architecture(config, source, on_notice, definition_);
  const bool has_tokenizer = exists_here(path_ / "tokenizer.json") || exists_here(path_ / "vocab.json");
  tokenizer_ = load_tokenizer(has_tokenizer ? path_ : base_path_);
  if (has_tokenizer && base_path_ != path_) inherit_generation_config(*tokenizer_, base_path_);
  if (const auto* defined = dynamic_cast<const DefinedModel*>(base_.get())) {
    check_defined_weights(*weights_, *defined);
    defined->check_same_computation(config, source);
  } else {
    weights_->check(parameters_of(*base_));
  }
}

std::string ModelFolder::base_fingerprint() const {
  std::list<HostTensor> transposed;
  std::vector<std::span<const std::byte>> parts;
  for (const Parameter& parameter : parameters_of(*base_)) {
    if (parameter.transposed_as.empty()) {
      parts.push_back(stored_weight(parameter).bytes);
    } else {
      parts.emplace_back(transposed.emplace_back(weight(parameter)).bytes);
    }
  }
  return fmt::format("{:08x}", crc32_of_all(parts));
}

const Metadata& ModelFolder::metadata() const {
  if (adapter_) return adapter_->metadata();
  return packed_ ? packed_->metadata() : weights_->metadata();
}

TensorView ModelFolder::stored_weight(const Parameter& parameter) const {
  if (packed_) return packed_->view(parameter.name);
  return adapter_ && adapter_->has(parameter) ? adapter_->view(parameter) : weights_->view(parameter);
}

HostTensor ModelFolder::weight(const Parameter& parameter) const {
  if (adapter_ && adapter_->has_rows_of(parameter)) return merged_weight(parameter);
  const TensorView stored = stored_weight(parameter);
  return from_stored_layout(parameter, stored.to(stored.type.dtype));
}

HostTensor ModelFolder::merged_weight(const Parameter& parameter) const {
  HostTensor merged = from_stored_layout(parameter, stored_weight(parameter).to(DType::f32));
  if (adapter_) adapter_->merge_into(parameter, merged);
  return merged;
}

void ModelFolder::load_weights(Runtime& runtime) const {
  for (const Parameter& parameter : parameters_of(architecture())) {
    if (packed_ && is_low_bit(parameter)) {
      write_codes(runtime, parameter, read_packed_matrix(*packed_, parameter));
    } else if (adapter_ && adapter_->has_rows_of(parameter)) {
      write_weight(runtime, parameter, weight(parameter));
    } else {
      write_stored_weight(runtime, parameter, stored_weight(parameter));
    }
  }
}

}  // namespace whelp
