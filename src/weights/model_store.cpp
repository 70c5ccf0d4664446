#include "weights/model_store.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/checksum.h"
#include "io/files.h"
#include "io/gguf_file.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/registry.h"
#include "nn/limits.h"
#include "quant/block_matmuls.h"
#include "text/files/tokenizer_settings.h"
#include "weights/folder_source.h"
#include "weights/generation_config.h"
#include "weights/gguf_source.h"
#include "weights/packed_model.h"
#include "weights/rounded_base.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Between the parts of a fingerprint.
constexpr char kPartMark = ':';

bool exists_here(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

fs::path locate(const fs::path& model, const HubCallbacks& callbacks) {
  return model.is_absolute() ? model : locate_model(model.string(), ModelFiles::all, callbacks);
}

std::string lasting_name(const fs::path& model) { return (exists_here(model) ? lasting_path(model) : model).string(); }

/// Tells the formats apart.
std::unique_ptr<ModelSource> open_source(const fs::path& path) {
  if (is_gguf_file(path)) return open_gguf_model(path);
  std::error_code error;
  return fs::is_regular_file(path, error) ? open_packed_model(path) : open_model_folder(path);
}

/// The context may have grown under an adapter, which has no config.json to say so.
Architecture with_trained_context(const Architecture& base, const Metadata& metadata) {
  const auto trained = metadata.find(kContextKey);
  if (!base.family().context_may_grow || trained == metadata.end()) return base;
  int64_t context = 0;
  std::from_chars(trained->second.data(), trained->second.data() + trained->second.size(), context);
  return context > base.context() && context <= kMaxContext ? base.with({{"context", context}}) : base;
}

/// For an adapter's own tokenizer, which is often saved without the rest of the processor.
void inherit_processor(Tokenizer& tokenizer, const fs::path& base) {
  TokenizerInfo info = tokenizer.info();
  for (const char* name : kProcessorFiles) {
    if (info.files.contains(name) || !exists_here(base / name)) continue;
    parse_json_object(info.files[name] = read_file(base / name, kMaxJsonBytes), quote_path(base / name));
  }
  tokenizer.set_info(std::move(info));
}

/// Every device can look up rows of bf16 that fill whole words.
bool has_narrow_embeddings(const TensorSource& source, std::span<const Parameter> parameters) {
  return std::ranges::all_of(parameters, [&](const Parameter& table) {
    return !table.is_extra_embedding || (source.read(table).type.dtype == DType::bf16 && table.shape[1] % 2 == 0);
  });
}

}  // namespace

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

ModelStore::ModelStore(const fs::path& model, const HubCallbacks& callbacks,
                       const std::shared_ptr<const Definition>& definition, const Mix* mix)
    : path_(locate(model, callbacks)), base_path_(path_), base_name_(lasting_name(model)) {
  // A repository's weights are the model, whatever else another program has fetched of it.
  const bool is_whole_repository = !exists_here(model) && has_model_weights(path_);
  if (Adapter::is_in(path_) && !is_whole_repository) {
    open_adapter(definition, mix, callbacks);
  } else {
    open_base(definition, callbacks.on_notice);
    round_base(mix, callbacks.on_notice);
  }
  if (tokenizer_->size() > architecture().vocabulary()) {
    refuse("{}: the tokenizer has {} tokens, but the model only {}; they do not belong together", quote_path(path_),
           tokenizer_->size(), architecture().vocabulary());
  }
}

void ModelStore::open_base(const std::shared_ptr<const Definition>& definition, const NoticeCallback& on_notice) {
  source_ = open_source(base_path_);
  const nlohmann::json config = source_->config();
  architecture_ = read_architecture(config, source_->config_origin(), on_notice, definition);
  source_->expect(architecture());
  parameters_ = parameters_of(architecture());

  if (base_path_ != path_ && (exists_here(path_ / "tokenizer.json") || exists_here(path_ / "vocab.json"))) {
    tokenizer_ = load_model_tokenizer(path_);
    inherit_generation_config(*tokenizer_, base_path_);
    inherit_processor(*tokenizer_, base_path_);
  } else {
    tokenizer_ = source_->tokenizer();
  }

  try {
    source_->check(parameters_);
  } catch (const InputError& error) {
    if (!definition) throw;
    refuse("the definition gives other parameters than the model has; use the code that trained it ({})", error);
  }
  architecture().check_same_computation(config, source_->config_origin());
  architecture_ = architecture().with_narrow_embeddings(has_narrow_embeddings(*source_, parameters_));
  if (BlockTypes blocks = source_->block_types(parameters_); !blocks.empty()) {
    architecture_ = architecture().with_blocks(std::move(blocks));
    parameters_ = parameters_of(architecture());
  }
}

void ModelStore::round_base(const Mix* mix, const NoticeCallback& on_notice) {
  mix_ = mix;
  if (mix == nullptr) {
    read_base_ = rounded_weights(*source_, {});
    return;
  }
  if (const Family& family = architecture().family(); family.has_setting("quant")) {
    refuse("a {} has low-bit formats of its own: use {} in place of {}", family.title, option("quant", "int8"),
           mix->name);
  }
  BlockTypes held = architecture().blocks();
  BlockTypes types = block_types(architecture(), *mix);
  if (types.empty()) refuse("{} has no matrix whose rows are whole blocks of {}", quote_path(base_path_), mix->name);
  const auto is_rounded_twice = [&](const auto& type) {
    return held.contains(type.first) && held.at(type.first) != type.second;
  };
  if (const int64_t count = std::ranges::count_if(types, is_rounded_twice); count > 0) {
    notify(on_notice, "{} rounds {} of {} a second time, which adds to the first error", mix->name,
           counted(count, "tensor"), quote_path(base_path_));
  }
  types.merge(held);
  architecture_ = architecture().with_blocks(std::move(types));
  parameters_ = parameters_of(architecture());
  read_base_ = rounded_weights(*source_, architecture().blocks());
}

