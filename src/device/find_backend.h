#pragma once

#include <string_view>

#include "device/device.h"

namespace whelp {

/// Throws the reason if it cannot be had. The linker chooses how it is found: find_backend.cpp loads a module, unless
/// the program has the definition that CMake's whelp_link_backends writes for the back ends that it links in.
const Backend& find_backend(std::string_view name);

}  // namespace whelp
