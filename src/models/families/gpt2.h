#pragma once

#include "models/architecture.h"

namespace whelp {

struct Gpt2Config {
  int64_t vocabulary = 50257;
  int64_t context = 1024;
  int layers = 12;
  int heads = 12;
  int64_t width = 768;
  float dropout = 0;
  float norm_epsilon = 1e-5F;
  /// The output head is the embedding.
  bool tied = true;
};

class Gpt2 final : public Architecture {
 public:
  /// Refuses sizes that make no model.
  explicit Gpt2(const Gpt2Config& config);

  [[nodiscard]] int64_t vocabulary() const override { return config_.vocabulary; }
  [[nodiscard]] int64_t context() const override { return config_.context; }
  [[nodiscard]] Value logits(const Scope& root, Value tokens) const override;
  [[nodiscard]] nlohmann::json config_json() const override;
  [[nodiscard]] const Gpt2Config& config() const { return config_; }

 private:
  Gpt2Config config_;
};

}  // namespace whelp
