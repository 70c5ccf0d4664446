#pragma once

#include <span>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "weights/weights.h"

// A parameter such as "mlp.experts.gate_up_proj" holds the matrices of all experts. transformers 5 may save it whole,
// but published checkpoints have a tensor for each part of each matrix, as in "mlp.experts.7.up_proj.weight". Every
// program reads those, so that is what whelp writes.

namespace whelp {

/// In the order of the parameter's rows. `key` is that of the whole.
std::vector<std::string> expert_keys(const Parameter& parameter, const std::string& key);
/// Of each of those tensors.
Shape expert_part_shape(const Parameter& parameter);

/// In its stored_shape.
HostTensor joined_experts(const Parameter& parameter, std::span<const StoredWeight> parts);

/// The parts of `whole`, which is fetched for the first of them and let go after the last.
std::vector<TensorToWrite> split_experts(const Parameter& parameter, const TensorToWrite& whole);

}  // namespace whelp
