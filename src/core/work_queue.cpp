#include "core/work_queue.h"

#include <utility>

namespace whelp {

WorkQueue::WorkQueue(int64_t most_bytes) : most_bytes_(most_bytes), worker_([this] { work(); }) {}

WorkQueue::~WorkQueue() {
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void WorkQueue::push(std::function<void()> work, int64_t bytes) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return bytes == 0 || bytes_ == 0 || bytes_ + bytes <= most_bytes_; });
  if (error_) std::rethrow_exception(error_);
  pieces_.push_back({std::move(work), bytes});
  bytes_ += bytes;
  changed_.notify_all();
}

void WorkQueue::finish() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return pieces_.empty(); });
  if (error_) std::rethrow_exception(error_);
}

void WorkQueue::check() {
  const std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(error_);
}

void WorkQueue::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return ending_ || !pieces_.empty(); });
    if (pieces_.empty()) return;
    std::function<void()> next = std::move(pieces_.front().work);
    std::exception_ptr error = error_;
    lock.unlock();
    try {
      if (!error) next();
    } catch (...) {
      error = std::current_exception();
    }
    next = nullptr;
    lock.lock();
    error_ = error;
    bytes_ -= pieces_.front().bytes;
    pieces_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace whelp
