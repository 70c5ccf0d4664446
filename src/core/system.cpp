#include "core/system.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

#include "core/error.h"

namespace whelp {
namespace {

/// The number after `label` on the first line of a file that starts with it.
std::optional<int64_t> read_figure(const char* path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t figure = 0;
    if (line.starts_with(label) && std::istringstream(line.substr(label.size())) >> figure) return figure;
  }
  return std::nullopt;
}

}  // namespace

std::filesystem::path executable_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

void* load_symbol(const std::filesystem::path& library, const char* symbol) {
  // Never closed: OpenMP and the CUDA runtime leave threads and exit handlers that point into their libraries.
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = handle != nullptr ? dlsym(handle, symbol) : nullptr;
  if (address == nullptr) fail("{}", dlerror());  // NOLINT(concurrency-mt-unsafe): its state is per thread
  return address;
}

int64_t total_host_memory() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

int64_t available_host_memory() {
  const auto kibibytes = read_figure("/proc/meminfo", "MemAvailable:");
  const int64_t available = kibibytes ? *kibibytes * 1024 : total_host_memory();
  const auto limit = read_figure("/sys/fs/cgroup/memory.max");
  if (!limit) return available;
  return std::min(available, *limit - read_figure("/sys/fs/cgroup/memory.stat", "anon ").value_or(0));
}

}  // namespace whelp
