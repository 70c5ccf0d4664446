#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace whelp {

/// Does work in order on a thread of its own, such as writing files while training goes on. Once a piece throws, no
/// later one is done, and every call throws the same.
class WorkQueue {
 public:
  explicit WorkQueue(int64_t most_bytes);
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  /// Waits for what is queued.
  ~WorkQueue();

  /// `bytes` is the memory that the work holds. It waits while that would bring the queue above its limit.
  void push(std::function<void()> work, int64_t bytes = 0);
  /// Waits until all is done.
  void finish();
  /// Only throws, if there is reason to.
  void check();

 private:
  struct Piece {
    std::function<void()> work;
    int64_t bytes;
  };

  void work();

  int64_t most_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// The first stays here while it is done.
  std::deque<Piece> pieces_;
  int64_t bytes_ = 0;
  std::exception_ptr error_;
  bool ending_ = false;
  std::thread worker_;
};

}  // namespace whelp
