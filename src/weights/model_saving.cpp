#include "weights/model_saving.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/files.h"
#include "io/json.h"
#include "models/trainable_tokens.h"
#include "weights/adapter.h"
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
    if (options.dtype != DType::f32) config[kDtypeKey] = options.dtype == DType::f16 ? "float16" : "bfloat16";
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
  std::vector<TensorToWrite> tensors;
  for (const Parameter& parameter : parameters_of(model)) {
    if (is_adapter && !parameter.trainable) continue;
    const auto fetch = [&weight_of, parameter, dtype = options.dtype] {
      return converted(to_stored_layout(parameter, weight_of(parameter)), dtype);
    };
    tensors.push_back(
        {(is_adapter ? kAdapterPrefix : "") + parameter.name, {options.dtype, stored_shape(parameter)}, fetch});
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
