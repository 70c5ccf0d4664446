#pragma once

#include <optional>
#include <span>

#include "device/runtime.h"
#include "models/passes.h"
#include "whelp/trace.h"

namespace whelp {

/// Looks inside a model, by making outputs of the values that its layers tap. It keeps the latest plan.
class Tracer {
 public:
  /// The runtime already holds the weights in this form. It and the model outlive this.
  Tracer(Runtime& runtime, const Architecture& model, DType precision, WeightForm weights);

  /// Takes from one token to as many as the model's context and Trace::kMostTokens allow, and a layer that exists. It
  /// leaves Trace::tokens empty.
  Trace trace(std::span<const int32_t> tokens, int layer);

 private:
  struct Loaded {
    int64_t length;
    int layer;
    Tap tap;
    Executable executable;
  };

  Runtime* runtime_;
  const Architecture* model_;
  DType precision_;
  WeightForm weights_;
  std::optional<Loaded> loaded_;
};

}  // namespace whelp
