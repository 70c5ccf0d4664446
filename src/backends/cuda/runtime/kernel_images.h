#pragma once

#include <cuda_runtime_api.h>

namespace whelp::cuda {

/// Refuses the selected GPU if this build has no code that runs on it.
void require_kernel_images(const cudaDeviceProp& properties);

}  // namespace whelp::cuda
