#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <string>

// What whelp asks of the operating system, other than files.

namespace whelp {

std::filesystem::path executable_path();

/// Empty if it is not set.
std::string environment_value(const char* name);

/// Loads a shared library for the rest of the process and returns one of its symbols. Throws the loader's reason.
void* load_symbol(const std::filesystem::path& library, const char* symbol);

/// Calls into a library that reports a failure by aborting, and returns false if it did. That call's stack is not
/// unwound, so `call` must own nothing, and the object that failed must not be used again.
bool survives(const std::function<void()>& call);

/// Where programs keep what they can make again. It may not exist yet, and is empty if the user has no home.
std::filesystem::path cache_folder();

/// What a container, a batch scheduler or a service manager leaves to this process.
struct GroupLimits {
  int64_t free_bytes = std::numeric_limits<int64_t>::max();
  /// As many as its share of processor time keeps busy.
  int64_t cores = std::numeric_limits<int64_t>::max();
};
/// The tightest of its control group and those above it, as the file system at `root` tells them.
GroupLimits group_limits(const std::filesystem::path& root = "/");

int64_t total_host_memory();
/// What this process could still allocate without swapping or passing its group's limit.
int64_t available_host_memory();

}  // namespace whelp
