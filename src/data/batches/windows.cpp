#include "data/batches/windows.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/random.h"

namespace whelp {
namespace {

class Windows : public Examples {
 public:
  Windows(TokenChain tokens, int64_t length) : tokens_(std::move(tokens)), length_(length) {}

  [[nodiscard]] int64_t tokens() const override { return tokens_.size(); }
  [[nodiscard]] int64_t label_count() const override { return tokens_.size() - 1; }
  [[nodiscard]] int64_t sequences() const override { return ceil_div(label_count(), length_); }
  [[nodiscard]] bool packed() const override { return false; }
  [[nodiscard]] double steps_per_epoch(int64_t batch) const override {
    return static_cast<double>(tokens()) / static_cast<double>(batch * length_);
  }
  [[nodiscard]] double padding(int64_t /*batch*/) const override { return 0; }
  [[nodiscard]] Batch training_batch(int64_t batch, uint64_t seed, int64_t step) const override {
    const int64_t starts = tokens() - length_;
    if (starts < 1) fail("{} tokens cannot fill a window of {} and its last target", tokens(), length_);
    Random random = Random(seed).fork("batches").fork(step);
    Batch result = Batch::blank(batch, length_);
    for (int64_t slot = 0; slot < batch; ++slot) fill(result, slot, random.below(starts));
    return result;
  }
  [[nodiscard]] Batch evaluation_batch(int64_t batch, int64_t index) const override {
    Batch result = Batch::blank(batch, length_);
    for (int64_t slot = 0; slot < batch; ++slot) fill(result, slot, (index * batch + slot) * length_);
    return result;
  }

 private:
  /// From token `first` on, as far as there are targets.
  void fill(Batch& batch, int64_t slot, int64_t first) const {
    const int64_t count = std::min(length_, label_count() - first);
    if (count <= 0) return;
    batch.set_length(slot, count);
    tokens_.copy(first, std::span(batch.tokens).subspan(slot * length_, count));
    tokens_.copy(first + 1, std::span(batch.targets).subspan(slot * length_, count));
  }

  TokenChain tokens_;
  int64_t length_;
};

}  // namespace

std::unique_ptr<Examples> windows_of(TokenChain tokens, int64_t length) {
  return std::make_unique<Windows>(std::move(tokens), length);
}

}  // namespace whelp
