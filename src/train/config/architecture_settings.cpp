#include "train/config/architecture_settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "core/error.h"
#include "io/messages.h"
#include "models/defined_model.h"
#include "models/families/bdh_config.h"
#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "train/config/settings_table.h"

namespace whelp {
namespace {

/// Shorter chunks spend their time on the state, and longer ones their memory on the neurons.
constexpr int64_t kUsualChunk = 256;
constexpr int64_t kLeastDefaultChunk = 32;
/// Products are fastest at a multiple of this.
constexpr int64_t kHiddenStep = 64;

struct Matrix {
  std::string_view name;
  std::string Settings::* own_format;
  Quantization BdhConfig::* quantization;

  [[nodiscard]] const std::string& format(const Settings& settings) const {
    return (settings.*own_format).empty() ? settings.quant : settings.*own_format;
  }
  [[nodiscard]] bool is_low_bit(const Settings& settings) const { return format(settings) != "float"; }
};
constexpr std::array kMatrices{Matrix{"encoder", &Settings::quant_encoder, &BdhConfig::encoder},
                               Matrix{"encoder_v", &Settings::quant_encoder_v, &BdhConfig::encoder_v},
                               Matrix{"decoder", &Settings::quant_decoder, &BdhConfig::decoder}};
constexpr const Matrix& kDecoder = kMatrices.back();

bool has_low_bits(const Settings& settings) {
  return std::ranges::any_of(kMatrices, [&](const Matrix& matrix) { return matrix.is_low_bit(settings); });
}

Quantization quantization_of(const Matrix& matrix, const Settings& settings) {
  if (!matrix.is_low_bit(settings)) return {};
  const bool stays_signed = settings.quant_activations == "unsigned" && &matrix != &kDecoder;
  return {weight_format_named(matrix.format(settings)).value(),
          stays_signed ? CodeRange{} : input_format_named(settings.quant_activations).value(),
          settings.master_gradient};
}

/// Refuses those of the named settings that are not at their defaults.
void refuse_any(const Settings& settings, std::initializer_list<std::string_view> names, std::string_view needs) {
  for (const Setting& setting : settings_table()) {
    if (std::ranges::count(names, setting.name) == 0 || setting.get(settings) == setting.get({})) continue;
    refuse("{} does nothing without {}: add that, or leave it out", setting.name, needs);
  }
}

std::string_view title_of(const Settings& settings) {
  if (settings.is_defined()) return std::string_view(settings.architecture).substr(kDefinedPrefix.size());
  return settings.is_bdh() ? kBdhGroup : settings.is_llama() ? kLlamaGroup : "GPT-2";
}

void refuse_foreign(const Settings& settings) {
  for (const Setting& setting : settings_table()) {
    if (!is_foreign_group(setting.group, settings) || setting.get(settings) == setting.get({})) continue;
    refuse("{0} is for {1}, and the model is a {2}: leave it out, or choose a {1}, such as --model {3}", setting.name,
           setting.group, title_of(settings), setting.group == kBdhGroup ? "bdh-tiny" : "llama-tiny");
  }
}

void check_transformer(const Settings& settings) {
  // A trained Llama's heads have a size of their own, and so may a definition's.
  if (settings.has_base() || settings.is_defined()) return;
  if (settings.width % settings.heads != 0) {
    refuse("width ({}) must be a multiple of heads ({})", settings.width, settings.heads);
  }
  if (!settings.is_llama()) return;
  if (const int64_t head_size = settings.width / settings.heads; head_size % 2 != 0) {
    refuse("width / heads must be even, since positions turn a head in pairs, not {}", head_size);
  }
  if (settings.heads % settings.key_heads != 0) {
    refuse("heads ({}) must be a multiple of key_heads ({})", settings.heads, settings.key_heads);
  }
}

void check_bdh(const Settings& settings) {
  if (settings.neurons % 2 != 0) {
    refuse("neurons must be even, since positions turn them in pairs, not {}", settings.neurons);
  }
  if (!has_low_bits(settings)) {
    refuse_any(settings, {"quant_activations", "master_gradient"}, "low-bit weights, such as --quant ternary");
  } else if (settings.precision == "fp8") {
    refuse("quant and precision fp8 both set the type of the products: leave out one of them");
  } else if (settings.quant_activations == "unsigned" && !kDecoder.is_low_bit(settings)) {
    refuse("quant_activations 'unsigned' is for the decoder's input, and the decoder is float: choose int8 or int4");
  }
  if (!settings.carry_state) {
    refuse_any(settings, {"chunk", "state"}, "--carry-state");
  } else if (settings.context % settings.chunk != 0) {
    refuse("context ({}) must be a multiple of chunk ({})", settings.context, settings.chunk);
  }
}

int64_t default_chunk(int64_t context) {
  if (context <= kUsualChunk) return context;
  for (int64_t chunk = kUsualChunk; chunk >= kLeastDefaultChunk; --chunk) {
    if (context % chunk == 0) return chunk;
  }
  refuse("no chunk of {} to {} tokens divides a context of {}: set --chunk, or a context such as {}",
         kLeastDefaultChunk, kUsualChunk, context, context / kUsualChunk * kUsualChunk);
}

}  // namespace

bool is_foreign_group(std::string_view group, const Settings& settings) {
  return (group == kLlamaGroup || group == kBdhGroup) && group != title_of(settings);
}

void check_architecture(const Settings& settings) {
  refuse_foreign(settings);
  settings.is_bdh() ? check_bdh(settings) : check_transformer(settings);
}

void derive_sizes(Settings& settings) {
  if (settings.is_bdh() && settings.carry_state && settings.chunk == 0) {
    settings.chunk = default_chunk(settings.context);
  }
  if (!settings.is_llama()) return;
  if (settings.key_heads == 0) settings.key_heads = settings.heads;
  // Three matrices of this size hold as many weights as GPT-2's two.
  if (settings.hidden == 0) settings.hidden = round_up(8 * settings.width / 3, kHiddenStep);
}

std::string architecture_name(const Definition& definition) {
  return std::string(kDefinedPrefix) + model_type_of(definition);
}

std::unique_ptr<Architecture> make_architecture(const Settings& settings, int64_t vocabulary,
                                                const std::shared_ptr<const Definition>& definition) {
  const auto sized = [&](auto config) {
    config.vocabulary = vocabulary;
    config.context = settings.context;
    config.layers = static_cast<int>(settings.layers);
    config.heads = static_cast<int>(settings.heads);
    config.width = settings.width;
    return config;
  };
  const auto dropout = static_cast<float>(settings.dropout);
  if (settings.is_defined()) {
    if (!definition) fail("the architecture {} needs its definition", quote(settings.architecture));
    return std::make_unique<DefinedModel>(DefinedConfig{sized(nn::Sizes{.dropout = dropout}), definition});
  }
  if (settings.is_llama()) {
    return std::make_unique<Llama>(sized(LlamaConfig{.key_heads = static_cast<int>(settings.key_heads),
                                                     .head_size = settings.width / settings.heads,
                                                     .hidden = settings.hidden,
                                                     .attention_dropout = dropout}));
  }
  if (!settings.is_bdh()) return std::make_unique<Gpt2>(sized(Gpt2Config{.dropout = dropout}));
  BdhConfig config = sized(BdhConfig{.neurons = settings.neurons});
  config.dropout = dropout;
  for (const Matrix& matrix : kMatrices) config.*matrix.quantization = quantization_of(matrix, settings);
  return std::make_unique<Bdh>(config);
}

SettingValues low_bit_values(const BdhConfig& config) {
  const WeightFormat usual = config.encoder.weights;
  SettingValues values;
  if (usual != WeightFormat::floats) values["quant"] = std::string(name_of(usual));
  for (const Matrix& matrix : kMatrices) {
    const Quantization& own = config.*matrix.quantization;
    if (own.weights != usual) values[fmt::format("quant_{}", matrix.name)] = std::string(name_of(own.weights));
    if (own.weights == WeightFormat::floats || own.inputs == CodeRange{}) continue;
    values["quant_activations"] = std::string(name_of(own.inputs));
  }
  return values;
}

std::string describe_low_bits(const Settings& settings) {
  if (!has_low_bits(settings)) return "";
  const std::string& first = kMatrices.front().format(settings);
  std::vector<std::string> parts;
  if (std::ranges::all_of(kMatrices, [&](const Matrix& matrix) { return matrix.format(settings) == first; })) {
    parts.push_back(first + " weights");
  } else {
    for (const Matrix& matrix : kMatrices) parts.push_back(fmt::format("{} {}", matrix.format(settings), matrix.name));
  }
  parts.push_back(settings.quant_activations == "unsigned" ? "int8 activations, unsigned into the decoder"
                                                           : settings.quant_activations + " activations");
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string describe_architecture(const Settings& settings) {
  const std::string sizes =
      fmt::format("{}, width {}, context {}", counted(settings.layers, "layer"), settings.width, settings.context);
  if (!settings.is_bdh()) return fmt::format("{}: {}", title_of(settings), sizes);
  const std::string kind = !has_low_bits(settings) ? "" : settings.quant == "float" ? "low-bit " : settings.quant + ' ';
  return fmt::format("{}BDH: {} x {} neurons, {}", kind, settings.heads, settings.neurons, sizes);
}

}  // namespace whelp
