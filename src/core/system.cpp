#include "core/system.h"

#include <dlfcn.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#include <mach/mach.h>
#endif

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "core/error.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// The number after `label` on the first line of a file that starts with it.
std::optional<int64_t> read_figure(const fs::path& path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t figure = 0;
    if (line.starts_with(label) && std::istringstream(line.substr(label.size())) >> figure) return figure;
  }
  return std::nullopt;
}

/// The folders of this process's control group and of those above it, under both versions of the interface. In a
/// container only the first may exist.
std::vector<fs::path> group_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    if (!controllers.empty() && (',' + controllers + ',').find(',' + controller + ',') == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller));
    for (const fs::path& name : fs::path(group).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

/// The page cache does not count: it gives way.
std::optional<int64_t> free_bytes_in(const fs::path& group) {
  for (const auto& [file, label] : {std::pair{"memory.max", "anon "}, {"memory.limit_in_bytes", "total_rss "}}) {
    if (const auto limit = read_figure(group / file)) {
      return *limit - read_figure(group / "memory.stat", label).value_or(0);
    }
  }
  return std::nullopt;
}

std::optional<int64_t> cores_in(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    quota = read_figure(group / "cpu.cfs_quota_us").value_or(0);
    period = read_figure(group / "cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? std::optional(ceil_div(quota, period)) : std::nullopt;
}

#ifdef __APPLE__
constexpr const char* kCacheInHome = "Library/Caches";

fs::path link_to_executable() {
  uint32_t size = 0;
  _NSGetExecutablePath(nullptr, &size);
  std::vector<char> path(size);
  _NSGetExecutablePath(path.data(), &size);
  return path.data();
}

std::optional<int64_t> unclaimed_memory() {
  static const mach_port_t kHost = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  if (host_statistics64(kHost, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count) != KERN_SUCCESS) {
    return std::nullopt;
  }
  const int64_t claimed =
      int64_t{pages.internal_page_count} - pages.purgeable_count + pages.wire_count + pages.compressor_page_count;
  return total_host_memory() - claimed * sysconf(_SC_PAGESIZE);
}
#else
constexpr const char* kCacheInHome = ".cache";

fs::path link_to_executable() { return fs::read_symlink("/proc/self/exe"); }

std::optional<int64_t> unclaimed_memory() {
  const auto kibibytes = read_figure("/proc/meminfo", "MemAvailable:");
  return kibibytes ? std::optional(*kibibytes * 1024) : std::nullopt;
}
#endif

}  // namespace

fs::path executable_path() { return fs::weakly_canonical(link_to_executable()); }

void* load_symbol(const fs::path& library, const char* symbol) {
  // Never closed: OpenMP and the CUDA runtime leave threads and exit handlers that point into their libraries.
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = handle != nullptr ? dlsym(handle, symbol) : nullptr;
  if (address == nullptr) fail("{}", dlerror());  // NOLINT(concurrency-mt-unsafe): its state is per thread
  return address;
}

bool survives(const std::function<void()>& call) {
  thread_local sigjmp_buf* escape = nullptr;
  static const auto next_handler = std::signal(SIGABRT, SIG_DFL);
  [[maybe_unused]] static const auto installed = std::signal(SIGABRT, [](int number) {
    if (escape != nullptr) siglongjmp(*escape, 1);
    static_cast<void>(std::signal(number, next_handler));
    static_cast<void>(std::raise(number));
  });
  sigjmp_buf here;
  if (sigsetjmp(here, 1) != 0) {
    escape = nullptr;
    return false;
  }
  escape = &here;
  call();
  escape = nullptr;
  return true;
}

std::string environment_value(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): whelp never changes the environment
  return value != nullptr ? value : "";
}

fs::path cache_folder() {
  if (std::string chosen = environment_value("XDG_CACHE_HOME"); !chosen.empty()) return chosen;
  const std::string home = environment_value("HOME");
  return home.empty() ? fs::path() : fs::path(home) / kCacheInHome;
}

GroupLimits group_limits(const fs::path& root) {
  GroupLimits limits;
  for (const fs::path& group : group_folders(root, "memory")) {
    if (const auto bytes = free_bytes_in(group)) limits.free_bytes = std::min(limits.free_bytes, *bytes);
  }
  for (const fs::path& group : group_folders(root, "cpu")) {
    if (const auto cores = cores_in(group)) limits.cores = std::min(limits.cores, *cores);
  }
  return limits;
}

int64_t total_host_memory() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

int64_t available_host_memory() {
  return std::min(unclaimed_memory().value_or(total_host_memory()), group_limits().free_bytes);
}

}  // namespace whelp