void ModelStore::round_as_trained(std::string_view trained_on, const Mix* mix, const NoticeCallback& on_notice) {
  if (trained_on.empty()) return round_base(mix, on_notice);
  const std::string_view name = trained_on.substr(1, trained_on.find(kPartMark, 1) - 1);
  round_base(mix != nullptr ? mix : find_mix(name), on_notice);
  if (rounding() == trained_on) return;
  if (mix == nullptr) {
    refuse("{} was trained on blocks of {} that this whelp does not make; {} runs it on other blocks",
           quote_path(path_), quote(name), option("quant", mix_ != nullptr ? name : "q8_0"));
  }
  notify(on_notice, "{} was trained on other blocks, of {}, so it may do worse on these", quote_path(path_),
         quote(name));
}

void ModelStore::open_adapter(const std::shared_ptr<const Definition>& definition, const Mix* mix,
                              const HubCallbacks& callbacks) {
  auto adapter = std::make_unique<Adapter>(path_);
  const bool knows_base = adapter->metadata().contains(kBaseFingerprintKey);
  const std::string trained_on = knows_base ? adapter->metadata().at(kBaseFingerprintKey) : "";
  const std::string checksum = trained_on.substr(0, trained_on.find(kPartMark));
  // Weights beside an adapter are either its base or the two merged. A fingerprint tells which; without one, the base
  // that the adapter names gives the right model in both cases.
  const bool has_weights = has_model_weights(path_);
  if (!has_weights || !knows_base) locate_base(adapter->base_name(), callbacks);
  open_base(definition, callbacks.on_notice);
  if (knows_base && checksum != weights_checksum()) {
    if (!has_weights) {
      refuse(
          "{} was trained on other weights than {} now holds; point base_model_name_or_path in its {} to the old ones",
          quote_path(path_), quote_path(base_path_), kAdapterConfigFile);
    }
    notify(callbacks.on_notice,
           "the adapter in {} is left out: the weights beside it are not its base, so they count as merged",
           quote_path(path_));
    return round_base(mix, callbacks.on_notice);
  }
  round_as_trained(trained_on.substr(checksum.size()), mix, callbacks.on_notice);
  if (const auto& multimodal = architecture().family().multimodal) {
    adapter->keep_to_text_model(*multimodal, callbacks.on_notice);
  }
  architecture_ = adapter->lay_over(with_trained_context(architecture(), adapter->metadata()), read_base_);
  parameters_ = parameters_of(architecture());
  adapter_ = std::move(adapter);
}

void ModelStore::locate_base(const std::string& name, const HubCallbacks& callbacks) {
  try {
    base_path_ = locate(name, callbacks);
    if (!exists_here(base_path_)) refuse("there is no file or folder {}", quote_path(base_path_));
    if (Adapter::is_in(base_path_) && !has_model_weights(base_path_)) {
      refuse("{} is an adapter too; merge it with {}", quote_path(base_path_),
             command("export", {option("format", "hf")}));
    }
  } catch (const InputError& error) {
    refuse("{}: base_model_name_or_path does not lead to a model: {}{}", quote_path(path_ / kAdapterConfigFile), error,
           has_model_weights(path_)
               ? R"(. If the weights beside it are merged, remove that file; if they are the base, set it to ".")"
               : "");
  }
  base_name_ = lasting_name(name);
}

std::string ModelStore::base_fingerprint() const { return weights_checksum() + rounding(); }

std::string ModelStore::rounding() const {
  if (mix_ == nullptr) return "";
  return fmt::format("{0}{1}{0}{2}", kPartMark, mix_->name, rounding_fingerprint(*source_, architecture().base()));
}

std::string ModelStore::weights_checksum() const {
  std::vector<StoredWeight> weights;
  std::vector<std::span<const std::byte>> parts;
  for (const Parameter& parameter : parameters_of(architecture().base())) {
    for (const StoredWeight& part : source_->read_parts(parameter)) {
      parts.push_back(weights.emplace_back(parameter.transposed_as.empty() ? part : floats_of(parameter, part)).bytes);
      if (part.scales) parts.push_back(part.scales->bytes);
    }
  }
  return fmt::format("{:08x}", crc32_of_all(parts));
}

bool ModelStore::is_packed() const {
  return std::ranges::any_of(parameters_of(architecture().base()), [&](const Parameter& parameter) {
    return source_->read_parts(parameter).front().scales.has_value();
  });
}

HostTensor ModelStore::merged_weight(const Parameter& parameter) const {
  HostTensor merged = converted(weight(parameter), DType::f32);
  if (adapter_) adapter_->merge_into(parameter, merged);
  return merged;
}

void ModelStore::load_weights(Runtime& runtime) const {
  whelp::load_weights(runtime, parameters_, [&](const Parameter& parameter) {
    // A plan that holds floats in the place of blocks must get the rounded values too.
    const auto kept = runtime.variables().find(kept_name(parameter));
    const bool holds_blocks = kept != runtime.variables().end() && is_blocks(kept->second.dtype);
    return holds_blocks ? weight_to_load(parameter) : stored_weight(parameter);
  });
}

}  // namespace whelp
