#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "models/added_terms.h"
#include "nn/scope.h"

// LoRA (Hu et al., 2021): a model's own weights are frozen, and its linear layers each gain a trainable term of low
// rank. B starts as 0, so at first it is the same model.

namespace whelp {

struct LoraConfig {
  int64_t rank = 16;
  /// What B · A is multiplied by: PEFT's alpha / rank.
  float scale = 1;
  /// Full names, as in "model.layers.0.self_attn.q_proj". Empty means all linear layers and experts, but no router.
  std::set<std::string> modules;
  /// A type in which the frozen matrices are kept, where it is narrower than a pass's.
  std::optional<DType> frozen_dtype;
  /// Up to 0.19.0, PEFT takes an expert's matrix for [inputs, outputs], so its files hold Bᵀ as A and Aᵀ as B.
  bool swaps_expert_factors = false;
  /// The modules that have another rank, at the same scale. None of them is in a stack.
  std::map<std::string, int64_t> other_ranks;

  [[nodiscard]] int64_t rank_of(const std::string& module) const {
    return other_ranks.contains(module) ? other_ranks.at(module) : rank;
  }
};

/// The names of a module's A [rank, inputs] and B [outputs, rank] are its own, followed by these.
constexpr std::string_view kLoraA = ".lora_A.weight";
constexpr std::string_view kLoraB = ".lora_B.weight";

inline bool is_adaptable(const Parameter& parameter) {
  return parameter.hidden != HiddenLayout::none || parameter.is_router;
}

/// A and B of a matrix that is adaptable. Those of experts lie one below the other, as their matrices do.
std::array<Parameter, 2> factors_of(const Parameter& matrix, const LoraConfig& config);

/// PEFT takes a module's full name, or any end of it from a dot on.
bool is_listed(std::string_view module, const std::set<std::string>& list);

/// With its modules spelled out. Refuses a model that has no linear layers, or lacks one of the modules.
LoraConfig checked_lora(LoraConfig config, std::span<const Parameter> parameters);

/// Rewrites the forward pass in the scope's graph.
void add_lora(const Scope& root, const LoraConfig& config);

}  // namespace whelp
