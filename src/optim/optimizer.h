#pragma once

#include <limits>
#include <span>
#include <string>

#include "graph/functions.h"
#include "whelp/update_rules.h"

// Each optimizer appends one step to a graph, and keeps its state in variables named after itself and the tensor.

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
  /// f32 [1]
  Value rate;
  /// See muon_matmul_type.
  DType matmul_type = DType::f32;
  /// The most that the device takes in one tensor.
  int64_t max_tensor_bytes = std::numeric_limits<int64_t>::max();
};

/// That of the run, unless it is f16, whose range is too small: then the device's default, bf16 or f32.
constexpr DType muon_matmul_type(DType precision, DType device_default) {
  return precision == DType::f16 ? device_default : precision;
}

/// Refuses options that are out of range or contradict each other.
void check_rule(const UpdateRule& rule);

void add_optimizer_step(const UpdateRule& rule, const OptimizerStep& step);
/// AdamW at a multiple of the rate, for tensors that the graph's other step leaves out. Its state is its own.
void add_faster_step(const OptimizerStep& step, float lr_factor);

}  // namespace whelp
