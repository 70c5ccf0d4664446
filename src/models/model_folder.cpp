#include "models/model_folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "formats/json.h"
#include "formats/messages.h"
#include "models/bdh_config.h"
#include "models/gpt2_config.h"
#include "models/packed_model.h"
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
           error ? error.message() : "it is neither a folder nor a regular file", kConfigFile, kWeightsFile);
  }
  if (has(kWeightsFile)) return folder / kWeightsFile;
  if (has("model.safetensors.index.json")) refuse("{} holds its weights in shards; save them as one file", name);
  if (has("pytorch_model.bin")) {
    refuse("{} holds its weights as a pickle, which is never loaded because it can run code; save them as {}", name,
           kWeightsFile);
  }
  refuse("{} is not a model folder: it has no {}", name, kWeightsFile);
}

SafetensorsFile open_packed_file(const fs::path& path) {
  try {
    SafetensorsFile file(path);
    if (!is_packed_model(file)) refuse("{} is a safetensors file, but not a packed model", quote_path(path));
    return file;
  } catch (const InputError& error) {
    refuse("{} (a model is a folder with {}, or a file from `whelp export --format packed`)", error.what(),
           kConfigFile);
  }
}

SafetensorsFile open_weights(const fs::path& path) {
  std::error_code error;
  return fs::is_regular_file(path, error) ? open_packed_file(path) : SafetensorsFile(find_weights(path));
}

std::unique_ptr<Architecture> read_architecture(const nlohmann::json& config, std::string_view source) {
  const nlohmann::json& type = member(config, "model_type");
  if (type == "gpt2") return std::make_unique<Gpt2>(read_gpt2_config(config, source));
  if (type == "bdh") return std::make_unique<Bdh>(read_bdh_config(config, source));
  refuse(R"({}: model_type is {}, but whelp runs only "gpt2" and "bdh")", source, excerpt(type));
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
    const auto fetch = [&runtime, parameter] {
      return to_stored_layout(parameter, read_weight(runtime, parameter).to(DType::f32));
    };
    tensors.push_back({parameter.name, {DType::f32, stored_shape(parameter)}, fetch});
  }
  Metadata all = metadata;
  all["format"] = "pt";
  write_safetensors(folder / kWeightsFile, tensors, all);
}

ModelFolder::ModelFolder(const fs::path& path) : weights_(open_weights(path)) {
  if (is_packed()) {
    architecture_ = read_architecture(packed_config(weights_), "the config in " + quote_path(weights_.path()));
    tokenizer_ = packed_tokenizer(weights_);
  } else {
    architecture_ = read_architecture(read_json_object(path / kConfigFile), quote_path(path / kConfigFile));
    tokenizer_ = load_tokenizer(path);
  }
  parameters_ = parameters_of(*architecture_);
  if (is_packed()) {
    check_packed_tensors(weights_, parameters_);
  } else {
    match_weights();
  }
  if (tokenizer_->size() > architecture_->vocabulary()) {
    refuse("{}: the tokenizer has {} tokens, but the model only {}; they do not belong together", quote_path(path),
           tokenizer_->size(), architecture_->vocabulary());
  }
}

bool ModelFolder::is_packed() const { return is_packed_model(weights_); }

void ModelFolder::match_weights() const {
  const std::string source = quote_path(weights_.path());
  std::set<std::string> used;
  for (const Parameter& parameter : parameters_) {
    const std::string key = key_of(parameter.name, weights_);
    const TensorType stored = weights_.type(key);
    if (!is_float(stored.dtype) || stored.shape != stored_shape(parameter)) {
      refuse("{}: tensor {} is {}, but {} calls for {}", source, quote(key), stored, kConfigFile,
             TensorType{is_float(stored.dtype) ? stored.dtype : DType::f32, stored_shape(parameter)});
    }
    used.insert(key);
  }
  const bool ties_head = std::ranges::find(parameters_, kEmbedding, &Parameter::name) != parameters_.end();
  for (const auto& [key, entry] : weights_.entries()) {
    if (used.contains(key) || is_mask(key)) continue;
    if (key != kHead || !ties_head) {
      refuse("{} has a tensor {}, for which {} has no place", source, quote(key), kConfigFile);
    }
    if (entry.bytes != weights_.entries().at(key_of(kEmbedding, weights_)).bytes) {
      refuse("{}: {} differs from the embedding, but {} ties the two", source, kHead, kConfigFile);
    }
  }
}

HostTensor ModelFolder::weight(const Parameter& parameter) const {
  return from_stored_layout(parameter, weights_.read(key_of(parameter.name, weights_)));
}

void ModelFolder::load_weights(Runtime& runtime) const {
  for (const Parameter& parameter : parameters_) {
    if (is_packed() && is_low_bit(parameter)) {
      write_codes(runtime, parameter, read_packed_matrix(weights_, parameter));
    } else {
      write_weight(runtime, parameter, weight(parameter));
    }
  }
}

}  // namespace whelp
