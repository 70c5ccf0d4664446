#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace whelp {

struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  float weight_decay = 0.1F;
  /// Biases and the weights of norms decay too.
  bool decay_vectors = false;
};

struct Update {
  Parameter parameter;
  Value gradient;
};

/// Appends one AdamW step over all the parameters. `verdict` is gradient_clip's, and `rate` is f32 [1].
void add_adamw(std::span<const Update> updates, Value verdict, Value rate, const AdamWOptions& options);

/// A tensor of an optimizer's state, in the shape in which it is saved.
struct StateTensor {
  VariableName name;
  Shape shape;
};

/// All that add_adamw keeps from one step to the next.
std::vector<StateTensor> adamw_state(std::span<const Parameter> parameters);

}  // namespace whelp
