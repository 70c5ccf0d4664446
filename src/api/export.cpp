#include "whelp/export.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "api/adapter_export.h"
#include "api/gguf_export.h"
#include "core/error.h"
#include "core/mentions.h"
#include "io/gguf_format.h"
#include "io/messages.h"
#include "text/files/tokenizer_settings.h"
#include "weights/model_saving.h"
#include "weights/model_store.h"
#include "weights/packed_model.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Whether whelp or transformers would read a file of this name as a part of its folder's model.
bool is_model_file(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {kConfigFile, kWeightsFile, kShardIndexFile, kAdapterConfigFile, kAdapterWeightsFile, "generation_config.json",
       "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
       "merges.txt", "tokenizer.model", "chat_template.jinja"});
  return std::ranges::find(kNames, name) != kNames.end() || std::ranges::count(kProcessorFiles, name) > 0 ||
         (name.starts_with("model-") && name.ends_with(".safetensors"));
}

bool is_part_of(const ModelStore& source, const fs::path& file) {
  std::error_code error;
  if (fs::equivalent(file, source.base_path(), error)) return true;
  if (const auto shard = GgufShard::parse(source.base_path().filename().string())) {
    for (int number = 1; number <= shard->count; ++number) {
      if (fs::equivalent(file, source.base_path().parent_path() / shard->name_of(number), error)) return true;
    }
  }
  for (const fs::path& folder : {source.path(), source.base_path()}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename().string();
      const bool is_needed = is_model_file(name) || name == "run.toml" || name == "metrics.jsonl";
      if (is_needed && fs::equivalent(file, entry.path(), error)) return true;
    }
  }
  return false;
}

/// For the formats that are one file. Creates the folder that it goes in.
void prepare_file(const ModelStore& source, const ExportOptions& options) {
  if (options.out.empty()) refuse("name the file to write with {}", option("out"));
  const Phrase name = phrase("{} {}", option("out"), quote_path(options.out));
  std::error_code error;
  if (!options.out.has_filename() || fs::is_directory(options.out, error)) {
    refuse("{} is a folder, but a {} model is one file; name the file", name, options.format);
  }
  if (fs::exists(fs::symlink_status(options.out, error))) {
    if (!fs::is_regular_file(options.out, error)) refuse("{} is not a regular file; choose another name", name);
    if (is_part_of(source, options.out)) {
      refuse("{} is a part of the model that is being exported; choose another name", name);
    }
    if (!options.force)
      refuse("{} exists already; choose another name, or add {} to replace it", name, option("force", true));
  }
  if (options.out.has_parent_path()) create_folder(options.out.parent_path());
}

void check_folder(const ModelStore& source, const ExportOptions& options) {
  if (options.out.empty()) refuse("name the folder to write with {}", option("out"));
  const Phrase name = phrase("{} {}", option("out"), quote_path(options.out));
  std::error_code error;
  if (!fs::exists(fs::symlink_status(options.out, error))) return;
  if (!fs::is_directory(options.out, error)) refuse("{} is not a folder; choose another name", name);
  if (fs::equivalent(options.out, source.path(), error) || fs::equivalent(options.out, source.base_path(), error)) {
    refuse("{} holds the model that is being exported; choose another name", name);
  }
  if (fs::exists(options.out / "run.toml", error)) refuse("{} holds a run; choose another name", name);
  if (!options.force && !fs::is_empty(options.out, error)) {
    refuse("{} is not empty; choose another name, or add {} to replace the model in it", name, option("force", true));
  }
}

/// A model is written inside its folder but apart, so that a failure leaves what was there.
class StagedFolder {
 public:
  explicit StagedFolder(const fs::path& target) : target_(target), path_(target / ".whelp-export") {
    fs::remove_all(path_);
    create_folder(path_);
  }
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

  /// Gives the bytes of the new files. The old weights go first and the new ones come last, so that the folder is
  /// never a mix that loads.
  int64_t commit() {
    fs::remove(target_ / kWeightsFile);
    for (const fs::path& name : names_in(target_)) {
      // Without their index, old shards are not read.
      if (is_model_file(name.string()) && !name.string().starts_with("model-")) fs::remove(target_ / name);
    }
    std::vector<fs::path> names = names_in(path_);
    std::ranges::partition(names, [](const fs::path& name) { return name != kWeightsFile; });
    int64_t bytes = 0;
    for (const fs::path& name : names) {
      bytes += static_cast<int64_t>(fs::file_size(path_ / name));
      fs::rename(path_ / name, target_ / name);
    }
    return bytes;
  }

 private:
  static std::vector<fs::path> names_in(const fs::path& folder) {
    std::vector<fs::path> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
    return names;
  }

  fs::path target_;
  fs::path path_;
};

WeightReader merged_weights(const ModelStore& source) {
  return [&source](const Parameter& parameter) {
    // No adapter changes one, and a copy in f32 may take many gigabytes.
    return parameter.is_extra_embedding ? source.weight(parameter) : source.merged_weight(parameter);
  };
}

