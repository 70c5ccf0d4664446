#include "train/loop/lockstep.h"

#include <array>

#include "core/error.h"

namespace whelp {

bool Lockstep::wants_to_stop() {
  wants_to_stop_ = wants_to_stop_ || (should_stop_ && should_stop_());
  return wants_to_stop_;
}

bool Lockstep::proceeds(uint32_t call) {
  if (has_stopped_) return false;
  const auto own = static_cast<double>(call);
  std::array sums{wants_to_stop() ? 1.0 : 0.0, own};
  group_.all_reduce(sums);
  has_stopped_ = sums[0] > 0;
  if (!has_stopped_ && sums[1] != own * group_.size()) {
    refuse(
        "the ranks' trainers are called differently: every rank must step and evaluate alike, with the same learning "
        "rate and the same whole batch, of which each takes its share");
  }
  return !has_stopped_;
}

}  // namespace whelp
