#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "models/added_terms.h"
#include "models/architecture.h"

namespace whelp {

struct LoraConfig {
  int64_t rank = 16;
  /// What B · A is multiplied by: PEFT's alpha / rank.
  float scale = 1;
  /// Full names, as in "model.layers.0.self_attn.q_proj". Empty means all the hidden matrices.
  std::set<std::string> modules;
  /// A type in which the frozen matrices are kept, where it is narrower than a pass's.
  std::optional<DType> frozen_dtype;
  /// Their rows of the embedding and the head train too; see models/trainable_tokens.h.
  std::vector<int32_t> tokens;
};

/// The names of a module's A [rank, inputs] and B [outputs, rank] are its own, followed by these.
constexpr std::string_view kLoraA = ".lora_A.weight";
constexpr std::string_view kLoraB = ".lora_B.weight";

/// PEFT takes a module's full name, or any end of it from a dot on.
bool is_listed(std::string_view module, const std::set<std::string>& list);

/// A model whose own weights are frozen, and whose hidden matrices each gain a trainable term of low rank (Hu et al.,
/// 2021). B starts as 0, so at first it is the same model.
class Lora final : public Architecture {
 public:
  /// Refuses a model that has no such matrices, or lacks one of the modules.
  Lora(std::shared_ptr<const Architecture> base, LoraConfig config);

  [[nodiscard]] const Architecture& base() const { return *base_; }
  /// Its modules are spelled out.
  [[nodiscard]] const LoraConfig& config() const { return config_; }
  [[nodiscard]] int64_t vocabulary() const override { return base_->vocabulary(); }
  [[nodiscard]] int64_t context() const override { return base_->context(); }
  [[nodiscard]] Value logits(const Scope& root, Value tokens) const override;
  [[nodiscard]] nlohmann::json config_json() const override;

 private:
  std::shared_ptr<const Architecture> base_;
  LoraConfig config_;
};

/// Those of a Lora or a WithTokenRows. Other models have none.
std::span<const int32_t> trainable_tokens(const Architecture& model);

}  // namespace whelp
