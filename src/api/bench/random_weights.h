#pragma once

#include <span>

#include "device/runtime.h"

namespace whelp {

/// As most models are published.
constexpr DType kRandomWeightsType = DType::bf16;

/// Stands in for a model's files. Sampling billions of numbers would take longer than the benchmark, so each matrix is
/// a stretch of one short series that repeats.
void load_random_weights(Runtime& runtime, std::span<const Parameter> parameters, uint64_t seed);

}  // namespace whelp
