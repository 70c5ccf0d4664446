#include "api/bench/shapes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/families/llama_config.h"
#include "weights/stored_weights.h"
#include "whelp/bench.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using enum LlamaConfig::Family;

struct PublishedShape {
  std::string_view name;
  LlamaConfig::Family family;
  int64_t vocabulary, context;
  int layers, heads, key_heads;
  int64_t head_size, width, hidden;
  bool tied;

  [[nodiscard]] LlamaConfig config() const {
    return {.family = family,
            .vocabulary = vocabulary,
            .context = context,
            .layers = layers,
            .heads = heads,
            .key_heads = key_heads,
            .head_size = head_size,
            .width = width,
            .hidden = hidden,
            .tied = tied,
            .head_norms = family == qwen3};
  }
};

constexpr std::array<PublishedShape, 5> kShapes{{
    {"smollm2-135m", llama, 49152, 8192, 30, 9, 3, 64, 576, 1536, true},
    {"qwen3-0.6b", qwen3, 151936, 40960, 28, 16, 8, 128, 1024, 3072, true},
    {"llama3.2-1b", llama, 128256, 131072, 16, 32, 8, 64, 2048, 8192, true},
    {"qwen3-4b", qwen3, 151936, 40960, 36, 32, 8, 128, 2560, 9728, true},
    {"qwen3-8b", qwen3, 151936, 40960, 36, 32, 8, 128, 4096, 12288, false},
}};

}  // namespace

std::vector<std::string> finetune_shapes() {
  std::vector<std::string> names(kShapes.size());
  std::ranges::transform(kShapes, names.begin(), &PublishedShape::name);
  return names;
}

LlamaConfig config_of_shape(const std::string& shape) {
  const auto* published = std::ranges::find(kShapes, shape, &PublishedShape::name);
  if (published != kShapes.end()) return published->config();
  std::error_code ignored;
  if (!fs::exists(shape, ignored)) {
    refuse("model {} is not a shape or a file: use {}, or a model's {}", quote_path(shape),
           fmt::join(finetune_shapes(), ", "), kConfigFile);
  }
  const fs::path file = fs::is_directory(shape, ignored) ? fs::path(shape) / kConfigFile : fs::path(shape);
  return read_llama_config(read_json_object(file), quote_path(file));
}

}  // namespace whelp
