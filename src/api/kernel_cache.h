#pragma once

#include <filesystem>

#include "device/device.h"

namespace whelp {

/// Keeps generated kernels between runs, a file for each. It only saves time, so a file that cannot be read or written,
/// or is damaged, counts as absent. With an empty folder it keeps nothing.
KernelCache kernel_cache_in(const std::filesystem::path& cache_folder);

}  // namespace whelp
