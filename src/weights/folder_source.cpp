#include "weights/folder_source.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/registry.h"
#include "text/files/gguf_vocabulary.h"
#include "weights/expert_tensors.h"
#include "weights/packed_ternary.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Older versions of transformers saved the causal mask and the rotary frequencies with the weights.
bool is_buffer(std::string_view key) {
  return key.ends_with(".attn.bias") || key.ends_with(".attn.masked_bias") || key.ends_with("rotary_emb.inv_freq");
}

/// A link that leads nowhere counts, so that it is named when it is opened.
bool has(const fs::path& folder, const char* name) {
  std::error_code error;
  return fs::exists(fs::symlink_status(folder / name, error));
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  const std::string name = quote_path(folder);
  if (std::error_code error; !fs::is_directory(folder, error)) {
    refuse("{} is not a model folder: {}; give a folder that holds {} and {}, such as a run's {}", name,
           error ? error.message() : "it is neither a folder nor a regular file", kConfigFile, kWeightsFile,
           option("out"));
  }
  if (has(folder, "pytorch_model.bin") || has(folder, "pytorch_model.bin.index.json")) {
    refuse("{} holds its weights as a pickle, which is never loaded because it can run code; save them as {}", name,
           kWeightsFile);
  }
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() != ".gguf") continue;
    refuse("{} is not a model folder; name one of its GGUF files, such as {}", name, quote_path(entry.path()));
  }
  refuse("{} is not a model folder: it has no {} and no {}", name, kWeightsFile, kShardIndexFile);
}

bool is_file_name(std::string_view name) {
  constexpr std::string_view kSeparators("/\\\0", 3);
  return !name.empty() && name != "." && name != ".." && name.find_first_of(kSeparators) == std::string_view::npos;
}

class FolderSource final : public ModelSource {
 public:
  explicit FolderSource(fs::path folder);

  [[nodiscard]] nlohmann::json config() const override { return read_json_object(folder_ / kConfigFile); }
  [[nodiscard]] std::string config_origin() const override { return quote_path(folder_ / kConfigFile); }
  [[nodiscard]] std::unique_ptr<Tokenizer> tokenizer() const override { return load_model_tokenizer(folder_); }
  [[nodiscard]] const Metadata& metadata() const override { return files_.front().metadata(); }
  [[nodiscard]] StoredWeight read(const Parameter& parameter) const override;
  [[nodiscard]] std::vector<StoredWeight> read_parts(const Parameter& parameter) const override;
  void expect(const Architecture& model) override;
  [[nodiscard]] std::vector<TensorToWrite> carried() const override;

 private:
  [[nodiscard]] Names names() const override { return {listing_, kConfigFile}; }
  [[nodiscard]] std::vector<std::string> keys() const override { return keys_of(places_); }
  [[nodiscard]] TensorType type(const std::string& key) const override { return view(key).type; }
  [[nodiscard]] std::vector<Entry> entries_for(const Parameter& parameter) const override;
  [[nodiscard]] bool is_spare(const std::string& key, std::span<const Parameter> parameters) const override {
    return is_buffer(key) || carried_.contains(key) ||
           (key == key_for(kHeadKey) && std::ranges::any_of(parameters, &Parameter::is_embedding));
  }
  void check_contents(std::span<const Parameter> parameters) const override;

  void open_shards();
  /// Of a tensor, by its name in the text model.
  [[nodiscard]] std::string key_for(const std::string& name) const;
  [[nodiscard]] std::string key_of(const Parameter& parameter) const;
  /// Each expert has tensors of its own.
  [[nodiscard]] bool is_split(const Parameter& parameter) const {
    return parameter.is_of_experts() && !places_.contains(key_of(parameter));
  }
  [[nodiscard]] TensorView view(const std::string& key) const { return files_[places_.at(key)].view(key); }

  fs::path folder_;
  /// The one file or the index, quoted.
  std::string listing_;
  std::vector<SafetensorsFile> files_;
  /// Each key's index in files_.
  std::map<std::string, size_t> places_;
  /// The keys of a multimodal checkpoint, by their names in its text model.
  std::map<std::string, std::string> text_keys_;
  std::set<std::string> carried_;
};

FolderSource::FolderSource(fs::path folder) : folder_(std::move(folder)) {
  if (!has(folder_, kWeightsFile)) {
    open_shards();
    return;
  }
  listing_ = quote_path(folder_ / kWeightsFile);
  for (const auto& [key, entry] : files_.emplace_back(folder_ / kWeightsFile).entries()) places_[key] = 0;
}

