#pragma once

#include <functional>

#include "infer/layerwise.h"

namespace whelp {

/// Gets a parameter's blocks, in its shape_of_blocks.
using BlocksCallback = std::function<void(const Parameter&, const HostTensor&)>;

/// Runs a float model on the sample, and rounds each matrix that has a type so as to keep its outputs there; see
/// quant/error_feedback.h. It passes over tables that are only looked up, and weights that have their type already.
/// The types are a mix's, whose blocks never reorder columns. `poll` is called often, and may throw.
void calibrate(Device& device, const Architecture& model, const StoredWeights& weights, const BlockTypes& types,
               const TextSample& sample, const BlocksCallback& on_blocks, const std::function<void()>& poll);

}  // namespace whelp
