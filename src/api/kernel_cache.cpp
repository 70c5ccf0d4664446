#include "api/kernel_cache.h"

#include <fmt/format.h>

#include <optional>

#include "io/checksum.h"
#include "io/files.h"
#include "whelp/error.h"

namespace whelp {
namespace {

constexpr int64_t kMostBytes = int64_t{64} << 20;
constexpr size_t kSealBytes = 16;

/// A file is this and then the kernel.
std::string seal_of(std::string_view kernel) { return fmt::format("{:016x}", hash_of(kernel)); }

std::optional<std::string> read_kernel(const std::filesystem::path& path) {
  try {
    const std::string file = read_file(path, kMostBytes);
    std::string kernel = file.substr(std::min(kSealBytes, file.size()));
    if (file.starts_with(seal_of(kernel))) return kernel;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): see the header
  }
  return std::nullopt;
}

void write_kernel(const std::filesystem::path& path, const std::string& kernel) {
  try {
    create_folder(path.parent_path());
    write_file(path, seal_of(kernel) + kernel);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): see the header
  }
}

}  // namespace

KernelCache kernel_cache_in(const std::filesystem::path& cache_folder) {
  return [cache_folder](const std::string& key, const std::function<std::string()>& compile) {
    if (cache_folder.empty()) return compile();
    const std::filesystem::path path = cache_folder / "whelp" / "kernels" / cache_name(key);
    if (std::optional<std::string> kept = read_kernel(path)) return *kept;
    std::string kernel = compile();
    write_kernel(path, kernel);
    return kernel;
  };
}

}  // namespace whelp
