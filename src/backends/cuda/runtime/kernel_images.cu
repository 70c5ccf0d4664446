#include "backends/cuda/runtime/kernel_images.h"

#include <string>

#include "backends/cuda/runtime/resources.h"
#include "core/mentions.h"
#include "whelp/error.h"

namespace whelp::cuda {
namespace {

/// It is compiled for the same architectures as every kernel outside hopper/.
__global__ void witness_kernel() {}

}  // namespace

void require_kernel_images(const cudaDeviceProp& properties) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, witness_kernel);
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or the next launch would report it
  if (status == cudaErrorMemoryAllocation) check(status, "loading the kernels");
  const std::string architecture = std::to_string(properties.major * 10 + properties.minor);
  throw InputError(std::string("this build of whelp has no kernels for ") + properties.name + ", which is sm_" +
                   architecture + " (" + cudaGetErrorString(status) + "): build it with CUDA_ARCHITECTURES=" +
                   architecture + ", or choose " + option("device", "webgpu") + " or cpu");
}

}  // namespace whelp::cuda
