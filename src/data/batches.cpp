#include "data/batches.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/random.h"

namespace whelp {
namespace {

constexpr size_t kBatchesAhead = 4;

/// Fills a sequence from token `first` on, as far as there are targets.
void fill_window(Batch& batch, int64_t sequence, const TokenChain& tokens, int64_t first) {
  const int64_t count = std::min(batch.length, tokens.size() - 1 - first);
  if (count <= 0) return;
  tokens.copy(first, std::span(batch.tokens).subspan(sequence * batch.length, count));
  tokens.copy(first + 1, std::span(batch.targets).subspan(sequence * batch.length, count));
}

class Windows : public Examples {
 public:
  Windows(TokenChain tokens, int64_t length) : tokens_(std::move(tokens)), length_(length) {}

  [[nodiscard]] int64_t tokens() const override { return tokens_.size(); }
  [[nodiscard]] int64_t scored_tokens() const override { return tokens_.size() - 1; }
  [[nodiscard]] int64_t sequences() const override { return ceil_div(scored_tokens(), length_); }
  [[nodiscard]] bool packed() const override { return false; }
  [[nodiscard]] double steps_per_epoch(int64_t batch) const override {
    return static_cast<double>(tokens()) / static_cast<double>(batch * length_);
  }
  [[nodiscard]] double padding(int64_t /*batch*/) const override { return 0; }
  [[nodiscard]] Batch training_batch(int64_t batch, uint64_t seed, int64_t step) const override {
    return whelp::training_batch(tokens_, {batch, length_}, seed, step);
  }
  [[nodiscard]] Batch evaluation_batch(int64_t batch, int64_t index) const override {
    return whelp::evaluation_batch(tokens_, {batch, length_}, index);
  }

 private:
  TokenChain tokens_;
  int64_t length_;
};

}  // namespace

std::unique_ptr<Examples> windows_of(TokenChain tokens, int64_t length) {
  return std::make_unique<Windows>(std::move(tokens), length);
}

Batch training_batch(const TokenChain& tokens, BatchShape shape, uint64_t seed, int64_t step) {
  const int64_t starts = tokens.size() - shape.length;
  if (starts < 1) fail("{} tokens cannot fill a window of {} and its last target", tokens.size(), shape.length);
  Random random = Random(seed).fork("batches").fork(step);
  Batch batch = Batch::blank(shape.sequences, shape.length);
  for (int64_t sequence = 0; sequence < shape.sequences; ++sequence) {
    fill_window(batch, sequence, tokens, random.below(starts));
  }
  return batch;
}

Batch evaluation_batch(const TokenChain& tokens, BatchShape shape, int64_t index) {
  Batch batch = Batch::blank(shape.sequences, shape.length);
  for (int64_t sequence = 0; sequence < shape.sequences; ++sequence) {
    fill_window(batch, sequence, tokens, (index * shape.sequences + sequence) * shape.length);
  }
  return batch;
}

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
