#include "models/families/bdh_config.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"

namespace whelp {
namespace {

using nlohmann::json;

constexpr int kVersion = 1;
constexpr int64_t kMaxNeuronHeads = 1 << 8;
/// In all the heads together.
constexpr int64_t kMaxNeurons = 1 << 24;

template <typename T>
struct Named {
  const char* name;
  T value;
};

constexpr auto kWeightFormats = std::to_array<Named<WeightFormat>>({{"float", WeightFormat::floats},
                                                                    {"int8", WeightFormat::int8},
                                                                    {"ternary", WeightFormat::ternary},
                                                                    {"binary", WeightFormat::binary}});
constexpr auto kInputFormats =
    std::to_array<Named<CodeRange>>({{"int8", {127}}, {"int4", {7}}, {"unsigned", {255, true}}});
constexpr auto kMatrices = std::to_array<Named<Quantization BdhConfig::*>>(
    {{"encoder", &BdhConfig::encoder}, {"encoder_v", &BdhConfig::encoder_v}, {"decoder", &BdhConfig::decoder}});

template <typename T, size_t kCount>
std::optional<T> value_named(const std::array<Named<T>, kCount>& table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Named<T>::name);
  return found == table.end() ? std::nullopt : std::optional(found->value);
}

template <typename T, size_t kCount>
std::string_view name_in(const std::array<Named<T>, kCount>& table, T value) {
  const auto found = std::ranges::find(table, value, &Named<T>::value);
  if (found == table.end()) refuse("a low-bit matrix takes its input as int8, int4 or unsigned, and in no other range");
  return found->name;
}

void check_config(const BdhConfig& config) {
  check_common_sizes(config);
  check_range("the number of heads", config.heads, kMaxNeuronHeads);
  check_range("the number of neurons in a head", config.neurons, kMaxNeurons / config.heads);
  if (config.neurons % 2 != 0) {
    refuse("the number of neurons in a head must be even, because they turn in pairs, not {}", config.neurons);
  }
  check_dropout(config.dropout);
  for (const auto& [name, matrix] : kMatrices) {
    const Quantization& quantization = config.*matrix;
    if (quantization.weights == WeightFormat::floats) continue;
    if (name_of(quantization.inputs) == "unsigned" && matrix != &BdhConfig::decoder) {
      refuse("the input of {} can be negative, so it cannot be unsigned; use int8 or int4", name);
    }
  }
}

void check_keys(const json& object, std::string_view what, std::initializer_list<std::string_view> required,
                std::initializer_list<std::string_view> optional) {
  if (!object.is_object()) refuse("{} cannot be {}", what, excerpt(object));
  for (const auto& item : object.items()) {
    if (std::ranges::count(required, item.key()) + std::ranges::count(optional, item.key()) > 0) continue;
    refuse("{} has the setting {}, which whelp does not know; remove it, unless the model needs it", what,
           quote(item.key()));
  }
  for (const std::string_view key : required) {
    if (!object.contains(key)) refuse("{} lacks the setting {}", what, key);
  }
}

Quantization read_quantization(const json& entry, const std::string& what) {
  check_keys(entry, what, {"weights"}, {"inputs"});
  const json& weights = entry["weights"];
  const json inputs = entry.value("inputs", json("int8"));
  const auto format = weight_format_named(weights.is_string() ? weights.get<std::string>() : "");
  const auto range = input_format_named(inputs.is_string() ? inputs.get<std::string>() : "");
  if (!format) refuse("{}.weights is {}, but must be float, int8, ternary or binary", what, excerpt(weights));
  if (!range) refuse("{}.inputs is {}, but must be int8, int4 or unsigned", what, excerpt(inputs));
  if (format == WeightFormat::floats && entry.contains("inputs")) {
    refuse("{} has float weights, whose inputs are never rounded; remove its inputs", what);
  }
  return {*format, *range};
}

BdhConfig read_settings(const json& file) {
  if (const int version = read_size(file, "format_version", kVersion); version != kVersion) {
    refuse("format_version is {}, and this whelp reads version {}{}", version, kVersion,
           version > kVersion ? "; use a newer whelp" : "");
  }
  // The last four are what transformers adds to any config.
  check_keys(file, "the model",
             {"model_type", "format_version", "vocab_size", "n_positions", "n_layer", "n_head", "n_embd", "n_neuron"},
             {"dropout", "quantization", "architectures", "dtype", "torch_dtype", "transformers_version",
              "bos_token_id", "eos_token_id", "pad_token_id"});
  BdhConfig config{.vocabulary = read_size(file, "vocab_size", 0),
                   .context = read_size(file, "n_positions", 0),
                   .layers = read_size(file, "n_layer", 0),
                   .heads = read_size(file, "n_head", 0),
                   .width = read_size(file, "n_embd", 0),
                   .neurons = read_size(file, "n_neuron", 0),
                   .dropout = read_fraction(file, "dropout", 0)};
  if (const json& formats = member(file, "quantization"); !formats.is_null()) {
    check_keys(formats, "quantization", {}, {"encoder", "encoder_v", "decoder"});
    for (const auto& [name, matrix] : kMatrices) {
      if (formats.contains(name))
        config.*matrix = read_quantization(formats[name], fmt::format("quantization.{}", name));
    }
  }
  check_config(config);
  return config;
}

}  // namespace

std::optional<WeightFormat> weight_format_named(std::string_view name) { return value_named(kWeightFormats, name); }
std::string_view name_of(WeightFormat format) { return name_in(kWeightFormats, format); }
std::optional<CodeRange> input_format_named(std::string_view name) { return value_named(kInputFormats, name); }
std::string_view name_of(CodeRange range) { return name_in(kInputFormats, range); }

Bdh::Bdh(const BdhConfig& config) : config_(config) { check_config(config); }

json Bdh::config_json() const {
  json formats;
  for (const auto& [name, matrix] : kMatrices) {
    const Quantization& quantization = config_.*matrix;
    formats[name]["weights"] = name_of(quantization.weights);
    if (quantization.weights != WeightFormat::floats) formats[name]["inputs"] = name_of(quantization.inputs);
  }
  return {{"model_type", "bdh"},
          {"format_version", kVersion},
          {"vocab_size", config_.vocabulary},
          {"n_positions", config_.context},
          {"n_layer", config_.layers},
          {"n_head", config_.heads},
          {"n_embd", config_.width},
          {"n_neuron", config_.neurons},
          {"dropout", shortest(config_.dropout)},
          {"quantization", formats}};
}

BdhConfig read_bdh_config(const json& file, std::string_view source) {
  try {
    return read_settings(file);
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

}  // namespace whelp
