#pragma once

#include <span>

#include "device/runtime.h"

// Moving a model's weights to and from a runtime whose plans have been reserved.

namespace whelp {

/// Writes the weight and its working copy, whichever the runtime has.
void write_weight(Runtime& runtime, const Parameter& parameter, const HostTensor& tensor);

/// The master weight, without padding.
HostTensor read_weight(const Runtime& runtime, const Parameter& parameter);

/// Draws each from a stream of its own name, so that the same seed gives the same model on every device.
void initialize_weights(Runtime& runtime, std::span<const Parameter> parameters, uint64_t seed);

int64_t count_elements(std::span<const Parameter> parameters);

}  // namespace whelp
