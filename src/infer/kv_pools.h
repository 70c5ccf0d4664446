#pragma once

#include "device/runtime.h"

// The memory of a paged KV cache: the pools of a decoding graph, one for each attention layer. They are allocated a
// few layers at a time, so that a cache that grows is never held twice.

namespace whelp {

/// Call it before anything else of the graph is reserved, which would otherwise share the pools' buffers.
void reserve_pools(Runtime& runtime, const Graph& pass);

/// Waits for all that has been queued on the device.
void wait_for_pools(const Runtime& runtime, const Graph& pass);

/// For the same pass with a smaller and a larger cache: the most that growing needs beyond what is held already.
int64_t bytes_to_grow_pools(const Graph& smaller, const Graph& larger);
/// Copies each pool into its larger one on the device, and frees it. If this throws, the cache is lost.
void grow_pools(Runtime& runtime, const Graph& smaller, const Graph& larger);

}  // namespace whelp
