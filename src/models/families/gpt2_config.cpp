#include "models/families/gpt2_config.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "graph/ops.h"
#include "io/messages.h"
#include "models/config_values.h"

namespace whelp {
namespace {

using nlohmann::json;

void check_sizes(const Gpt2Config& config) {
  check_common_sizes(config);
  check_range("the number of heads", config.heads, config.width);
  if (config.width % config.heads != 0) {
    refuse("the width, {}, must be a multiple of the number of heads, {}", config.width, config.heads);
  }
  if (config.width / config.heads > op::Attention::kMaxHeadSize) {
    refuse("a head may be at most {} wide, but the width over the heads is {} / {} = {}; use more heads",
           op::Attention::kMaxHeadSize, config.width, config.heads, config.width / config.heads);
  }
  check_dropout(config.dropout);
  if (!(config.norm_epsilon > 0 && std::isfinite(config.norm_epsilon))) {
    refuse("the layer norms' epsilon must be above 0, not {}", config.norm_epsilon);
  }
}

Gpt2Config read_settings(const json& file, const NoticeCallback& on_notice) {
  constexpr float kDefaultDropout = 0.1F;
  const Gpt2Config defaults;
  const Gpt2Config config{.vocabulary = read_size(file, "vocab_size", defaults.vocabulary),
                          .context = read_size(file, "n_positions", defaults.context),
                          .layers = read_size(file, "n_layer", defaults.layers),
                          .heads = read_size(file, "n_head", defaults.heads),
                          .width = read_size(file, "n_embd", defaults.width),
                          .dropout = read_fraction(file, "resid_pdrop", kDefaultDropout),
                          .norm_epsilon = read_fraction(file, "layer_norm_epsilon", defaults.norm_epsilon),
                          .tied = read_flag(file, "tie_word_embeddings", true)};
  check_sizes(config);

  for (const char* key : {"embd_pdrop", "attn_pdrop"}) {
    if (const float rate = read_fraction(file, key, kDefaultDropout); rate != config.dropout) {
      notify(on_notice, "the model's {} is {}, but whelp trains with one dropout rate: resid_pdrop, which is {}", key,
             rate, config.dropout);
    }
  }
  expect_setting(file, "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  expect_setting(file, "n_inner", {4 * config.width, nullptr});
  expect_setting(file, "scale_attn_weights", {true});
  expect_setting(file, "scale_attn_by_inverse_layer_idx", {false});
  expect_setting(file, "add_cross_attention", {false});
  expect_setting(file, "is_causal", {true, nullptr});
  for (const char* key : {"pruned_heads", "quantization_config", "auto_map"}) {
    expect_setting(file, key, {nullptr, json::object()});
  }
  // transformers lets these other names override the sizes.
  expect_setting(file, "hidden_size", {config.width});
  expect_setting(file, "max_position_embeddings", {config.context});
  expect_setting(file, "num_attention_heads", {config.heads});
  expect_setting(file, "num_hidden_layers", {config.layers});
  return config;
}

}  // namespace

Gpt2::Gpt2(const Gpt2Config& config) : config_(config) { check_sizes(config); }

json Gpt2::config_json() const {
  const double dropout = shortest(config_.dropout);
  return {{"architectures", json::array({"GPT2LMHeadModel"})},
          {"model_type", "gpt2"},
          {"vocab_size", config_.vocabulary},
          {"n_positions", config_.context},
          {"n_layer", config_.layers},
          {"n_head", config_.heads},
          {"n_embd", config_.width},
          {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", shortest(config_.norm_epsilon)},
          {"resid_pdrop", dropout},
          {"embd_pdrop", dropout},
          {"attn_pdrop", dropout},
          {"tie_word_embeddings", config_.tied},
          {"bos_token_id", nullptr},
          {"eos_token_id", nullptr}};
}

Gpt2Config read_gpt2_config(const json& file, std::string_view source, const NoticeCallback& on_notice) {
  try {
    return read_settings(file, on_notice);
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

}  // namespace whelp
