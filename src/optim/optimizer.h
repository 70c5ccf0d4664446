#pragma once

#include "optim/update.h"

// Each optimizer appends one step to a graph, and keeps its state in variables named after itself and the tensor.

namespace whelp {

/// That of the run, unless it is f16, whose range is too small: then the device's default, bf16 or f32.
constexpr DType muon_matmul_type(DType precision, DType device_default) {
  return precision == DType::f16 ? device_default : precision;
}

/// Refuses options that are out of range or contradict each other.
void check_rule(const UpdateRule& rule);

void add_optimizer_step(const UpdateRule& rule, const OptimizerStep& step);
/// AdamW at a multiple of the learning rate, for tensors that the graph's other step leaves out. Its state is its own.
void add_faster_step(const OptimizerStep& step, float lr_factor);

}  // namespace whelp
