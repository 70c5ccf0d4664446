#include "weights/stored_weights.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/trainable_tokens.h"
#include "weights/weights.h"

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
    refuse("{} is not a model folder: {}; give a folder that holds {} and {}, such as a run's --out", name,
           error ? error.message() : "it is neither a folder nor a regular file", kConfigFile, kWeightsFile);
  }
  if (has(folder, "pytorch_model.bin") || has(folder, "pytorch_model.bin.index.json")) {
    refuse("{} holds its weights as a pickle, which is never loaded because it can run code; save them as {}", name,
           kWeightsFile);
  }
  refuse("{} is not a model folder: it has no {} and no {}", name, kWeightsFile, kShardIndexFile);
}

bool is_file_name(std::string_view name) {
  constexpr std::string_view kSeparators("/\\\0", 3);
  return !name.empty() && name != "." && name != ".." && name.find_first_of(kSeparators) == std::string_view::npos;
}

}  // namespace

bool StoredWeights::are_in(const fs::path& folder) { return has(folder, kWeightsFile) || has(folder, kShardIndexFile); }

StoredWeights::StoredWeights(const fs::path& folder) {
  if (!are_in(folder)) refuse_folder(folder);
  if (!has(folder, kWeightsFile)) {
    open_shards(folder);
    return;
  }
  source_ = quote_path(folder / kWeightsFile);
  for (const auto& [key, entry] : files_.emplace_back(folder / kWeightsFile).entries()) places_[key] = 0;
}

void StoredWeights::open_shards(const fs::path& folder) {
  source_ = quote_path(folder / kShardIndexFile);
  const nlohmann::json index = read_json_object(folder / kShardIndexFile);
  const nlohmann::json& shard_of = member(index, "weight_map");
  if (!shard_of.is_object() || shard_of.empty()) refuse("{} is damaged: it has no weight_map", source_);

  std::map<std::string, size_t> opened;
  for (const auto& item : shard_of.items()) {
    const auto* name = item.value().get_ptr<const std::string*>();
    if (name == nullptr || !is_file_name(*name)) {
      refuse("{} puts tensor {} in {}, which is not the name of a file in its folder", source_, quote(item.key()),
             excerpt(item.value()));
    }
    const auto [shard, is_new] = opened.emplace(*name, files_.size());
    if (is_new) {
      if (std::error_code error; !fs::exists(folder / *name, error)) {
        refuse("{} names the shard {}, which is missing; copy or download it again", source_, quote(*name));
      }
      files_.emplace_back(folder / *name);
    }
    if (!files_[shard->second].entries().contains(item.key())) {
      refuse("{} puts tensor {} in {}, which lacks it", source_, quote(item.key()), quote(*name));
    }
    places_[item.key()] = shard->second;
  }
}

std::string StoredWeights::key_of(const std::string& name) const {
  if (places_.contains(name)) return name;
  // A model that was saved without its head lacks the first part of each name.
  for (const std::string_view prefix : {"transformer.", "model."}) {
    if (name.starts_with(prefix) && places_.contains(name.substr(prefix.size()))) return name.substr(prefix.size());
  }
  if (is_embedding(name) && places_.contains(kHead)) return kHead;
  refuse("{} has no tensor {}, which {} calls for{}", source_, quote(name), kConfigFile,
         name == kHead ? " unless tie_word_embeddings is true" : "");
}

void StoredWeights::check(std::span<const Parameter> parameters) const {
  std::set<std::string> used;
  std::string embedding;
  for (const Parameter& parameter : parameters) {
    const std::string key = key_of(parameter.name);
    check_stored_type(file_of(key), key, stored_shape(parameter), kConfigFile);
    if (is_embedding(parameter.name)) embedding = key;
    if (!used.insert(key).second)
      refuse("{} has a head but no embedding, and {} does not tie them", source_, kConfigFile);
  }
  const auto bytes = [&](const std::string& key) { return file_of(key).entries().at(key).bytes; };
  for (const auto& [key, place] : places_) {
    if (used.contains(key) || is_buffer(key)) continue;
    if (key != kHead || embedding.empty()) {
      refuse("{} has a tensor {}, for which {} has no place", source_, quote(key), kConfigFile);
    }
    if (bytes(key) != bytes(embedding)) {
      refuse("{}: {} differs from the embedding, but {} ties the two; set tie_word_embeddings to false to use both",
             source_, kHead, kConfigFile);
    }
  }
}

TensorView StoredWeights::view(const Parameter& parameter) const {
  const std::string key = key_of(parameter.name);
  return file_of(key).view(key);
}

void check_stored_type(const SafetensorsFile& file, const std::string& key, const Shape& shape,
                       std::string_view config) {
  const TensorType stored = file.type(key);
  if (is_float(stored.dtype) && stored.shape == shape) return;
  refuse("{}: tensor {} is {}, but {} calls for {}", quote_path(file.path()), quote(key), stored, config,
         TensorType{is_float(stored.dtype) ? stored.dtype : DType::f32, shape});
}

}  // namespace whelp
