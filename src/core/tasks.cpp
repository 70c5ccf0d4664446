#include "core/tasks.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <thread>
#include <vector>

#include "core/system.h"

namespace whelp {

void run_tasks(size_t count, int threads, const std::function<void(size_t)>& task) {
  if (count == 1) return task(0);
  std::atomic<size_t> next = 0;
  std::vector<std::exception_ptr> errors(count);
  const auto work = [&] {
    for (size_t index = next++; index < count; index = next++) {
      try {
        task(index);
      } catch (...) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };
  const int64_t cores =
      threads > 0 ? threads : std::min<int64_t>(std::thread::hardware_concurrency(), group_limits().cores);
  std::vector<std::future<void>> others;
  while (std::ssize(others) + 1 < std::min<int64_t>(cores, count))
    others.push_back(std::async(std::launch::async, work));
  work();
  others.clear();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace whelp
