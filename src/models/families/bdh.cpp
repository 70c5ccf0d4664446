// The Dragon Hatchling (Kosowski et al., 2025). Its config.json is whelp's own, so every key in it must be known.

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <initializer_list>

#include "core/error.h"
#include "core/mentions.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_reader.h"
#include "models/config_values.h"
#include "models/family.h"
#include "nn/neurons.h"

namespace whelp::family {
namespace {

using nlohmann::json;

constexpr float kDeviation = 0.02F;
constexpr int kVersion = 1;
constexpr int64_t kMaxNeuronHeads = 1 << 8;
/// In all the heads together.
constexpr int64_t kMaxNeurons = 1 << 24;

/// The context is the one that it was trained with. The model itself has no limit.
struct Config : nn::Sizes {
  /// In each head.
  int64_t neurons = 0;
  Quantization encoder, encoder_v, decoder;
};

nn::Logits logits(const nn::Scope& root, const Config& config) {
  // All layers share the three matrices.
  const nn::NeuronSizes sizes{config.heads, config.neurons, config.width};
  const nn::Table tokens = nn::table(root / "embed", config.vocabulary, config.width, kDeviation);
  const nn::NeuronMatrix encoder = nn::encoder_matrix(root / "encoder", sizes, kDeviation, config.encoder);
  const nn::NeuronMatrix encoder_v = nn::encoder_matrix(root / "encoder_v", sizes, kDeviation, config.encoder_v);
  const nn::NeuronMatrix decoder = nn::decoder_matrix(root / "decoder", sizes, kDeviation, config.decoder);
  const nn::Table head = nn::transposed_table(root / "lm_head", config.vocabulary, config.width, kDeviation);

  nn::Value x = nn::checkpoint(nn::layer_norm(nn::token_embedding(tokens)));
  for (int layer = 0; layer < config.layers; ++layer) {
    const nn::Value excitation = nn::excite(x, encoder);
    const nn::Value recalled = nn::recall(root / layer, excitation, x, config.heads);
    const nn::Value fired = nn::gate_neurons(excitation, recalled, encoder_v, config.dropout);
    x = nn::layer_norm(x + nn::layer_norm(nn::read_out(fired, decoder)));
    x = nn::checkpoint(nn::named(root / "layers" / layer, x));
  }
  return nn::output_head(x, head);
}

// Low-bit formats, in config.json and in a run's settings.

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
constexpr auto kMatrices = std::to_array<Named<Quantization Config::*>>(
    {{"encoder", &Config::encoder}, {"encoder_v", &Config::encoder_v}, {"decoder", &Config::decoder}});

std::vector<std::string_view> names_in(const auto& table) {
  std::vector<std::string_view> names;
  names.reserve(std::size(table));
  for (const auto& entry : table) names.emplace_back(entry.name);
  return names;
}

template <typename T, size_t kCount>
T value_named(const std::array<Named<T>, kCount>& table, const json& name, std::string_view what) {
  for (const Named<T>& entry : table) {
    if (name == entry.name) return entry.value;
  }
  refuse("{} is {}, but must be {}", what, excerpt(name), fmt::join(names_in(table), " or "));
}

template <typename T, size_t kCount>
std::string name_in(const std::array<Named<T>, kCount>& table, T value) {
  return std::ranges::find(table, value, &Named<T>::value)->name;
}

/// A matrix's own setting goes before `quant`.
std::string format_of(std::string_view matrix, const SettingValues& run) {
  const auto own = run.find(fmt::format("quant_{}", matrix));
  const bool is_set = own != run.end() && !std::get<std::string>(own->second).empty();
  return std::get<std::string>(is_set ? own->second : run.at("quant"));
}

bool has_low_bits(const SettingValues& run) {
  return std::ranges::any_of(kMatrices, [&](const auto& matrix) { return format_of(matrix.name, run) != "float"; });
}

Quantization stored_quantization(const json& formats, std::string_view matrix) {
  if (!formats.contains(matrix)) return {};
  const json& entry = formats[matrix];
  const std::string what = fmt::format("quantization.{}", matrix);
  check_keys(entry, what, {"weights"}, {"inputs"});
  const Quantization stored{value_named(kWeightFormats, entry["weights"], what + ".weights"),
                            value_named(kInputFormats, entry.value("inputs", json("int8")), what + ".inputs")};
  if (stored.weights == WeightFormat::floats && entry.contains("inputs")) {
    refuse("{} has float weights, whose inputs are never rounded; remove its inputs", what);
  }
  if (stored.inputs.positive_only && matrix != "decoder") {
    refuse("the input of {} can be negative, so it cannot be unsigned; use int8 or int4", matrix);
  }
  return stored;
}

Quantization as_set(Quantization own, std::string_view matrix, const SettingValues& run) {
  if (run.contains("quant")) own.weights = value_named(kWeightFormats, format_of(matrix, run), "quant");
  if (run.contains("quant_activations")) {
    own.inputs = value_named(kInputFormats, setting_in<std::string>(run, "quant_activations"), "quant_activations");
    if (own.inputs.positive_only && matrix != "decoder") own.inputs = {};
  }
  own.master_gradient = run.contains("master_gradient") && setting_in<bool>(run, "master_gradient");
  return own.weights == WeightFormat::floats ? Quantization{} : own;
}

void read_formats(ConfigReader& file, Config& config) {
  const json& stored = file.take("quantization");
  if (!stored.is_null()) check_keys(stored, "quantization", {}, {"encoder", "encoder_v", "decoder"});
  json formats;
  for (const auto& [name, matrix] : kMatrices) {
    const Quantization& own = config.*matrix = as_set(stored_quantization(stored, name), name, file.settings());
    formats[name]["weights"] = name_in(kWeightFormats, own.weights);
    if (own.weights != WeightFormat::floats) formats[name]["inputs"] = name_in(kInputFormats, own.inputs);
  }
  file.write("quantization", formats);
}

/// The settings that give a model's formats. A run that has a `quant` of its own starts afresh.
SettingValues inherited_formats(const Config& config, const SettingValues& given) {
  if (given.contains("quant")) return {};
  const WeightFormat usual = config.encoder.weights;
  SettingValues values;
  if (usual != WeightFormat::floats) values["quant"] = name_in(kWeightFormats, usual);
  for (const auto& [name, matrix] : kMatrices) {
    const Quantization& own = config.*matrix;
    if (own.weights != usual) values[fmt::format("quant_{}", name)] = name_in(kWeightFormats, own.weights);
    if (own.inputs != CodeRange{}) values["quant_activations"] = name_in(kInputFormats, own.inputs);
  }
  return values;
}

// The config and the settings as a whole.

ModelSpec read(ConfigReader& file) {
  if (const int version = file.size("format_version", kVersion); version != kVersion) {
    refuse("format_version is {}, and this whelp reads version {}{}", version, kVersion,
           version > kVersion ? "; use a newer whelp" : "");
  }
  if (!file.from_scratch()) {
    // All but the first two of the optional keys are what transformers adds to any config.
    check_keys(file.file(), "the model",
               {"model_type", "format_version", "vocab_size", "n_positions", "n_layer", "n_head", "n_embd", "n_neuron"},
               {"dropout", "quantization", "architectures", "dtype", "torch_dtype", "transformers_version",
                "bos_token_id", "eos_token_id", "pad_token_id"});
  }
  Config config{{.vocabulary = file.size("vocab_size", 0, "vocabulary"),
                 .context = file.size("n_positions", 0, "context"),
                 .layers = file.size("n_layer", 0, "layers"),
                 .heads = file.size("n_head", 0, "heads"),
                 .width = file.size("n_embd", 0, "width"),
                 .dropout = file.fraction("dropout", 0, "dropout")},
                file.size("n_neuron", 0, "neurons")};
  read_formats(file, config);
  check_sizes(config, kMaxNeuronHeads);
  check_range("the number of neurons in a head", config.neurons, kMaxNeurons / config.heads);
  if (config.neurons % 2 != 0) {
    refuse("the number of neurons in a head must be even, because they rotate in pairs, not {}", config.neurons);
  }
  const nn::Sizes& sizes = config;
  return {.sizes = sizes,
          .logits = [=](const nn::Scope& root) { return logits(root, config); },
          .inherited_settings = [=](const SettingValues& given) { return inherited_formats(config, given); }};
}

std::vector<FamilySetting> settings() {
  const auto choice = [](std::string_view name, const char* initial, std::string_view help, const auto& table) {
    return FamilySetting{name, "BDH", std::string(initial), help, 0, 0, names_in(table)};
  };
  return {{"neurons", "BDH", int64_t{0}, "Neurons in each head; an even number", 2, 1 << 20},
          choice("quant", "float", "Format that the three neuron matrices are trained for", kWeightFormats),
          choice("quant_encoder", "", "In place of quant for the encoder", kWeightFormats),
          choice("quant_encoder_v", "", "In place of quant for encoder_v", kWeightFormats),
          choice("quant_decoder", "", "In place of quant for the decoder", kWeightFormats),
          choice("quant_activations", "int8", "Of low-bit matmuls; unsigned is for the decoder's input alone",
                 kInputFormats),
          {"master_gradient", "BDH", false, "Pass gradients back through the float weights, not their codes"}};
}

void check_settings(const SettingValues& run, bool /*from_scratch*/) {
  if (const auto neurons = setting_in<int64_t>(run, "neurons"); neurons % 2 != 0) {
    refuse("neurons must be even, since positions rotate them in pairs, not {}", neurons);
  }
  const auto activations = setting_in<std::string>(run, "quant_activations");
  if (!has_low_bits(run)) {
    if (activations == "int8" && !setting_in<bool>(run, "master_gradient")) return;
    refuse("{} does nothing without low-bit weights, such as {}: add that, or leave it out",
           activations != "int8" ? "quant_activations" : "master_gradient", option("quant", "ternary"));
  }
  if (setting_in<std::string>(run, "precision") == "fp8") {
    refuse("quant and precision fp8 both set the type of the matmuls: leave out one of them");
  }
  if (activations == "unsigned" && format_of("decoder", run) == "float") {
    refuse("quant_activations 'unsigned' is for the decoder's input, and the decoder is float: choose int8 or int4");
  }
}

std::string describe_model(const SettingValues& run) {
  const auto quant = setting_in<std::string>(run, "quant");
  const std::string kind = !has_low_bits(run) ? "" : quant == "float" ? "low-bit " : quant + ' ';
  return fmt::format("{}BDH: {} x {} neurons, ", kind, setting_in<int64_t>(run, "heads"),
                     setting_in<int64_t>(run, "neurons"));
}

std::string describe_formats(const SettingValues& run) {
  if (!has_low_bits(run)) return "";
  const std::string first = format_of("encoder", run);
  std::vector<std::string> parts;
  if (std::ranges::all_of(kMatrices, [&](const auto& matrix) { return format_of(matrix.name, run) == first; })) {
    parts.push_back(first + " weights");
  } else {
    for (const auto& matrix : kMatrices)
      parts.push_back(fmt::format("{} {}", format_of(matrix.name, run), matrix.name));
  }
  const auto activations = setting_in<std::string>(run, "quant_activations");
  parts.push_back(activations == "unsigned" ? "int8 activations, unsigned into the decoder"
                                            : activations + " activations");
  return fmt::to_string(fmt::join(parts, ", "));
}

}  // namespace

Family bdh() {
  return {.model_type = "bdh",
          .title = "BDH",
          .read = read,
          .context_may_grow = true,
          .carries_state = true,
          .takes_lora = false,
          .is_fine_tuned = false,  // a trained one mostly goes on for low bits
          .presets = {"bdh-tiny", "bdh-25m"},
          .settings = settings(),
          .check_settings = check_settings,
          .describe_model = describe_model,
          .describe_formats = describe_formats};
}

}  // namespace whelp::family
