#pragma once

#include "models/architecture.h"

namespace whelp {

struct BdhConfig {
  int64_t vocabulary = 256;
  /// That it was trained with. The model itself has no limit.
  int64_t context = 512;
  int layers = 6;
  int heads = 4;
  int64_t width = 256;
  /// In each head.
  int64_t neurons = 8192;
  float dropout = 0;
  Quantization encoder, encoder_v, decoder;
};

/// The Dragon Hatchling (Kosowski et al., 2025).
class Bdh final : public Architecture {
 public:
  /// Refuses sizes that make no model.
  explicit Bdh(const BdhConfig& config);

  [[nodiscard]] int64_t vocabulary() const override { return config_.vocabulary; }
  [[nodiscard]] int64_t context() const override { return config_.context; }
  [[nodiscard]] bool is_recurrent() const override { return true; }
  [[nodiscard]] Value logits(const Scope& root, Value tokens) const override;
  [[nodiscard]] nlohmann::json config_json() const override;
  [[nodiscard]] const BdhConfig& config() const { return config_; }

 private:
  BdhConfig config_;
};

}  // namespace whelp
