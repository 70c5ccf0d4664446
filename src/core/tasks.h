#pragma once

#include <cstddef>
#include <functional>

namespace whelp {

/// Starts tasks 0 … count − 1 in order, on so many threads, or with 0 on every core. If some throw, the first of them
/// is what the caller sees, whatever the timing.
void run_tasks(size_t count, int threads, const std::function<void(size_t)>& task);

}  // namespace whelp
