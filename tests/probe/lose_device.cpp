// Preloaded by tests/python/test_webgpu.py. Once the file that WHELP_TEST_LOSE_WHEN names exists, it destroys the
// WebGPU device just before a submission, as a driver's reset would.

#include <dlfcn.h>
#include <wgpu.h>

#include <cstdlib>
#include <filesystem>

namespace {

template <typename Function>
Function* original(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

WGPUDevice& last_device() {
  static WGPUDevice device = nullptr;
  return device;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, concurrency-mt-unsafe)
#pragma GCC visibility push(default)

extern "C" WGPUQueue wgpuDeviceGetQueue(WGPUDevice device) {
  last_device() = device;
  return original(wgpuDeviceGetQueue, __func__)(device);
}

extern "C" WGPUSubmissionIndex wgpuQueueSubmitForIndex(WGPUQueue queue, size_t commandCount,
                                                       const WGPUCommandBuffer* commands) {
  const char* signal = std::getenv("WHELP_TEST_LOSE_WHEN");
  if (signal != nullptr && std::filesystem::exists(signal)) wgpuDeviceDestroy(last_device());
  return original(wgpuQueueSubmitForIndex, __func__)(queue, commandCount, commands);
}

#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming, concurrency-mt-unsafe)
