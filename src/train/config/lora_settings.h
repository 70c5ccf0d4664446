#pragma once

#include "device/device.h"
#include "models/architecture.h"
#include "train/config/settings.h"

namespace whelp {

/// Refuses LoRA where there is nothing to freeze, and its options without it.
void check_lora(const Settings& settings);

/// The type in which a run keeps frozen matrices that are `stored` so in their files; see LoraConfig.
std::optional<DType> frozen_dtype(DType stored, Precision precision, const DeviceInfo& device);

/// Refuses a name in `lora_modules` that matches none of the model's matrices.
LoraConfig lora_config(const Settings& settings, const Architecture& model, std::optional<DType> frozen_dtype = {});

}  // namespace whelp
