#include "weights/model_saving.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/files.h"
#include "io/json.h"
#include "models/trainable_tokens.h"
#include "weights/adapter.h"
#include "weights/expert_factors.h"
#include "weights/expert_tensors.h"
#include "weights/folder_source.h"
#include "weights/token_rows.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kGenerationFile = "generation_config.json";
constexpr const char* kDtypeKey = "dtype";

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

void describe_dtype(json& config, DType dtype) {
  // A multimodal checkpoint's config has kept those of the files that it came from.
  if (config.contains(kTextConfigKey)) {
    for (const char* key : {kDtypeKey, "torch_dtype"}) {
      config.erase(key);
      config[kTextConfigKey].erase(key);
    }
    config[kDtypeKey] = "float32";
  }
  if (dtype != DType::f32) config[kDtypeKey] = dtype == DType::f16 ? "float16" : "bfloat16";
}

std::string key_in_files(const Architecture& model, const std::string& name) {
  if (model.lora()) return kAdapterPrefix + model.name_in_class(name);
  return model.multimodal() != nullptr ? model.multimodal()->key_of(name) : name;
}

std::vector<TensorToWrite> tensors_of(const Architecture& model, const Parameter& parameter,
                                      const WeightReader& weight_of, DType dtype) {
  if (model.lora() && parameter.is_of_experts()) {
    const StoredFactor factor(parameter, *model.lora());
    const auto fetch = [=, &weight_of] { return converted(factor.to_peft(weight_of(parameter)), dtype); };
    return {{key_in_files(model, factor.name()), {dtype, factor.shape()}, fetch}};
  }
  const auto fetch = [=, &weight_of] { return converted(to_stored_layout(parameter, weight_of(parameter)), dtype); };
  const TensorToWrite whole{key_in_files(model, parameter.name), {dtype, stored_shape(parameter)}, fetch};
  return parameter.is_of_experts() ? split_experts(parameter, whole) : std::vector{whole};
}

}  // namespace

const char* weights_file_of(const Architecture& model) { return model.lora() ? kAdapterWeightsFile : kWeightsFile; }

void describe_model(const fs::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                    const SaveOptions& options) {
  create_folder(folder);
  const json ids = token_ids(tokenizer.roles());
  if (model.lora()) {
    if (options.base.empty()) fail("an adapter cannot be saved without the name of its base model");
    write_json(folder / kAdapterConfigFile, adapter_config_json(model, options.base, folder));
  } else {
    json config = model.config_json();
    config.update(ids);
    describe_dtype(config, options.dtype);
    write_json(folder / kConfigFile, config);
  }
  save_tokenizer(folder, tokenizer);
  if (!ids.empty()) write_json(folder / kGenerationFile, generation_config(tokenizer, ids));
}

DType described_dtype(const json& config) {
  const json& name = member(config, kDtypeKey);
  return name == "float16" ? DType::f16 : name == "bfloat16" ? DType::bf16 : DType::f32;
}

void save_model_folder(const fs::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const WeightReader& weight_of, const SaveOptions& options) {
  describe_model(folder, model, tokenizer, options);
  const bool is_adapter = model.lora().has_value();
  std::vector<TensorToWrite> tensors = options.carried;
  for (const Parameter& parameter : parameters_of(model)) {
    if (is_adapter && !parameter.trainable) continue;
    std::ranges::move(tensors_of(model, parameter, weight_of, options.dtype), std::back_inserter(tensors));
  }
  Metadata metadata = options.metadata;
  metadata["format"] = "pt";
  if (is_adapter) metadata[kContextKey] = fmt::to_string(model.context());
  write_safetensors(folder / weights_file_of(model), tensors, metadata, options.queue);
}

void save_model_folder(const fs::path& folder, const Architecture& model, const Tokenizer& tokenizer,
                       const Runtime& runtime, const SaveOptions& options) {
  // An adapter keeps its tokens' rows apart. A whole model has them added to its tables.
  const bool adds_rows = !model.lora() && !model.trainable_tokens().empty();
  const auto weight_of = [&](const Parameter& parameter) {
    if (adds_rows && is_token_table(parameter)) return read_token_table(runtime, parameter, model.trainable_tokens());
    // A working copy in the file's type is the weight already rounded, and half as much to read.
    const auto copy = runtime.variables().find({Role::working_copy, parameter.name});
    const bool has_copy = copy != runtime.variables().end() && copy->second.dtype == options.dtype;
    return has_copy ? runtime.read(copy->first, parameter.shape) : read_weight(runtime, parameter);
  };
  save_model_folder(folder, adds_rows ? model.base() : model, tokenizer, weight_of, options);
}

}  // namespace whelp
