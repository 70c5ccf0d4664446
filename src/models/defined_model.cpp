#include "models/defined_model.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_reader.h"
#include "models/config_values.h"
#include "models/hyperparameters.h"

namespace whelp {
namespace {

constexpr int kVersion = 1;
constexpr const char* kVersionKey = "whelp_definition";
constexpr size_t kLongestModelType = 64;
constexpr size_t kMostShownBytes = 1000;

void check_own_config(const nlohmann::json& file, const std::string& model_type) {
  if (const nlohmann::json& type = member(file, "model_type"); type != model_type || !is_defined_config(file)) {
    refuse("model_type is {}, and the model was not trained with the definition {}: {}", excerpt(type),
           quote(model_type), is_defined_config(file) ? "pass the one that it was" : "leave the definition out");
  }
}

nn::Sizes read_sizes(ConfigReader& file) {
  const int version = file.size(kVersionKey, kVersion);
  if (version > kVersion) {
    refuse("it has version {}, and this whelp reads up to {}: use a newer whelp", version, kVersion);
  }
  check_range(kVersionKey, version, kVersion);
  const auto size = [&](const char* key, const char* setting) {
    if (!file.from_scratch() && !file.file().contains(key)) refuse("{} is missing", key);
    return file.size(key, 0, setting);
  };
  const nn::Sizes sizes{.vocabulary = size("vocab_size", "vocabulary"),
                        .context = size("max_position_embeddings", "context"),
                        .layers = size("num_hidden_layers", "layers"),
                        .heads = size("num_attention_heads", "heads"),
                        .width = size("hidden_size", "width"),
                        .dropout = file.fraction("dropout", 0, "dropout")};
  check_sizes(sizes, kMaxWidth);
  return sizes;
}

}  // namespace

Family defined_family(std::shared_ptr<const Definition> definition) {
  const std::string type = definition->model_type();
  if (type.empty() || type.size() > kLongestModelType ||
      type.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") != std::string::npos) {
    refuse("a definition's model_type must be 1 to {} of a-z, 0-9, _ and -, not {}", kLongestModelType, quote(type));
  }
  const auto read = [type, definition = std::move(definition)](ConfigReader& file) -> ModelSpec {
    if (!file.from_scratch()) check_own_config(file.file(), type);
    const nn::Sizes sizes = read_sizes(file);
    const auto own =
        file.from_scratch() ? definition : with_stored_hyperparameters(definition, file.take(kHyperparametersKey));
    if (nlohmann::json all = hyperparameters_of(*own); !all.empty()) file.write(kHyperparametersKey, std::move(all));
    return {sizes, [=](const nn::Scope& root) { return own->logits(root, sizes); }};
  };
  return {.model_type = type, .title = type, .read = read, .is_defined = true};
}

std::string definition_fingerprint(const Architecture& model) {
  const std::string own = describe_hyperparameters(model.config_json());
  return own.empty() ? model.checksum() : model.checksum() + ' ' + own;
}

std::string describe_definition_change(std::string_view before, std::string_view now) {
  const auto hyperparameters_in = [](std::string_view fingerprint) {
    const size_t space = fingerprint.find(' ');
    return space == std::string_view::npos ? "no hyperparameters"
                                           : quote(fingerprint.substr(space + 1), kMostShownBytes);
  };
  if (hyperparameters_in(before) == hyperparameters_in(now)) {
    return "it gives other parameters, or computes something else, than when the run began";
  }
  return fmt::format("the run began with {}, and this has {}", hyperparameters_in(before), hyperparameters_in(now));
}

bool is_defined_config(const nlohmann::json& file) { return file.contains(kVersionKey); }

}  // namespace whelp
