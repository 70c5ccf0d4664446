#include "models/model_saving.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/files.h"
#include "formats/json.h"
#include "models/adapter.h"
#include "models/passes.h"
#include "models/stored_weights.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kGenerationFile = "generation_config.json";

/// transformers takes these from the model's configs, and not from its tokenizer.
json token_ids(const TokenRoles& roles) {
  json ids = json::object();
  if (roles.begin) ids["bos_token_id"] = *roles.begin;
  if (!roles.ends.empty()) ids["eos_token_id"] = roles.ends.size() == 1 ? json(roles.ends.front()) : json(roles.ends);
  if (roles.padding) ids["pad_token_id"] = *roles.padding;
  return ids;
}

/// With the settings for sampling that the model came with.
json generation_config(const Tokenizer& tokenizer, const json& ids) {
  const auto kept = tokenizer.info().files.find(kGenerationFile);
  json config =
      kept == tokenizer.info().files.end() ? json::object() : parse_json_object(kept->second, kGenerationFile);
  config.update(ids);
  return config;
}

}  // namespace

const char* weights_file_of(const Architecture& model) {
  return dynamic_cast<const Lora*>(&model) != nullptr ? kAdapterWeightsFile : kWeightsFile;
}

void describe_model(const fs::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                    const std::string& base) {
  create_folder(folder);
  const json ids = token_ids(tokenizer.roles());
  if (const auto* lora = dynamic_cast<const Lora*>(&model)) {
    if (base.empty()) fail("an adapter cannot be saved without the name of its base model");
    write_json(folder / kAdapterConfigFile, adapter_config_json(*lora, base));
  } else {
    json config = model.config_json();
    config.update(ids);
    write_json(folder / kConfigFile, config);
  }
  save_tokenizer(folder, tokenizer);
  if (!ids.empty()) write_json(folder / kGenerationFile, generation_config(tokenizer, ids));
}

void save_model_folder(const fs::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const WeightSource& weight_of, const Metadata& metadata, const std::string& base) {
  describe_model(folder, model, tokenizer, base);
  const bool is_adapter = dynamic_cast<const Lora*>(&model) != nullptr;
  std::vector<TensorToWrite> tensors;
  for (const Parameter& parameter : parameters_of(model)) {
    if (is_adapter && !parameter.trainable) continue;
    const auto fetch = [&weight_of, parameter] { return to_stored_layout(parameter, in_f32(weight_of(parameter))); };
    tensors.push_back(
        {(is_adapter ? kAdapterPrefix : "") + parameter.name, {DType::f32, stored_shape(parameter)}, fetch});
  }
  Metadata all = metadata;
  all["format"] = "pt";
  write_safetensors(folder / weights_file_of(model), tensors, all);
}

void save_model_folder(const fs::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const Runtime& runtime, const Metadata& metadata, const std::string& base) {
  const auto weight_of = [&](const Parameter& parameter) { return read_weight(runtime, parameter); };
  save_model_folder(folder, model, tokenizer, weight_of, metadata, base);
}

}  // namespace whelp
