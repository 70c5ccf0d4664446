#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "data/batches/batch.h"

namespace whelp {

/// Makes batches on a thread of its own, a few steps ahead of their use.
class Prefetcher {
 public:
  /// `make` is called with first_step, first_step + 1, and so on without end.
  Prefetcher(std::function<Batch(int64_t step)> make, int64_t first_step);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  /// Throws what `make` threw for this step.
  Batch next();

 private:
  void work(int64_t step);

  std::function<Batch(int64_t)> make_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> ready_;
  std::exception_ptr error_;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace whelp