Exported export_folder(ModelStore& source, const ExportOptions& options, const NoticeCallback& /*on_notice*/) {
  if (!options.quant.empty()) refuse("{} writes f32 weights; leave {} out", option("format", "hf"), option("quant"));
  check_folder(source, options);
  create_folder(options.out);
  try {
    StagedFolder folder(options.out);
    save_model_folder(folder.path(), source.architecture().base().with_blocks({}), source.tokenizer(),
                      merged_weights(source), {.carried = source.carried()});
    return {options.out, folder.commit()};
  } catch (const fs::filesystem_error& error) {
    fail("cannot write {}: {}", quote_path(error.path1()), error.code().message());
  }
}

bool can_be_packed(const Architecture& model) { return model.family().has_setting("quant"); }

void check_has_gguf(const ModelStore& source) {
  if (const Architecture& model = source.architecture(); !model.has_gguf()) {
    refuse("llama.cpp cannot run the {} model in {}; {} writes it for whelp", model.family().title,
           quote_path(source.path()), option("format", can_be_packed(model) ? "packed" : "hf"));
  }
}

Exported export_gguf(ModelStore& source, const ExportOptions& options, const NoticeCallback& on_notice) {
  check_has_gguf(source);
  const Mix* mix = mix_to_export(options);
  prepare_file(source, options);
  return export_gguf_file(source, mix, options, on_notice);
}

Exported export_adapter(ModelStore& source, const ExportOptions& options, const NoticeCallback& on_notice) {
  check_has_gguf(source);
  if (!source.architecture().lora()) {
    refuse("{} is not a LoRA adapter; {} writes a whole model", quote_path(source.path()), option("format", "gguf"));
  }
  if (!options.quant.empty() && find_mix(options.quant) == nullptr) {
    refuse("with {}, {} rounds the base, and takes {}, not {}", option("format", "gguf-lora"), option("quant"),
           mix_names(), quote(options.quant));
  }
  prepare_file(source, options);
  const std::optional<fs::path> base = base_to_write(source, options.out);
  if (base) prepare_file(source, {.format = options.format, .out = *base, .force = options.force});
  return export_adapter_files(source, base, options, on_notice);
}

/// With all its low-bit matrices in the format that `quant` names.
Architecture rounded(const Architecture& model, const std::string& quant, const NoticeCallback& on_notice) {
  if (quant != "int8" && quant != "ternary" && quant != "binary") {
    refuse("{} takes int8, ternary or binary, not {}", option("quant"), quote(quant));
  }
  Architecture result = model.with({{"quant", quant}});
  if (result.config_json() != model.config_json()) {
    notify(
        on_notice,
        "rounding to {} after training, which can cost much more than training with {}: compare the two models with {}",
        quant, option("quant", quant), command("eval"));
  }
  return result;
}

Exported export_packed(ModelStore& source, const ExportOptions& options, const NoticeCallback& on_notice) {
  const Architecture trained = source.architecture().base();
  if (!can_be_packed(trained)) {
    refuse("{} is for models with low-bit matrices, and the {} model in {} has no such form",
           option("format", "packed"), trained.family().title, quote_path(source.path()));
  }
  const Architecture model = options.quant.empty() ? trained : rounded(trained, options.quant, on_notice);
  if (std::ranges::none_of(parameters_of(model), is_low_bit)) {
    refuse(
        "{} has only float matrices, so there is nothing to pack; train it further with {}, or add {} to round it as "
        "it is",
        quote_path(source.path()), command("train", {option("quant", "ternary")}), option("quant", "int8"));
  }
  prepare_file(source, options);
  write_packed_model(options.out, model, source.tokenizer(), merged_weights(source));
  return {options.out, static_cast<int64_t>(fs::file_size(options.out))};
}

struct Format {
  std::string_view name;
  Exported (*write)(ModelStore& source, const ExportOptions& options, const NoticeCallback& on_notice);
};
constexpr auto kFormats = std::to_array<Format>(
    {{"hf", export_folder}, {"gguf", export_gguf}, {"gguf-lora", export_adapter}, {"packed", export_packed}});

const Format& format_named(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &Format::name);
  if (found != kFormats.end()) return *found;
  std::vector<Phrase> choices;
  choices.reserve(std::size(kFormats));
  for (const Format& format : kFormats) choices.push_back(option("format", format.name));
  if (name.empty()) refuse("name the format to write: {}", joined(choices, " or "));
  refuse("whelp cannot write {} {}; use {}", option("format"), quote(name), joined(choices, " or "));
}

}  // namespace

Exported export_model(const fs::path& model, const ExportOptions& options, const NoticeCallback& on_notice) {
  const Format& format = format_named(options.format);
  if (!options.calibrate.empty() && format.name != "gguf") {
    refuse("{} is for {}; leave it out", option("calibrate"), option("format", "gguf"));
  }
  const Mix* of_base = format.name == "gguf-lora" ? find_mix(options.quant) : nullptr;
  ModelStore source(model, hub_notices(on_notice, options.should_stop), options.definition, of_base);
  if (source.architecture().lora() && std::ranges::any_of(source.parameters(), is_low_bit)) {
    refuse(
        "the adapter in {} cannot be merged, since rounding the sum to low-bit weights would undo it; run it as it is",
        quote_path(model));
  }
  if (source.is_packed()) refuse("{} is packed already; export the folder that it came from", quote_path(model));
  return format.write(source, options, on_notice);
}

}  // namespace whelp
