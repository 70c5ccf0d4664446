#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/families/shared/rope.h"
#include "models/family.h"
#include "models/gguf_keys.h"

// What the decoder-only transformers that follow Llama share: the keys of their config.json, RoPE, grouped-query
// attention, a gated MLP, RMSNorm, and their names in Hugging Face's and llama.cpp's files. A family takes the parts
// that fit, and writes the others itself. qwen3.cpp is a short example.

namespace whelp {

/// What the family's config class in transformers takes for a key that is absent.
struct TransformerDefaults {
  int64_t vocabulary = 0;
  int64_t context = 0;
  int layers = 32;
  int heads = 32;
  /// 0 means as many as heads.
  int kv_heads = 0;
  int64_t hidden_size = 4096;
  int64_t intermediate_size = 0;
  /// 0 means hidden_size / heads.
  int64_t head_size = 0;
  float norm_epsilon = 1e-6F;
  const char* norm_epsilon_key = "rms_norm_eps";
  double rope_theta = 10000;
  bool tied = false;
  const char* activation = "silu";
  const char* activation_key = "hidden_act";
  /// See RopeDefaults.
  bool rope_as_in_phi = false;
  /// If not 0, each type of layer has its own RoPE, and this is the theta of those with a sliding window.
  double sliding_rope_theta = 0;
  /// With that: see read_proportional_ropes.
  bool proportional_rope = false;
  /// See RopeDefaults for these three.
  double rotated_share = 0;
  std::vector<const char*> rope_keys;
  const char* rope_parameters = nullptr;
};

/// Its width is the hidden size, and its dropout that of attention.
struct TransformerConfig : nn::Sizes {
  int kv_heads = 0;
  int64_t head_size = 0;
  int64_t intermediate_size = 0;
  std::string activation;
  float norm_epsilon = 0;
  /// The output head is the embedding.
  bool tied = false;
  Rope rope;
  /// If present, for the layers that have a window.
  std::optional<Rope> sliding_rope;

  // read_transformer leaves these to the family.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// Each head's queries and keys get an RMSNorm.
  bool qk_norm = false;
  /// Every RMSNorm scales by this plus its weight.
  float norm_offset = 0;
  /// The files hold one qkv_proj and one gate_up_proj.
  bool fused_projections = false;
  /// Each layer's sliding window, or 0. It may be empty.
  std::vector<int> windows;
  /// The layers that rotate nothing. It may be empty.
  std::vector<bool> without_rope;
  /// Of the scores. 0 means 1 / sqrt(head_size).
  double attention_scale = 0;
  double embedding_scale = 1;
  /// Of both branches of pre_norm_block.
  double residual_scale = 1;
  double logit_scale = 1;
  /// Of the logits; 0 for none.
  float soft_cap = 0;
};

/// Reads and checks the keys that all of them have.
TransformerConfig read_transformer(ConfigReader& file, const TransformerDefaults& defaults);
/// final_logit_softcapping, or 0 for null.
float read_soft_cap(ConfigReader& file);
/// sliding_window, or 0 for null.
int read_window(ConfigReader& file, int otherwise);
/// From layer_types or, without that key, from `slides`. `window` is the file's sliding_window, or 0 if it has none.
std::vector<int> read_windows(ConfigReader& file, int layers, int window, const std::function<bool(int layer)>& slides);

// Layers.

/// torch.nn.Linear
nn::Value projection(const nn::Scope& scope, const nn::Value& x, int64_t outputs, bool bias);
/// With the config's epsilon and offset.
nn::Value config_norm(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config);
/// Of full attention with RoPE.
nn::AttentionOptions attention_options(const TransformerConfig& config);
/// With the layer's own window and RoPE.
nn::AttentionOptions attention_options(const TransformerConfig& config, int layer);
/// q_proj, k_proj and v_proj, attention, and o_proj.
nn::Value self_attention(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config,
                         const nn::AttentionOptions& options);
/// down_proj(activation(gate_proj(x)) · up_proj(x))
nn::Value gated_mlp(const nn::Scope& scope, const nn::Value& x, const TransformerConfig& config);

/// From the residual stream before a layer to that after it. The scope is "model.layers.N".
using TransformerBlock =
    std::function<nn::Value(const nn::Scope& scope, nn::Value x, const TransformerConfig& config, int layer)>;
/// Llama's: an RMSNorm before attention, and one before the MLP.
nn::Value pre_norm_block(const nn::Scope& scope, nn::Value x, const TransformerConfig& config, int layer);

/// All the blocks, from the embedded tokens on, for a family whose model begins or ends otherwise than in
/// transformer_model. The scope is "model".
nn::Value transformer_layers(const nn::Scope& scope, nn::Value x, const TransformerConfig& config,
                             const TransformerBlock& block);
/// What follows them: model.norm, and lm_head or the embedding's table.
nn::Logits transformer_head(const nn::Scope& root, const nn::Value& x, const nn::Table& tokens,
                            const TransformerConfig& config);

// GGUF.

/// What llama.cpp's code for an architecture can do. A model that needs more is refused.
struct GgufFeatures {
  /// It reads a divisor for each pair's frequency.
  bool rope_scaling = false;
  /// In o_proj and the MLP.
  bool biases = false;
  /// Other than hidden_size / heads.
  bool any_head_size = false;
  /// Sliding windows that are shorter than the context.
  bool windows = false;
  const char* activation = "silu";
  /// Its RoPE type is not NEOX, so the rows of q and k are reordered. See GgufLayout::Module.
  bool interleaved = false;
};
/// The usual keys, and the names of pre_norm_block's modules and of q_norm and k_norm. The keys for
/// windows, scales and the soft cap are left to the family.
GgufLayout transformer_gguf(std::string_view architecture, const TransformerConfig& config,
                            const GgufFeatures& features = {});
/// The way back: the keys of config.json that read_transformer reads, and those for biases.
nlohmann::json transformer_from_gguf(GgufKeys& keys);

// The whole.

/// model.embed_tokens, the blocks, model.norm and lm_head. `gguf` is empty if llama.cpp lacks the family.
ModelSpec transformer_model(const TransformerConfig& config, TransformerBlock block,
                            std::function<GgufLayout(const TransformerConfig&)> gguf);

/// With the settings key_heads and hidden, and Llama's presets. Keys that change the result in some family, such as
/// sliding_window and layer_types, are refused unless `read` has read them.
Family transformer_family(std::string model_type, std::string title, std::string_view class_name,
                          std::function<ModelSpec(ConfigReader&)> read, Family::FromGguf from_gguf = {});

}  // namespace whelp
