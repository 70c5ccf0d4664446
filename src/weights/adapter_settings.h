#pragma once

#include <nlohmann/json_fwd.hpp>
#include <set>
#include <span>
#include <string>

#include "models/lora.h"

// The settings in PEFT's adapter_config.json that say what LoRA computes.

namespace whelp {

constexpr const char* kTokensSetting = "trainable_token_indices";

/// Refuses any setting with which PEFT would compute something else than plain LoRA.
void refuse_variants(const nlohmann::json& file);

/// `stored` are the modules that have tensors, as PEFT names them.
LoraConfig read_lora(const nlohmann::json& file, const std::set<std::string>& stored);

/// Adds target_modules and, since to PEFT experts and routers are no linear modules, target_parameters.
void describe_targets(nlohmann::json& config, const LoraConfig& lora, std::span<const Parameter> base_parameters);

}  // namespace whelp
