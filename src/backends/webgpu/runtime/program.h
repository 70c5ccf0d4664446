#pragma once

#include "backends/webgpu/runtime/kernel.h"

namespace whelp::webgpu {

/// A desktop resets a GPU that is busy with one submission for two seconds or so. A weak one does this much in a fifth
/// of that, so matmuls are cut to this size, and a submission holds no more.
constexpr double kFlopsPerSubmission = 0x1p36;

class WebGpuProgram final : public Program {
 public:
  /// A list of kernels for each instruction.
  WebGpuProgram(Gpu& gpu, std::vector<std::vector<Kernel>> instructions);

  void run() override;
  /// By the host's clock, so each time includes a round trip to the device.
  std::vector<double> profile() override;

 private:
  /// Submits dispatches from `first` up to `end`, in as many parts as they need.
  void submit(size_t first, size_t end);

  Gpu& gpu_;
  std::vector<std::unique_ptr<Buffer>> tables_;
  std::vector<std::shared_ptr<const Dispatch>> dispatches_;
  std::vector<double> work_;
  std::vector<size_t> instruction_ends_;
};

}  // namespace whelp::webgpu
