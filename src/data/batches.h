#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "data/examples.h"
#include "data/token_chain.h"

namespace whelp {

struct BatchShape {
  int64_t sequences = 1;
  int64_t length = 1;
};

/// Windows drawn at random from more than `shape.length` tokens. It depends on its arguments alone, so a run's position
/// in its data is its step.
Batch training_batch(const TokenChain& tokens, BatchShape shape, uint64_t seed, int64_t step);

/// Consecutive windows score every token but the first, once. The last batch is padded with ignored targets.
Batch evaluation_batch(const TokenChain& tokens, BatchShape shape, int64_t index);

/// A text as the functions above lay it out.
std::unique_ptr<Examples> windows_of(TokenChain tokens, int64_t length);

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