void FolderSource::open_shards() {
  listing_ = quote_path(folder_ / kShardIndexFile);
  const nlohmann::json index = read_json_object(folder_ / kShardIndexFile);
  const nlohmann::json& shard_of = member(index, "weight_map");
  if (!shard_of.is_object() || shard_of.empty()) refuse("{} is damaged: it has no weight_map", listing_);

  std::map<std::string, size_t> opened;
  for (const auto& item : shard_of.items()) {
    const auto* name = item.value().get_ptr<const std::string*>();
    if (name == nullptr || !is_file_name(*name)) {
      refuse("{} puts tensor {} in {}, which is not the name of a file in its folder", listing_, quote(item.key()),
             excerpt(item.value()));
    }
    const auto [shard, is_new] = opened.emplace(*name, files_.size());
    if (is_new) {
      if (std::error_code error; !fs::exists(folder_ / *name, error)) {
        refuse("{} names the shard {}, which is missing; copy or download it again", listing_, quote(*name));
      }
      files_.emplace_back(folder_ / *name);
    }
    if (!files_[shard->second].entries().contains(item.key())) {
      refuse("{} puts tensor {} in {}, which lacks it", listing_, quote(item.key()), quote(*name));
    }
    places_[item.key()] = shard->second;
  }
}

void FolderSource::expect(const Architecture& model) {
  for (const auto& [key, place] : places_) {
    if (model.carries(key)) carried_.insert(key);
    if (model.family().multimodal) text_keys_.emplace(text_model_name(key), key);
  }
}

std::vector<TensorToWrite> FolderSource::carried() const {
  std::vector<TensorToWrite> tensors;
  tensors.reserve(carried_.size());
  for (const std::string& key : carried_) tensors.push_back(unchanged(files_[places_.at(key)], key));
  return tensors;
}

std::string FolderSource::key_for(const std::string& name) const {
  if (const auto found = text_keys_.find(name); found != text_keys_.end()) return found->second;
  // A model that was saved without its head lacks the first part of each name.
  for (const std::string_view prefix : {"", "transformer.", "model."}) {
    if (name.starts_with(prefix) && places_.contains(name.substr(prefix.size()))) return name.substr(prefix.size());
  }
  return name;
}

std::string FolderSource::key_of(const Parameter& parameter) const {
  const std::string key = key_for(parameter.name);
  const std::string head = key_for(kHeadKey);
  return parameter.is_embedding && !places_.contains(key) && places_.contains(head) ? head : key;
}

std::vector<TensorSource::Entry> FolderSource::entries_for(const Parameter& parameter) const {
  if (is_stored_as_codes(parameter)) return packed_ternary_entries(parameter, key_of(parameter));
  if (!is_split(parameter)) return {{key_of(parameter), {DType::f32, stored_shape(parameter)}}};
  std::vector<Entry> entries;
  for (const std::string& name : expert_keys(parameter, parameter.name)) {
    entries.push_back({key_for(name), {DType::f32, expert_part_shape(parameter)}});
  }
  return entries;
}

StoredWeight FolderSource::read(const Parameter& parameter) const {
  std::vector<StoredWeight> parts = read_parts(parameter);
  return is_split(parameter) ? joined_experts(parameter, parts) : std::move(parts.front());
}

std::vector<StoredWeight> FolderSource::read_parts(const Parameter& parameter) const {
  std::vector<StoredWeight> parts;
  if (is_stored_as_codes(parameter)) {
    const std::string key = key_of(parameter);
    parts.emplace_back(read_packed_ternary(parameter, view(key), view(ternary_scale_key(key))));
  } else {
    for (const Entry& entry : entries_for(parameter)) parts.emplace_back(view(entry.key));
  }
  return parts;
}

/// A tied table may be saved as the embedding, as the head, or as both.
void FolderSource::check_contents(std::span<const Parameter> parameters) const {
  const auto embedding = std::ranges::find_if(parameters, &Parameter::is_embedding);
  const std::string head = key_for(kHeadKey);
  if (embedding == parameters.end() || !places_.contains(head)) return;
  const bool is_tied = std::ranges::count(parameters, kHeadKey, &Parameter::name) == 0;
  if (!is_tied && embedding->name != kHeadKey && key_of(*embedding) == head) {
    refuse("{} has a head but no embedding, and {} does not tie them", listing_, kConfigFile);
  }
  const auto bytes = [&](const std::string& key) { return files_[places_.at(key)].entries().at(key).bytes; };
  if (is_tied && key_of(*embedding) != head && bytes(head) != bytes(key_of(*embedding))) {
    refuse("{}: {} differs from the embedding, but {} ties the two; set tie_word_embeddings to false to use both",
           listing_, head, kConfigFile);
  }
}

}  // namespace

bool has_model_weights(const fs::path& model) {
  return has(model, kWeightsFile) || has(model, kShardIndexFile) || is_gguf_file(model);
}

fs::path lasting_path(const fs::path& model) {
  if (!is_gguf_file(model)) return fs::canonical(model);
  return fs::canonical(fs::absolute(model).parent_path()) / model.filename();
}

std::unique_ptr<Tokenizer> load_model_tokenizer(const fs::path& model) {
  if (is_gguf_file(model)) return read_gguf_tokenizer(GgufFile(model));
  return load_tokenizer(model, [](std::string_view model_type) {
    const Family* family = find_family(model_type);
    return family == nullptr ? std::string_view() : family->tokenizer_class;
  });
}

std::unique_ptr<ModelSource> open_model_folder(const fs::path& folder) {
  if (!has_model_weights(folder)) refuse_folder(folder);
  return std::make_unique<FolderSource>(folder);
}

}  // namespace whelp
