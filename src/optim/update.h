#pragma once

#include <limits>
#include <span>
#include <string>

#include "graph/functions.h"
#include "whelp/update_rules.h"

// What the optimizers are written with.

namespace whelp {

/// A tensor to update.
struct Optimized {
  std::string name;
  /// As its state is saved. On a device, rows of zeros may follow.
  Shape shape;
  /// f32 variable, f32 value, and a 16-bit variable or nothing.
  Value weight, gradient, copy;
  float weight_decay = 0;
  HiddenLayout hidden = HiddenLayout::none;
  /// Of a matrix that is several, one below the other. A tensor of more dimensions says so by its shape.
  int64_t matrices = 1;
};

/// What one step of any rule works from.
struct OptimizerStep {
  std::span<const Optimized> tensors;
  Clipping clipping;
  /// The learning rate, f32 [1].
  Value lr;
  /// See muon_matmul_type.
  DType matmul_type = DType::f32;
  /// The most that the device takes in one tensor.
  int64_t max_tensor_bytes = std::numeric_limits<int64_t>::max();
};

/// The names of an optimizer's state. A null one is not kept.
struct StateNames {
  const char* optimizer = nullptr;
  const char* count = nullptr;
  const char* m = nullptr;
  const char* v = nullptr;
};

UpdateInputs inputs_with_state(const OptimizerStep& step, const StateNames& names);
op::Update decays_of(const OptimizerStep& step);

void add_adamw_step(const AdamWRule& rule, const OptimizerStep& step, float lr_factor = 1);

}  // namespace whelp
