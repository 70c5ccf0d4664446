// Ministral 3: a Mistral with YaRN, whose queries grow past the original context as Llama 4's do.

#include "core/error.h"
#include "io/json.h"
#include "models/config_values.h"
#include "models/families/shared/mistral.h"

namespace whelp::family {
namespace {

constexpr const char* kGrowth = "llama_4_scaling_beta";
constexpr const char* kOriginalContext = "original_max_position_embeddings";

constexpr const char* kUsualRope = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
  "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})";
constexpr const char* kScratchRope = R"({"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})";

Rope::QueryGrowth read_growth(const nlohmann::json& parameters) {
  for (const char* key : {kGrowth, kOriginalContext}) {
    if (member(parameters, key).is_null()) refuse("rope_parameters lacks {}", key);
  }
  const Rope::QueryGrowth growth{read_number(parameters, kGrowth, 0), read_size(parameters, kOriginalContext, 0)};
  if (!(growth.factor >= 0 && growth.factor <= 100)) refuse("{} must be from 0 to 100, not {}", kGrowth, growth.factor);
  check_range(kOriginalContext, growth.original_context, kMaxContext);
  return growth;
}

GgufLayout gguf(const TransformerConfig& config) {
  GgufLayout layout =
      transformer_gguf("mistral3", config, {.rope_scaling = true, .any_head_size = true, .interleaved = true});
  layout.set("rope.scaling.original_context_length", config.rope.query_growth.original_context);
  layout.set("attention.temperature_scale", static_cast<float>(config.rope.query_growth.factor));
  return layout;
}

nlohmann::json from_gguf(GgufKeys& keys) {
  nlohmann::json config = transformer_from_gguf(keys);
  nlohmann::json& scaling = config["rope_scaling"];
  scaling[kGrowth] = keys.number("attention.temperature_scale", 0);
  scaling.emplace(kOriginalContext, keys.size("rope.scaling.original_context_length", keys.size("context_length")));
  return config;
}

ModelSpec read(ConfigReader& file) {
  TransformerConfig config =
      read_transformer(file, {.vocabulary = 131072,
                              .context = 262144,
                              .layers = 34,
                              .kv_heads = 8,
                              .intermediate_size = 14336,
                              .head_size = 128,
                              .norm_epsilon = 1e-5F,
                              .rope_keys = {kGrowth, kOriginalContext, "max_position_embeddings"},
                              .rope_parameters = file.from_scratch() ? kScratchRope : kUsualRope});
  config.rope.query_growth = read_growth(member(file.written(), "rope_scaling"));
  config.windows.assign(config.layers, read_window(file, 0));
  file.write("pad_token_id", nullptr);  // transformers' default is an id of the published tokenizer
  return transformer_model(config, pre_norm_block, gguf);
}

}  // namespace

Family ministral3() {
  Family family =
      transformer_family("ministral3", "Ministral 3", "Ministral3ForCausalLM", read, {"mistral3", from_gguf});
  family.multimodal = mistral3();
  return family;
}

}  // namespace whelp::family
