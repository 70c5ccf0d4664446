#pragma once

#include <cstdint>
#include <filesystem>

// What whelp asks of the operating system, other than files.

namespace whelp {

std::filesystem::path executable_path();

/// Loads a shared library for the rest of the process and returns one of its symbols. Throws the loader's reason.
void* load_symbol(const std::filesystem::path& library, const char* symbol);

int64_t total_host_memory();
/// What this process could still allocate without swapping or passing its container's limit.
int64_t available_host_memory();

}  // namespace whelp
