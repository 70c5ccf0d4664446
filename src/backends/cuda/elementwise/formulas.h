#pragma once

#include <future>
#include <map>
#include <span>
#include <string>

#include "backends/cuda/runtime/resources.h"
#include "device/device.h"

namespace whelp::cuda {

/// The generated kernels of op::Elementwise. NVRTC compiles each once, and the cache keeps it for later runs.
class Formulas {
 public:
  /// `architecture` is as in sm_90. The cache outlives this.
  Formulas(int architecture, const KernelCache& cache) : architecture_(architecture), cache_(&cache) {}

  /// Starts on the kernels that these need, on another thread, so that it is done while matmuls are being timed.
  void prepare(std::span<const Instruction> instructions);
  /// For an instruction that has been prepared.
  Launch compile(const op::Elementwise& elementwise, const Instruction& call);

 private:
  using Library = Owner<cudaLibrary_t, cudaLibraryUnload>;
  /// By source.
  using Binaries = std::map<std::string, std::string>;

  int architecture_;
  const KernelCache* cache_;
  /// A library may read its binary for as long as it is loaded.
  Binaries binaries_;
  std::map<std::string, Library> libraries_;
  std::future<Binaries> pending_;
};

}  // namespace whelp::cuda
