#include "api/bench/shapes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/registry.h"
#include "weights/folder_source.h"
#include "whelp/bench.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

struct PublishedShape {
  std::string_view name, model_type;
  int64_t vocabulary, context;
  int layers, heads, kv_heads;
  int64_t head_size, hidden_size, intermediate_size;
  bool tied;
  /// The other keys of its config.json that bear on the work.
  std::string_view more = "{}";
  /// If not 0, layer_types has a sliding window in all but the last of so many layers.
  int window_period = 0;

  [[nodiscard]] nlohmann::json config() const {
    nlohmann::json keys = nlohmann::json::parse(more);
    keys.update({{"model_type", model_type},
                 {"vocab_size", vocabulary},
                 {"max_position_embeddings", context},
                 {"num_hidden_layers", layers},
                 {"num_attention_heads", heads},
                 {"num_key_value_heads", kv_heads},
                 {"head_dim", head_size},
                 {"hidden_size", hidden_size},
                 {"intermediate_size", intermediate_size},
                 {"tie_word_embeddings", tied}});
    for (int layer = 1; window_period != 0 && layer <= layers; ++layer) {
      keys["layer_types"].push_back(layer % window_period == 0 ? "full_attention" : "sliding_attention");
    }
    return keys;
  }
};

constexpr auto kShapes = std::to_array<PublishedShape>({
    {"smollm2-135m", "llama", 49152, 8192, 30, 9, 3, 64, 576, 1536, true},
    {"qwen3-0.6b", "qwen3", 151936, 40960, 28, 16, 8, 128, 1024, 3072, true},
    {"llama3.2-1b", "llama", 128256, 131072, 16, 32, 8, 64, 2048, 8192, true},
    {"qwen3-4b", "qwen3", 151936, 40960, 36, 32, 8, 128, 2560, 9728, true},
    {"qwen3-8b", "qwen3", 151936, 40960, 36, 32, 8, 128, 4096, 12288, false},
    {"gemma3-270m", "gemma3_text", 262144, 32768, 18, 4, 1, 256, 640, 2048, true, R"({"sliding_window": 512})"},
    {"gemma3-1b", "gemma3_text", 262144, 32768, 26, 4, 1, 256, 1152, 6912, true, R"({"sliding_window": 512})"},
    {"granite3.3-2b", "granite", 49159, 131072, 40, 32, 8, 64, 2048, 8192, true,
     R"({"embedding_multiplier": 12, "attention_multiplier": 0.015625, "residual_multiplier": 0.22,
         "logits_scaling": 8})"},
    {"smollm3-3b", "smollm3", 128256, 65536, 36, 16, 4, 128, 2048, 11008, true},
    {"phi3-mini", "phi3", 32064, 4096, 32, 32, 32, 96, 3072, 8192, false, R"({"sliding_window": 2047})"},
    {"phi4-mini", "phi3", 200064, 4096, 32, 24, 8, 128, 3072, 8192, true, R"({"partial_rotary_factor": 0.75})"},
    {"mistral-7b", "mistral", 32768, 32768, 32, 32, 8, 128, 4096, 14336, false, R"({"sliding_window": null})"},
    {"ministral-8b", "ministral", 131072, 32768, 36, 32, 8, 128, 4096, 12288, false, R"({"sliding_window": 32768})"},
    {"gemma4-e2b", "gemma4_text", 262144, 131072, 35, 8, 1, 256, 1536, 6144, true,
     R"({"num_kv_shared_layers": 20, "use_double_wide_mlp": true, "final_logit_softcapping": 30})", 5},
    {"gemma4-e4b", "gemma4_text", 262144, 131072, 42, 8, 2, 256, 2560, 10240, true,
     R"({"num_kv_shared_layers": 18, "final_logit_softcapping": 30})"},
    {"qwen3.5-0.8b", "qwen3_5_text", 248320, 262144, 24, 8, 2, 256, 1024, 3584, true,
     R"({"linear_num_value_heads": 16})"},
    {"qwen3.5-2b", "qwen3_5_text", 248320, 262144, 24, 8, 2, 256, 2048, 6144, true,
     R"({"linear_num_value_heads": 16})"},
    {"qwen3.5-4b", "qwen3_5_text", 248320, 262144, 32, 16, 4, 256, 2560, 9216, true},
    {"lfm2-350m", "lfm2", 65536, 128000, 16, 16, 8, 64, 1024, 6656, true,
     R"({"full_attn_idxs": [2, 5, 8, 10, 12, 14]})"},
    {"lfm2-1.2b", "lfm2", 65536, 128000, 16, 32, 8, 64, 2048, 12288, true,
     R"({"full_attn_idxs": [2, 5, 8, 10, 12, 14]})"},
    {"bitnet-2b", "bitnet", 128256, 4096, 30, 20, 5, 128, 2560, 6912, true,
     R"({"quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear",
         "quantization_mode": "online"}})"},
    {"ministral3-3b", "ministral3", 131072, 262144, 26, 32, 8, 128, 3072, 9216, true},
    {"qwen3-30b-a3b", "qwen3_moe", 151936, 40960, 48, 32, 4, 128, 2048, 6144, false, R"({"norm_topk_prob": true})"},
    // None so small is published: it is the one above with fewer layers.
    {"qwen3-moe-7b", "qwen3_moe", 151936, 40960, 11, 32, 4, 128, 2048, 6144, false, R"({"norm_topk_prob": true})"},
});

}  // namespace

std::vector<std::string> finetune_shapes() {
  std::vector<std::string> names(kShapes.size());
  std::ranges::transform(kShapes, names.begin(), &PublishedShape::name);
  return names;
}

Architecture architecture_of_shape(const std::string& shape) {
  const auto* published = std::ranges::find(kShapes, shape, &PublishedShape::name);
  if (published != kShapes.end()) return read_architecture(published->config(), quote(shape));
  std::error_code ignored;
  if (!fs::exists(shape, ignored)) {
    refuse("model {} is not a shape or a file: use {}, or a model's {}", quote_path(shape),
           fmt::join(finetune_shapes(), ", "), kConfigFile);
  }
  const fs::path file = fs::is_directory(shape, ignored) ? fs::path(shape) / kConfigFile : fs::path(shape);
  return read_architecture(read_json_object(file), quote_path(file));
}

}  // namespace whelp
