#pragma once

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
  /// Full names, as in "model.layers.0.self_attn.q_proj". Empty means all the linear layers.
  std::set<std::string> modules;
  /// A type in which the frozen matrices are kept, where it is narrower than a pass's.
  std::optional<DType> frozen_dtype;
};

/// The names of a module's A [rank, inputs] and B [outputs, rank] are its own, followed by these.
constexpr std::string_view kLoraA = ".lora_A.weight";
constexpr std::string_view kLoraB = ".lora_B.weight";

/// PEFT takes a module's full name, or any end of it from a dot on.
bool is_listed(std::string_view module, const std::set<std::string>& list);

/// With its modules spelled out. Refuses a model that has no linear layers, or lacks one of the modules.
LoraConfig checked_lora(LoraConfig config, std::span<const Parameter> parameters);

/// Rewrites the forward pass in the scope's graph.
void add_lora(const Scope& root, const LoraConfig& config);

}  // namespace whelp
