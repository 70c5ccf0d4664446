#include "nn/cache.h"

#include "graph/functions.h"

namespace whelp {

Value self_attention(const Scope& scope, Value qkv, const SelfAttention& options) {
  const Pass& pass = scope.pass();
  const auto& [heads, dropout, group, window] = options;
  if (!pass.cache) {
    return attention(qkv, {heads, pass.length, dropout, pass.packed ? pass.positions : Value{}, group, window});
  }
  const auto& [blocks, tables] = pass.cache->pools.at(window);
  const TensorType type{qkv.dtype(), {blocks * op::CachedAttention::kBlockTokens, qkv.columns() / (group + 2) * 2}};
  // While a pool grows, the runtime has it in both sizes.
  const Value pool = scope.graph().variable({Role::cache, (scope / std::to_string(blocks)).name()}, type);
  return cached_attention({heads, group, window}, qkv, pass.positions, tables, pool);
}

}  // namespace whelp
