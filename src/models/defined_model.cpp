#include "models/defined_model.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/families/llama_config.h"
#include "nn/layer_graph.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr int kVersion = 1;
constexpr const char* kVersionKey = "whelp_definition";
constexpr const char* kChecksumKey = "definition_checksum";
constexpr size_t kLongestModelType = 64;

void check_sizes(const nn::Sizes& sizes) {
  check_common_sizes(sizes);
  check_range("the number of heads", sizes.heads, kMaxWidth);
  check_dropout(sizes.dropout);
}

nn::Sizes read_sizes(const json& file) {
  const int version = read_size(file, kVersionKey, 0);
  if (version > kVersion)
    refuse("it has version {}, and this whelp reads up to {}: use a newer whelp", version, kVersion);
  check_range(kVersionKey, version, kVersion);
  const auto size = [&](const char* key) {
    if (!file.contains(key)) refuse("{} is missing", key);
    return read_size(file, key, 0);
  };
  const nn::Sizes sizes{.vocabulary = size("vocab_size"),
                        .context = size("max_position_embeddings"),
                        .layers = size("num_hidden_layers"),
                        .heads = size("num_attention_heads"),
                        .width = size("hidden_size"),
                        .dropout = read_fraction(file, "dropout", 0)};
  check_sizes(sizes);
  return sizes;
}

}  // namespace

DefinedModel::DefinedModel(DefinedConfig config)
    : config_(std::move(config)), model_type_(model_type_of(*config_.definition)) {
  check_sizes(config_);
  layers_ =
      LayerGraph::record(config_, [&](const nn::Scope& root) { return config_.definition->logits(root, config_); });
}

Value DefinedModel::logits(const Scope& root, Value tokens) const {
  return logits_of(root.pass(), layers_->build(root, tokens));
}

std::string DefinedModel::checksum() const { return layers_->checksum(); }

json DefinedModel::config_json() const {
  return {{"model_type", model_type_},
          {kVersionKey, kVersion},
          {kChecksumKey, checksum()},
          {"vocab_size", config_.vocabulary},
          {"max_position_embeddings", config_.context},
          {"num_hidden_layers", config_.layers},
          {"num_attention_heads", config_.heads},
          {"hidden_size", config_.width},
          {"dropout", shortest(config_.dropout)}};
}

void DefinedModel::check_same_computation(const json& file, std::string_view source) const {
  if (!file.contains(kChecksumKey) || file[kChecksumKey] == checksum()) return;
  refuse(
      "{}: the definition {} has the model's parameters, but computes something else than it did in training. Use the "
      "code that trained it or, if the change is meant, delete {} from that file",
      source, quote(model_type_), kChecksumKey);
}

std::string model_type_of(const Definition& definition) {
  std::string type = definition.model_type();
  if (type.empty() || type.size() > kLongestModelType ||
      type.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") != std::string::npos) {
    refuse("a definition's model_type must be 1 to {} of a-z, 0-9, _ and -, not {}", kLongestModelType, quote(type));
  }
  if (type == "gpt2" || type == "bdh" || is_llama_family({{"model_type", type}})) {
    refuse("a definition's model_type cannot be {}, which is built in: choose another name", quote(type));
  }
  return type;
}

bool is_defined_config(const json& file) { return file.contains(kVersionKey); }

DefinedConfig read_defined_config(const json& file, std::string_view source,
                                  std::shared_ptr<const Definition> definition) {
  const json& type = member(file, "model_type");
  if (!definition) refuse("{}: model_type is {}, {}", source, excerpt(type), kNeedsDefinition);
  if (const std::string own = model_type_of(*definition); type != own || !is_defined_config(file)) {
    refuse("{}: model_type is {}, and the model was not trained with the definition {}: {}", source, excerpt(type),
           quote(own), is_defined_config(file) ? "pass the one that it was" : "leave the definition out");
  }
  try {
    return {read_sizes(file), std::move(definition)};
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

}  // namespace whelp
