#include "data/batches/prefetcher.h"

#include <utility>

namespace whelp {
namespace {

constexpr size_t kBatchesAhead = 4;

}  // namespace

Prefetcher::Prefetcher(std::function<Batch(int64_t)> make, int64_t first_step)
    : make_(std::move(make)), worker_(&Prefetcher::work, this, first_step) {}

Prefetcher::~Prefetcher() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void Prefetcher::work(int64_t step) {
  try {
    for (;; ++step) {
      Batch batch = make_(step);
      std::unique_lock lock(mutex_);
      ready_.push_back(std::move(batch));
      changed_.notify_all();
      changed_.wait(lock, [&] { return stopping_ || ready_.size() < kBatchesAhead; });
      if (stopping_) return;
    }
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    error_ = std::current_exception();
    changed_.notify_all();
  }
}

Batch Prefetcher::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !ready_.empty() || error_; });
  if (ready_.empty()) std::rethrow_exception(error_);
  Batch batch = std::move(ready_.front());
  ready_.pop_front();
  changed_.notify_all();
  return batch;
}

}  // namespace whelp
