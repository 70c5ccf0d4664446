#pragma once

#include "nn/memory.h"
#include "nn/scope.h"

namespace whelp {

struct SelfAttention {
  int heads = 1;
  float dropout = 0;
  /// Query heads for each KV head.
  int group = 1;
  /// See op::Attention::window.
  int32_t window = kNoWindow;
};

/// Declares the layer's KV cache, and attends: within the sequence or, when the pass has a cache, to all that came
/// before. The scope names the cache, so no two layers may share one.
Value self_attention(const Scope& scope, Value qkv, const SelfAttention& options);

}  // namespace whelp
