#include "nn/cache.h"

#include "graph/functions.h"

namespace whelp {

Value self_attention(const Scope& scope, Value qkv, const SelfAttention& options) {
  const Pass& pass = scope.pass();
  const auto& [heads, dropout, group, window] = options;
  pass.declare({LayerMemory::Kind::kv_cache, window});
  if (!pass.cache) {
    return attention(qkv, {heads, pass.length, dropout, pass.packed ? pass.positions : Value{}, group, window});
  }
  const TensorType type{qkv.dtype(), {pass.cache->slot_count, pass.cache->capacity, qkv.columns() / (group + 2) * 2}};
  const Value cache =
      scope.graph().variable({Role::cache, (scope / std::to_string(pass.cache->capacity)).name()}, type);
  return cached_attention(qkv, pass.positions, pass.cache->slots, cache, heads, group);
}

}  // namespace whelp
