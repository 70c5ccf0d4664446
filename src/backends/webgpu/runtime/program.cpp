#include "backends/webgpu/runtime/program.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace whelp::webgpu {
namespace {

/// In flops, of which a GPU does about 16 while it moves a byte.
double work_of(const Kernel& kernel) {
  int64_t bytes = 0;
  for (const auto& [name, slice] : kernel.buffers) bytes += slice.bytes;
  return std::max(kernel.flops, 16 * static_cast<double>(bytes));
}

}  // namespace

WebGpuProgram::WebGpuProgram(Gpu& gpu, std::vector<std::vector<Kernel>> instructions) : gpu_(gpu) {
  for (std::vector<Kernel>& kernels : instructions) {
    for (Kernel& kernel : kernels) {
      if (const auto table = std::as_bytes(std::span(kernel.table)); !table.empty()) {
        const Address address{tables_.emplace_back(gpu.create_buffer(std::ssize(table))).get(), 0};
        gpu.write(address, table);
        kernel.buffers["table"] = {address, std::ssize(table)};
      }
      dispatches_.push_back(gpu.prepare(assemble(kernel, gpu.limits())));
      work_.push_back(work_of(kernel));
    }
    instruction_ends_.push_back(dispatches_.size());
  }
}

void WebGpuProgram::submit(size_t first, size_t end) {
  while (first < end) {
    size_t next = first + 1;
    for (double work = work_[first]; next < end && work + work_[next] <= kFlopsPerSubmission;) work += work_[next++];
    gpu_.submit(std::span(dispatches_).subspan(first, next - first));
    first = next;
  }
}

void WebGpuProgram::run() { submit(0, dispatches_.size()); }

std::vector<double> WebGpuProgram::profile() {
  std::vector<double> seconds;
  size_t first = 0;
  gpu_.wait_until_idle();
  for (const size_t end : instruction_ends_) {
    const auto start = std::chrono::steady_clock::now();
    submit(std::exchange(first, end), end);
    gpu_.wait_until_idle();
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return seconds;
}

}  // namespace whelp::webgpu
