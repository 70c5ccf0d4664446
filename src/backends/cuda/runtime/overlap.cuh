#pragma once

#include "backends/cuda/runtime/vectors.cuh"

// A step of decoding is a chain of kernels that each take a microsecond or two, most of it waiting for memory. From
// Hopper on, a kernel may start while those before it still run, and fetch its weights meanwhile: programmatic
// dependent launch.

namespace whelp::cuda {

/// For a kernel that has long work to do before it waits.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Lets the next kernel start, and waits until all earlier ones are done. Before this, a kernel that was launched to
/// overlap may read only what no kernel of its program writes, and may write nothing.
__device__ inline void await_earlier_kernels() {
  let_next_kernel_start();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// A hint, which is safe at any time.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// For a kernel all of whose threads call await_earlier_kernels.
template <typename Arguments>
Launch overlapping_launcher(const Context& context, void (*kernel)(Arguments), const Geometry& geometry,
                            const Arguments& arguments) {
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, kernel), "describing a kernel");
  // Code for an older chip may run here too, and it does not wait.
  const bool overlaps = context.overlaps_kernels && compiled.ptxVersion >= 90;
  return [=](cudaStream_t stream) {
    reserve_shared_memory(kernel, geometry);
    cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{geometry.blocks, geometry.threads, static_cast<size_t>(geometry.shared_bytes),
                                    stream,          &overlap,         overlaps ? 1U : 0U};
    check(cudaLaunchKernelEx(&config, kernel, arguments), "launching a kernel");
  };
}

}  // namespace whelp::cuda
