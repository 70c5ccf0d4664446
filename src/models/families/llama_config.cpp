#include "models/families/llama_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "graph/ops.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/config_values.h"

namespace whelp {
namespace {

using nlohmann::json;
using enum LlamaConfig::Family;

constexpr int64_t kMaxHidden = 1 << 20;
constexpr int64_t kMaxQueryHeads = 1 << 10;
constexpr const char* kOriginalContext = "original_max_position_embeddings";

/// With transformers' defaults, where they differ among the families.
struct FamilyFacts {
  LlamaConfig::Family family;
  const char* model_type;
  const char* class_name;
  int64_t vocabulary;
  int64_t context;
  int64_t hidden;
};
constexpr std::array<FamilyFacts, 3> kFamilies{{{llama, "llama", "LlamaForCausalLM", 32000, 2048, 11008},
                                                {qwen2, "qwen2", "Qwen2ForCausalLM", 151936, 32768, 22016},
                                                {qwen3, "qwen3", "Qwen3ForCausalLM", 151936, 32768, 22016}}};

const FamilyFacts* family_of(const json& file) {
  const json& type = member(file, "model_type");
  const auto* found = std::ranges::find_if(kFamilies, [&](const FamilyFacts& one) { return type == one.model_type; });
  return found == kFamilies.end() ? nullptr : found;
}

void check_at_least(std::string_view name, double value, double least) {
  if (!(value >= least && std::isfinite(value))) refuse("{} must be at least {}, not {}", name, least, value);
}

void check_rope(const LlamaConfig& config) {
  check_at_least("rope_theta", config.rope_theta, 1);
  if (!config.rope_scaling) return;
  const auto [factor, low, high, context] = *config.rope_scaling;
  check_at_least("the rope scaling's factor", factor, 1);
  if (!(low > 0 && high > low && std::isfinite(high))) {
    refuse("low_freq_factor must be above 0 and below high_freq_factor, but they are {} and {}", low, high);
  }
  check_range(kOriginalContext, context, kMaxContext);
}

/// A config.json has no way to say anything else.
bool fits_its_family(const LlamaConfig& config) {
  if (config.head_norms != (config.family == qwen3) || (config.mlp_bias && config.family != llama)) return false;
  return config.family == qwen2 ? config.qkv_bias && !config.output_bias : config.qkv_bias == config.output_bias;
}

void check_sizes(const LlamaConfig& config) {
  check_common_sizes(config);
  check_range("the width of the MLP", config.hidden, kMaxHidden);
  check_range("the number of heads", config.heads, kMaxQueryHeads);
  check_range("the number of key heads", config.key_heads, config.heads);
  if (config.heads % config.key_heads != 0) {
    refuse("the number of heads, {}, must be a multiple of the number of key heads, {}", config.heads,
           config.key_heads);
  }
  check_range("the width of a head", config.head_size, op::Attention::kMaxHeadSize);
  if (config.head_size % 2 != 0) {
    refuse("the width of a head must be even, since rotary positions turn pairs, but it is {}", config.head_size);
  }
  check_dropout(config.attention_dropout);
  if (!(config.norm_epsilon > 0 && std::isfinite(config.norm_epsilon))) {
    refuse("the norms' epsilon must be above 0, not {}", config.norm_epsilon);
  }
  check_rope(config);
}

Llama3Scaling read_llama3_scaling(const json& rope, int64_t context) {
  const auto required = [&](const char* key) {
    if (!rope.contains(key)) refuse("the rope scaling of type \"llama3\" lacks {}", key);
    return read_number(rope, key, 0);
  };
  return {required("factor"), required("low_freq_factor"), required("high_freq_factor"),
          read_size(rope, kOriginalContext, context)};
}

/// transformers 4 writes rope_theta and rope_scaling, and 5 writes both into rope_parameters.
void read_rope(const json& file, LlamaConfig& config) {
  const char* key = member(file, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const json& rope = member(file, key);
  if (!rope.is_null() && !rope.is_object()) refuse("{} cannot be {}", key, excerpt(rope));
  if (const json& newer = member(file, "rope_parameters"); !newer.empty() && newer != rope) {
    refuse("rope_scaling and rope_parameters differ; keep one of them");
  }
  config.rope_theta = read_number(rope, "rope_theta", read_number(file, "rope_theta", config.rope_theta));

  const json& type = member(rope, rope.contains("rope_type") ? "rope_type" : "type");
  if (type == "llama3") {
    config.rope_scaling = read_llama3_scaling(rope, config.context);
    expect_setting(file, kOriginalContext, {config.rope_scaling->original_context});
  } else if (!type.is_null() && type != "default") {
    refuse(R"({} has the type {}, but whelp computes only with "default" and "llama3")", key, excerpt(type));
  }
  constexpr std::array<std::string_view, 8> kKnown{
      "rope_type",        "type",           "rope_theta",           "factor", "low_freq_factor",
      "high_freq_factor", kOriginalContext, "partial_rotary_factor"};
  for (const auto& item : rope.items()) {
    if (std::ranges::find(kKnown, item.key()) != kKnown.end()) continue;
    refuse("{} has the setting {}, which whelp does not know", key, quote(item.key()));
  }
  for (const json* place : {&file, &rope}) expect_setting(*place, "partial_rotary_factor", {1, nullptr});
}

void refuse_the_unsupported(const json& file, const LlamaConfig& config) {
  expect_setting(file, "hidden_act", {"silu", "swish"});
  expect_setting(file, "rope_interleaved", {false});
  expect_setting(file, "is_causal", {true, nullptr});
  expect_setting(file, "use_sliding_window", {false, nullptr});
  // Qwen's files name a window that use_sliding_window then turns off.
  if (config.family == llama) expect_setting(file, "sliding_window", {nullptr, config.context});
  for (const json& type : member(file, "layer_types")) {
    if (type == "full_attention") continue;
    refuse("layer_types has {}, but whelp computes only with \"full_attention\"", excerpt(type));
  }
  for (const char* key : {"attention_chunk_size", "pruned_heads", "quantization_config", "auto_map"}) {
    expect_setting(file, key, {nullptr, json::object()});
  }
}

LlamaConfig read_settings(const json& file) {
  const FamilyFacts* facts = family_of(file);
  if (facts == nullptr)
    refuse("model_type is {}, which is not of the Llama family", excerpt(member(file, "model_type")));
  LlamaConfig config{.family = facts->family,
                     .vocabulary = read_size(file, "vocab_size", facts->vocabulary),
                     .context = read_size(file, "max_position_embeddings", facts->context),
                     .layers = read_size(file, "num_hidden_layers", 32),
                     .heads = read_size(file, "num_attention_heads", 32),
                     .width = read_size(file, "hidden_size", 4096),
                     .hidden = read_size(file, "intermediate_size", facts->hidden),
                     .tied = read_flag(file, "tie_word_embeddings", false),
                     .norm_epsilon = read_fraction(file, "rms_norm_eps", 1e-6F),
                     .attention_dropout = read_fraction(file, "attention_dropout", 0)};
  const auto size_or = [&](const char* key, int64_t otherwise) {
    return member(file, key).is_null() ? static_cast<int>(otherwise) : read_size(file, key, 0);
  };
  config.key_heads = size_or("num_key_value_heads", config.heads);
  config.head_size = size_or("head_dim", config.family == qwen3 ? 128 : config.width / std::max(config.heads, 1));
  config.output_bias = config.family != qwen2 && read_flag(file, "attention_bias", false);
  config.qkv_bias = config.family == qwen2 || config.output_bias;
  config.mlp_bias = config.family == llama && read_flag(file, "mlp_bias", false);
  config.head_norms = config.family == qwen3;
  read_rope(file, config);
  check_sizes(config);
  refuse_the_unsupported(file, config);
  return config;
}

}  // namespace

Llama::Llama(const LlamaConfig& config) : config_(config) { check_sizes(config); }

json Llama::config_json() const {
  if (!fits_its_family(config_)) fail("the model's biases and head norms are not those of its family");
  const FamilyFacts& facts = *std::ranges::find(kFamilies, config_.family, &FamilyFacts::family);
  json file{{"architectures", json::array({facts.class_name})},
            {"model_type", facts.model_type},
            {"vocab_size", config_.vocabulary},
            {"max_position_embeddings", config_.context},
            {"num_hidden_layers", config_.layers},
            {"num_attention_heads", config_.heads},
            {"num_key_value_heads", config_.key_heads},
            {"head_dim", config_.head_size},
            {"hidden_size", config_.width},
            {"intermediate_size", config_.hidden},
            {"hidden_act", "silu"},
            {"rms_norm_eps", shortest(config_.norm_epsilon)},
            {"attention_dropout", shortest(config_.attention_dropout)},
            {"tie_word_embeddings", config_.tied},
            {"rope_theta", config_.rope_theta},
            {"bos_token_id", nullptr},
            {"eos_token_id", nullptr}};
  if (config_.family != qwen2) file["attention_bias"] = config_.output_bias;
  if (config_.family == llama) file["mlp_bias"] = config_.mlp_bias;
  // The older form, which every version of transformers reads.
  if (const auto& scaling = config_.rope_scaling) {
    file["rope_scaling"] = {{"rope_type", "llama3"},
                            {"factor", scaling->factor},
                            {"low_freq_factor", scaling->low_frequency_factor},
                            {"high_freq_factor", scaling->high_frequency_factor},
                            {kOriginalContext, scaling->original_context}};
  }
  return file;
}

bool is_llama_family(const json& file) { return family_of(file) != nullptr; }

LlamaConfig read_llama_config(const json& file, std::string_view source) {
  try {
    return read_settings(file);
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

}  // namespace whelp
