#pragma once

#include "models/lora.h"
#include "train/settings.h"

namespace whelp {

/// Refuses LoRA where there is nothing to freeze, and its options without it.
void check_lora(const Settings& settings);

/// Refuses a name in `lora_modules` that matches none of the model's matrices.
LoraConfig lora_config(const Settings& settings, const Architecture& model);

}  // namespace whelp
