#include "backends/webgpu/runtime/memory_size.h"

#include <vulkan/vulkan_core.h>

#include <algorithm>

#include "core/system.h"
#include "whelp/error.h"

namespace whelp::webgpu {
namespace {

constexpr const char* kLoader = "libvulkan.so.1";
constexpr int64_t kSmallCard = int64_t{4} << 30;

template <typename Function>
Function vulkan(const char* name) {
  return reinterpret_cast<Function>(load_symbol(kLoader, name));
}

std::optional<int64_t> largest_local_heap(const Adapter& adapter) {
  const auto create = vulkan<PFN_vkCreateInstance>("vkCreateInstance");
  const auto destroy = vulkan<PFN_vkDestroyInstance>("vkDestroyInstance");
  const auto enumerate = vulkan<PFN_vkEnumeratePhysicalDevices>("vkEnumeratePhysicalDevices");
  const auto properties_of = vulkan<PFN_vkGetPhysicalDeviceProperties>("vkGetPhysicalDeviceProperties");
  const auto memory_of = vulkan<PFN_vkGetPhysicalDeviceMemoryProperties>("vkGetPhysicalDeviceMemoryProperties");

  const VkInstanceCreateInfo request{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
  VkInstance instance = nullptr;
  if (create(&request, nullptr, &instance) != VK_SUCCESS) return std::nullopt;
  std::array<VkPhysicalDevice, 64> devices{};
  uint32_t count = devices.size();
  if (enumerate(instance, &count, devices.data()) < VK_SUCCESS) count = 0;

  std::optional<int64_t> largest;
  for (VkPhysicalDevice device : std::span(devices).first(count)) {
    VkPhysicalDeviceProperties properties{};
    VkPhysicalDeviceMemoryProperties memory{};
    properties_of(device, &properties);
    memory_of(device, &memory);
    if (properties.vendorID != adapter.vendor_id || properties.deviceID != adapter.device_id) continue;
    for (const VkMemoryHeap& heap : std::span(memory.memoryHeaps).first(memory.memoryHeapCount)) {
      if ((heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) == 0) continue;
      largest = std::max(largest.value_or(0), static_cast<int64_t>(heap.size));
    }
  }
  destroy(instance, nullptr);
  return largest;
}

}  // namespace

std::optional<int64_t> dedicated_memory(const Adapter& adapter) {
  if (adapter.kind != Adapter::Kind::discrete) return std::nullopt;
  try {
    return largest_local_heap(adapter).value_or(kSmallCard);
  } catch (const Error&) {
    return kSmallCard;
  }
}

}  // namespace whelp::webgpu
