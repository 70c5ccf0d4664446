#pragma once

#include "backends/webgpu/runtime/gpu.h"
#include "backends/webgpu/runtime/tiles.h"

namespace whelp::webgpu {

/// Autotuned once for an adapter and its driver.
Tile fastest_tile(Gpu& gpu, Tuning& tuning);

}  // namespace whelp::webgpu
