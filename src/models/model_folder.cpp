#include "models/model_folder.h"

#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "formats/json.h"
#include "formats/messages.h"
#include "models/gpt2_config.h"
#include "models/passes.h"
#include "models/weights.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// A model that was saved without its head lacks this in its keys.
constexpr std::string_view kBodyPrefix = "transformer.";
constexpr const char* kEmbedding = "transformer.wte.weight";
constexpr const char* kHead = "lm_head.weight";

fs::path find_weights(const fs::path& folder) {
  std::error_code error;
  const auto has = [&](const char* name) { return fs::exists(folder / name, error); };
  const std::string name = quote_path(folder);
  if (!fs::is_directory(folder, error)) {
    refuse("{} is not a model folder: {}; give a folder that holds {} and {}, such as a run's --out", name,
           error ? error.message() : "it is a file", kConfigFile, kWeightsFile);
  }
  if (has(kWeightsFile)) return folder / kWeightsFile;
  if (has("model.safetensors.index.json")) refuse("{} holds its weights in shards; save them as one file", name);
  if (has("pytorch_model.bin")) {
    refuse("{} holds its weights as a pickle, which is never loaded because it can run code; save them as {}", name,
           kWeightsFile);
  }
  refuse("{} is not a model folder: it has no {}", name, kWeightsFile);
}

std::unique_ptr<Architecture> read_architecture(const fs::path& path) {
  const nlohmann::json config = read_json_object(path);
  const nlohmann::json& type = member(config, "model_type");
  if (type != "gpt2") refuse("{}: model_type is {}, but whelp runs only \"gpt2\"", quote_path(path), excerpt(type));
  return std::make_unique<Gpt2>(read_gpt2_config(config, quote_path(path)));
}

std::string key_of(const std::string& name, const SafetensorsFile& weights) {
  if (weights.entries().contains(name)) return name;
  if (name.starts_with(kBodyPrefix)) {
    if (std::string bare = name.substr(kBodyPrefix.size()); weights.entries().contains(bare)) return bare;
  }
  if (name == kEmbedding && weights.entries().contains(kHead)) return kHead;
  refuse("{} has no tensor {}, which {} calls for", quote_path(weights.path()), quote(name), kConfigFile);
}

/// Older versions of transformers saved the causal mask with the weights.
bool is_mask(std::string_view key) { return key.ends_with(".attn.bias") || key.ends_with(".attn.masked_bias"); }

}  // namespace

void save_model_folder(const fs::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const Runtime& runtime, const Metadata& metadata) {
  create_folder(folder);
  write_json(folder / kConfigFile, model.config_json());
  save_tokenizer(folder, tokenizer);

  std::vector<TensorToWrite> tensors;
  for (const Parameter& parameter : parameters_of(model)) {
    const auto fetch = [&runtime, parameter] { return read_weight(runtime, parameter).to(DType::f32); };
    tensors.push_back({parameter.name, {DType::f32, parameter.shape}, fetch});
  }
  Metadata all = metadata;
  all["format"] = "pt";
  write_safetensors(folder / kWeightsFile, tensors, all);
}

ModelFolder::ModelFolder(const fs::path& folder)
    : weights_(find_weights(folder)),
      architecture_(read_architecture(folder / kConfigFile)),
      tokenizer_(load_tokenizer(folder)) {
  match_weights();
  if (tokenizer_->size() > architecture_->vocabulary()) {
    refuse("{}: the tokenizer has {} tokens, but the model only {}; they do not belong together", quote_path(folder),
           tokenizer_->size(), architecture_->vocabulary());
  }
}

void ModelFolder::match_weights() {
  const std::string source = quote_path(weights_.path());
  std::set<std::string> used;
  for (const Parameter& parameter : parameters_of(*architecture_)) {
    const std::string key = key_of(parameter.name, weights_);
    const TensorType stored = weights_.type(key);
    if (!is_float(stored.dtype) || stored.shape != parameter.shape) {
      refuse("{}: tensor {} is {}, but {} calls for {}", source, quote(key), stored, kConfigFile,
             TensorType{is_float(stored.dtype) ? stored.dtype : DType::f32, parameter.shape});
    }
    used.insert(key);
    parameters_.push_back({parameter, key});
  }
  for (const auto& [key, entry] : weights_.entries()) {
    if (used.contains(key) || is_mask(key)) continue;
    if (key != kHead) refuse("{} has a tensor {}, for which {} has no place", source, quote(key), kConfigFile);
    if (entry.bytes != weights_.entries().at(key_of(kEmbedding, weights_)).bytes) {
      refuse("{}: {} differs from the embedding, but {} ties the two", source, kHead, kConfigFile);
    }
  }
}

void ModelFolder::load_weights(Runtime& runtime) const {
  for (const auto& [parameter, key] : parameters_) write_weight(runtime, parameter, weights_.read(key));
}

}  // namespace whelp
