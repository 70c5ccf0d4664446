#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "models/registry.h"

// Models of the built-in families, at sizes that a test chooses. Each is read from the config.json that it stands for.

namespace whelp {

/// Of any layers, as a family without a config.
inline Architecture model_of(const nn::Sizes& sizes, const std::function<nn::Logits(const nn::Scope& root)>& logits) {
  const Family family{.model_type = "test", .read = [=](ConfigReader&) { return ModelSpec{sizes, logits}; }};
  return Architecture::from_scratch(family, sizes.vocabulary, {});
}

struct Gpt2Config {
  int64_t vocabulary = 50257;
  int64_t context = 1024;
  int layers = 12;
  int heads = 12;
  int64_t width = 768;
  float dropout = 0;
  float norm_epsilon = 1e-5F;
  bool tied = true;
};

struct Gpt2 : Architecture {
  explicit Gpt2(const Gpt2Config& config)
      : Architecture(read_architecture({{"model_type", "gpt2"},
                                        {"vocab_size", config.vocabulary},
                                        {"n_positions", config.context},
                                        {"n_layer", config.layers},
                                        {"n_head", config.heads},
                                        {"n_embd", config.width},
                                        {"resid_pdrop", config.dropout},
                                        {"layer_norm_epsilon", config.norm_epsilon},
                                        {"tie_word_embeddings", config.tied}},
                                       "GPT-2")) {}
};

struct Llama3Scaling {
  double factor = 8;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_context = 8192;
};

/// By default SmolLM2 135M.
struct LlamaConfig {
  enum class Family : uint8_t { llama, qwen2, qwen3 };
  Family family = Family::llama;

  int64_t vocabulary = 49152;
  int64_t context = 2048;
  int layers = 30;
  int heads = 9;
  int key_heads = 3;
  int64_t head_size = 64;
  int64_t width = 576;
  int64_t hidden = 1536;
  bool tied = true;
  float attention_dropout = 0;
  double rope_theta = 10000;
  std::optional<Llama3Scaling> rope_scaling;
  bool attention_bias = false;
  bool mlp_bias = false;

  [[nodiscard]] nlohmann::json json() const {
    nlohmann::json file{{"model_type", std::array{"llama", "qwen2", "qwen3"}.at(static_cast<size_t>(family))},
                        {"vocab_size", vocabulary},
                        {"max_position_embeddings", context},
                        {"num_hidden_layers", layers},
                        {"num_attention_heads", heads},
                        {"num_key_value_heads", key_heads},
                        {"head_dim", head_size},
                        {"hidden_size", width},
                        {"intermediate_size", hidden},
                        {"tie_word_embeddings", tied},
                        {"rms_norm_eps", 1e-5},
                        {"attention_dropout", attention_dropout},
                        {"rope_theta", rope_theta},
                        {"attention_bias", attention_bias},
                        {"mlp_bias", mlp_bias}};
    if (rope_scaling) {
      file["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", rope_scaling->factor},
                              {"low_freq_factor", rope_scaling->low_frequency_factor},
                              {"high_freq_factor", rope_scaling->high_frequency_factor},
                              {"original_max_position_embeddings", rope_scaling->original_context}};
    }
    return file;
  }
};

struct Llama : Architecture {
  explicit Llama(const LlamaConfig& config) : Architecture(read_architecture(config.json(), "Llama")) {}
};

struct BdhConfig {
  int64_t vocabulary = 256;
  int64_t context = 512;
  int layers = 6;
  int heads = 4;
  int64_t width = 256;
  int64_t neurons = 8192;
  float dropout = 0;
  /// The encoder's master_gradient holds for all.
  Quantization encoder, encoder_v, decoder;

  [[nodiscard]] nlohmann::json json() const {
    nlohmann::json file{{"model_type", "bdh"},    {"format_version", 1}, {"vocab_size", vocabulary},
                        {"n_positions", context}, {"n_layer", layers},   {"n_head", heads},
                        {"n_embd", width},        {"n_neuron", neurons}, {"dropout", dropout}};
    for (const auto& [name, own] : {std::pair{"encoder", encoder}, {"encoder_v", encoder_v}, {"decoder", decoder}}) {
      if (own.weights == WeightFormat::floats) continue;
      file["quantization"][name] = {
          {"weights", std::array{"float", "int8", "ternary", "binary"}.at(static_cast<size_t>(own.weights))},
          {"inputs", own.inputs.positive_only    ? "unsigned"
                     : own.inputs == CodeRange{} ? "int8"
                                                 : "int4"}};
    }
    return file;
  }
};

struct Bdh : Architecture {
  explicit Bdh(const BdhConfig& config)
      : Architecture(
            read_architecture(config.json(), "BDH").with({{"master_gradient", config.encoder.master_gradient}})) {}
};

}  // namespace whelp
