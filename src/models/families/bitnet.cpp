// BitNet b1.58: a Llama with ternary matrices, int8 inputs to them, squared ReLU, and a norm before each branch's last
// matrix.

#include "core/error.h"
#include "core/mentions.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"
#include "models/families/shared/transformer.h"
#include "nn/low_bit.h"

namespace whelp::family {
namespace {

using nlohmann::json;

/// Without this key, transformers rounds nothing.
Quantization read_quantization(ConfigReader& file) {
  constexpr const char* kKey = "quantization_config";
  json given = file.take(kKey);
  if (file.from_scratch()) {
    given = {{"quant_method", "bitnet"}, {"linear_class", "autobitlinear"}, {"quantization_mode", "online"}};
  }
  if (given.is_null()) return {};
  check_keys(given, kKey, {"quant_method"},
             {"linear_class", "quantization_mode", "modules_to_not_convert", "use_rms_norm", "rms_norm_eps"});
  expect_setting(given, "quant_method", {"bitnet"});
  expect_setting(given, "linear_class", {"autobitlinear", "bitlinear"});
  expect_setting(given, "quantization_mode", {"online", "offline"});
  expect_setting(given, "modules_to_not_convert", {nullptr, json::array({"lm_head"})});
  expect_setting(given, "use_rms_norm", {false});
  file.write(kKey, given);

  using enum Quantization::Stored;
  const bool is_online = member(given, "quantization_mode") == "online";
  const bool is_auto = member(given, "linear_class") == "autobitlinear";
  return {.weights = WeightFormat::bitnet,
          .inputs = {.as_in_bitnet = true},
          .stored = !is_auto ? codes_and_divisor : (is_online ? floats : codes_and_factor)};
}

nn::Value block(const Quantization& quantization, const nn::Scope& scope, nn::Value x, const TransformerConfig& config,
                int /*layer*/) {
  const auto linear = [&](const nn::Scope& own, const nn::Value& input, int64_t outputs) {
    return nn::low_bit_linear(own, input, outputs, quantization);
  };
  const nn::Scope attention = scope / "self_attn";
  nn::Value normed = config_norm(scope / "input_layernorm", x, config);
  const nn::Value queries = linear(attention / "q_proj", normed, config.width);
  const nn::Value keys = linear(attention / "k_proj", normed, config.kv_heads * config.head_size);
  const nn::Value values = linear(attention / "v_proj", normed, config.kv_heads * config.head_size);
  const nn::Value mixed = nn::causal_attention(attention, queries, keys, values, attention_options(config));
  normed = config_norm(attention / "attn_sub_norm", mixed, config);
  x = x + nn::named(attention, linear(attention / "o_proj", normed, config.width));

  const nn::Scope mlp = scope / "mlp";
  normed = config_norm(scope / "post_attention_layernorm", x, config);
  const nn::Value gate = linear(mlp / "gate_proj", normed, config.intermediate_size);
  const nn::Value up = linear(mlp / "up_proj", normed, config.intermediate_size);
  normed = config_norm(mlp / "ffn_sub_norm", nn::activation(config.activation, gate) * up, config);
  return x + nn::named(mlp, linear(mlp / "down_proj", normed, config.width));
}

/// llama.cpp's bitnet is an earlier model, with SiLU.
GgufLayout gguf(const TransformerConfig& /*config*/) {
  refuse_gguf("bitnet", "squared ReLU, or int8 inputs with a scale for each token");
}

ModelSpec read(ConfigReader& file) {
  const TransformerConfig config = read_transformer(file, {.vocabulary = 128256,
                                                           .context = 2048,
                                                           .layers = 30,
                                                           .heads = 20,
                                                           .kv_heads = 5,
                                                           .hidden_size = 2560,
                                                           .intermediate_size = 6912,
                                                           .norm_epsilon = 1e-5F,
                                                           .rope_theta = 500000,
                                                           .activation = "relu2"});
  if (config.heads * config.head_size != config.width) {
    refuse("head_dim must be hidden_size / num_attention_heads, not {}", config.head_size);
  }
  file.expect("attention_bias", {false});
  file.ignore("auto_map");  // the checkpoints name code from before transformers had the class
  return transformer_model(config, std::bind_front(block, read_quantization(file)), gguf);
}

}  // namespace

Family bitnet() {
  Family family = transformer_family("bitnet", "BitNet", "BitNetForCausalLM", read);
  family.overflows_f16 = true;
  family.check_settings = [shared = family.check_settings](const SettingValues& run, bool from_scratch) {
    if (setting_in<std::string>(run, "precision") == "fp8") {
      refuse("a BitNet multiplies integers, so {} would change nothing: use bf16", option("precision", "fp8"));
    }
    shared(run, from_scratch);
  };
  return family;
}

}  // namespace whelp::family
