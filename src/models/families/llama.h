#pragma once

#include <optional>
#include <vector>

#include "models/architecture.h"

namespace whelp {

/// Llama 3.1 reaches a longer context by turning its slow pairs `factor` times slower still.
struct Llama3Scaling {
  double factor = 8;
  /// Pairs that make fewer turns than the first in the original context are slowed, and those above the second are not.
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_context = 8192;
};

struct LlamaConfig {
  /// Its name in files. What sets a family apart is below.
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
  float norm_epsilon = 1e-5F;
  float attention_dropout = 0;
  double rope_theta = 10000;
  std::optional<Llama3Scaling> rope_scaling;

  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// Each head's queries and keys get an RMSNorm.
  bool head_norms = false;
};

/// Radians for each position, for each pair of a head.
std::vector<double> rotary_frequencies(const LlamaConfig& config);

/// Llama, and what differs from it in a few switches: SmolLM2, TinyLlama, Qwen2 and Qwen3.
class Llama final : public Architecture {
 public:
  /// Refuses sizes that make no model.
  explicit Llama(const LlamaConfig& config);

  [[nodiscard]] const LlamaConfig& config() const { return config_; }
  [[nodiscard]] int64_t vocabulary() const override { return config_.vocabulary; }
  [[nodiscard]] int64_t context() const override { return config_.context; }
  [[nodiscard]] Value logits(const Scope& root, Value tokens) const override;
  [[nodiscard]] nlohmann::json config_json() const override;

 private:
  LlamaConfig config_;
};

}  // namespace whelp
