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

/// Attends within the sequence or, when the pass has a cache, to all that came before. The layer has declared a KV
/// cache with this window. The scope names its pool, which only layers with the same keys and values may share.
Value self_attention(const Scope& scope, Value qkv, const SelfAttention& options);

}  // namespace whelp
