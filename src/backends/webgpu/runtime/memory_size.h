#pragma once

#include <optional>

#include "backends/webgpu/runtime/gpu.h"

namespace whelp::webgpu {

/// The size of a discrete GPU's own memory; nothing for one that shares the host's. WebGPU does not tell, so this asks
/// Vulkan, and assumes a small card without it.
std::optional<int64_t> dedicated_memory(const Adapter& adapter);

}  // namespace whelp::webgpu
