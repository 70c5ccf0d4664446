// Qwen3.5's dense text models: three layers of Gated DeltaNet for each one of gated attention.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "graph/ops/recurrent.h"
#include "models/config_values.h"
#include "models/families/shared/layer_types.h"
#include "models/families/shared/transformer.h"

namespace whelp::family {
namespace {

constexpr std::string_view kGgufName = "qwen35";
constexpr int kUsualInterval = 4;
constexpr int kMaxDeltaHeads = 1 << 10;

/// The layers of Gated DeltaNet.
struct DeltaNet {
  std::vector<bool> layers;
  int key_heads = 0;
  int value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  int taps = 0;

  [[nodiscard]] int64_t key_width() const { return key_heads * key_size; }
  [[nodiscard]] int64_t value_width() const { return value_heads * value_size; }
  [[nodiscard]] int64_t qkv_width() const { return 2 * key_width() + value_width(); }
};

nn::Value delta_net(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config, const DeltaNet& net) {
  const int heads = net.value_heads;
  const nn::Value qkv = nn::causal_convolution(
      scope / "conv1d", projection(scope / "in_proj_qkv", x, net.qkv_width(), false), {.taps = net.taps, .silu = true});
  const std::vector<nn::Value> ab = nn::split(
      nn::stacked_linear(scope, x, {{"in_proj_a", heads}, {"in_proj_b", heads}}, {.bias = false}), {heads, heads});
  const nn::Value mixed = nn::gated_delta_rule(scope, qkv, ab[0], ab[1], {net.key_heads, net.key_size});
  const nn::Value gate = projection(scope / "in_proj_z", x, net.value_width(), false);
  const nn::Value gated = nn::gated_rms_norm(scope / "norm", mixed, gate, heads, config.norm_epsilon);
  return nn::named(scope, projection(scope / "out_proj", gated, config.width, false));
}

nn::Value gated_attention(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config) {
  const int64_t size = config.head_size;
  const int64_t width = config.heads * size;
  // q_proj gives each head's queries and then its gate.
  const std::vector<nn::Value> by_head =
      nn::split(nn::reshape(projection(scope / "q_proj", x, 2 * width, config.qkv_bias), 2 * size), {size, size});
  const nn::Value keys = projection(scope / "k_proj", x, config.kv_heads * size, config.qkv_bias);
  const nn::Value values = projection(scope / "v_proj", x, config.kv_heads * size, config.qkv_bias);
  const nn::Value mixed =
      nn::causal_attention(scope, nn::reshape(by_head[0], width), keys, values, attention_options(config));
  const nn::Value gated = nn::reshape(mixed, size) * nn::activation("sigmoid", by_head[1]);
  return nn::named(scope, projection(scope / "o_proj", nn::reshape(gated, width), config.width, config.output_bias));
}

nn::Value block(const DeltaNet& net, const nn::Scope& scope, nn::Value x, const TransformerConfig& config, int layer) {
  const nn::Value normed = config_norm(scope / "input_layernorm", x, config);
  x = x + (net.layers[layer] ? delta_net(scope / "linear_attn", normed, config, net)
                             : gated_attention(scope / "self_attn", normed, config));
  return x + gated_mlp(scope / "mlp", config_norm(scope / "post_attention_layernorm", x, config), config);
}

/// The indices up to `first`, and then those of the heads of values. Hugging Face has the heads that share a key side
/// by side, and llama.cpp has the first of each key's, then the second, and so on.
std::vector<int64_t> tiled_heads(const DeltaNet& net, int64_t head_size, int64_t first = 0) {
  const int64_t group = net.value_heads / net.key_heads;
  std::vector<int64_t> order(first + net.value_heads * head_size);
  std::iota(order.begin(), order.begin() + first, 0);
  for (int64_t head = 0; head < net.value_heads; ++head) {
    const auto place = order.begin() + first + head * head_size;
    std::iota(place, place + head_size, first + (head % net.key_heads * group + head / net.key_heads) * head_size);
  }
  return order;
}

/// llama.cpp knows only how many layers there are for each that has full attention.
int64_t attention_interval(const DeltaNet& net) {
  const int64_t interval = std::ranges::find(net.layers, false) - net.layers.begin() + 1;
  if (interval == 1 || interval > std::ssize(net.layers)) refuse_gguf(kGgufName, "layer_types of only one kind");
  for (int64_t layer = 0; layer < std::ssize(net.layers); ++layer) {
    if (net.layers[layer] != ((layer + 1) % interval != 0)) refuse_gguf(kGgufName, "layer_types that do not repeat");
  }
  return interval;
}

GgufLayout gguf(const DeltaNet& net, const TransformerConfig& config) {
  if (net.key_size != net.value_size) refuse_gguf(kGgufName, "a linear_key_head_dim other than linear_value_head_dim");
  GgufLayout layout = transformer_gguf(kGgufName, config, {.any_head_size = true});
  // The pairs take turns among time, height and width, which for text are all the position.
  const auto pairs = static_cast<int32_t>(config.rope.rotated_size(config.head_size) / 2);
  layout.set("rope.dimension_sections", std::vector{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
  layout.set("full_attention_interval", attention_interval(net));
  layout.set("ssm.conv_kernel", int64_t{net.taps});
  layout.set("ssm.state_size", net.key_size);
  layout.set("ssm.group_count", int64_t{net.key_heads});
  layout.set("ssm.time_step_rank", int64_t{net.value_heads});
  layout.set("ssm.inner_size", net.value_width());

  layout.modules.at("model.layers.{}.post_attention_layernorm").name = "blk.{}.post_attention_norm";
  for (auto& [name, module] : layout.modules) {
    if (name.ends_with("norm")) module.offset = config.norm_offset;
  }
  const std::string own = "model.layers.{}.linear_attn.";
  const std::vector heads = tiled_heads(net, 1);
  const std::vector values = tiled_heads(net, net.value_size);
  const std::vector qkv = tiled_heads(net, net.value_size, 2 * net.key_width());
  layout.modules[own + "in_proj_qkv"] = {.name = "blk.{}.attn_qkv", .rows = qkv};
  layout.modules[own + "in_proj_z"] = {.name = "blk.{}.attn_gate", .rows = values};
  layout.modules[own + "in_proj_a"] = {.name = "blk.{}.ssm_alpha", .rows = heads};
  layout.modules[own + "in_proj_b"] = {.name = "blk.{}.ssm_beta", .rows = heads};
  layout.modules[own + "conv1d"] = {
      .name = "blk.{}.ssm_conv1d", .rows = qkv, .shape = {net.qkv_width(), net.taps}, .stays_f32 = true};
  layout.modules[own + "norm"] = {.name = "blk.{}.ssm_norm"};
  layout.modules[own + "out_proj"] = {.name = "blk.{}.ssm_out", .columns = values};
  layout.parameters[own + "dt_bias"] = {{.name = "blk.{}.ssm_dt.bias", .rows = heads}};
  layout.parameters[own + "A_log"] = {
      {.name = "blk.{}.ssm_a",
       .rows = heads,
       .function = [](float log_rate) { return -std::exp(log_rate); },
       .inverse = [](float decay) { return static_cast<float>(std::log(-double{decay})); }}};
  return layout;
}

/// From scratch, its heads are those of attention, and even a shallow model has one layer of that.
DeltaNet read_delta_net(ConfigReader& file, const TransformerConfig& config) {
  if (file.from_scratch() && config.layers < 2) refuse("Qwen3.5 has two kinds of layers, so layers must be at least 2");
  const auto size = [&](const char* key, int64_t usual, int64_t from_scratch, int64_t most) {
    const int value = file.size(key, file.from_scratch() ? std::min(from_scratch, most) : usual);
    check_range(key, value, most);
    return value;
  };
  const int interval =
      size("full_attention_interval", kUsualInterval, std::min(kUsualInterval, config.layers), kMaxLayers);
  DeltaNet net{.layers = read_layer_types(file, config.layers, "linear_attention",
                                          [&](int layer) { return (layer + 1) % interval != 0; }),
               .key_heads = size("linear_num_key_heads", 16, config.heads, kMaxDeltaHeads),
               .value_heads = size("linear_num_value_heads", 32, config.heads, kMaxDeltaHeads),
               .key_size = size("linear_key_head_dim", 128, config.head_size, op::DeltaRule::kMaxHeadSize),
               .value_size = size("linear_value_head_dim", 128, config.head_size, op::DeltaRule::kMaxHeadSize),
               .taps = file.size("linear_conv_kernel_dim", 4)};
  file.expect("linear_conv_kernel_dim", {2, 3, 4});
  if (net.value_heads % net.key_heads != 0) {
    refuse("linear_num_value_heads, {}, must be a multiple of linear_num_key_heads, {}", net.value_heads,
           net.key_heads);
  }
  return net;
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  // The last blocks may be those that predict a second token.
  std::vector<int> recurrent = keys.by_layer(keys.take("attention.recurrent_layers"), 0);
  const int blocks = keys.size(keys.take("block_count"));
  const int layers = std::max(blocks - keys.size(keys.take("nextn_predict_layers"), 0), 0);
  for (int block = layers; block < blocks; ++block) keys.leave_out(fmt::format("blk.{}.", block));
  recurrent.resize(layers);
  config["num_hidden_layers"] = layers;
  config["full_attention_interval"] = keys.size(keys.take("full_attention_interval"), kUsualInterval);
  if (!keys.at("attention.recurrent_layers").is_null()) {
    config["layer_types"] = layer_types_where(recurrent, 1, "linear_attention");
  }
  keys.take("rope.dimension_sections");  // which are all alike for text
  config["linear_conv_kernel_dim"] = keys.size("ssm.conv_kernel");
  config["linear_num_key_heads"] = keys.size("ssm.group_count");
  config["linear_num_value_heads"] = keys.size("ssm.time_step_rank");
  config["linear_key_head_dim"] = config["linear_value_head_dim"] = keys.size("ssm.state_size");
  return config;
}

ModelSpec read(ConfigReader& file) {
  // A quarter of a small model's head would be too few columns to rotate.
  TransformerConfig config = read_transformer(file, {.vocabulary = 248320,
                                                     .context = 32768,
                                                     .heads = 16,
                                                     .kv_heads = 4,
                                                     .intermediate_size = 12288,
                                                     .head_size = 256,
                                                     .rotated_share = file.from_scratch() ? 1 : 0.25,
                                                     .rope_keys = {"mrope_section", "mrope_interleaved"}});
  config.qkv_bias = config.output_bias = file.flag("attention_bias", false);
  config.qk_norm = true;
  config.norm_offset = 1;
  // transformers gives it to the convolution and the gated norm only if it has their fused kernels.
  file.expect("hidden_act", {"silu", "swish"});
  file.expect("output_gate_type", {"silu", "swish", nullptr});
  file.expect("attn_output_gate", {true});
  const DeltaNet net = read_delta_net(file, config);
  ModelSpec spec = transformer_model(config, std::bind_front(block, net), std::bind_front(gguf, net));
  spec.carried = {"mtp."};  // a layer that predicts a second token, for speculative decoding
  spec.file_columns = {{"linear_attn.out_proj.weight", {net.value_heads / net.key_heads, net.value_size}}};
  return spec;
}

}  // namespace

Family qwen3_5_text() {
  Family family = transformer_family("qwen3_5_text", "Qwen3.5", "Qwen3_5ForCausalLM", read, {kGgufName, from_gguf});
  family.multimodal = Multimodal{.model_type = "qwen3_5", .towers = {"visual"}, .tied = false};
  return family;
}

}  // namespace whelp::family
