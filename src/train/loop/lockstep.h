#pragma once

#include <cstdint>
#include <functional>

#include "distributed/process_group.h"

namespace whelp {

/// Keeps the ranks making the same calls, and has them stop at the same one. A vote is one small all-reduce between the
/// hosts, so no rank waits for its device.
class Lockstep {
 public:
  Lockstep(ProcessGroup& group, std::function<bool()> should_stop)
      : group_(group), should_stop_(std::move(should_stop)) {}

  /// Whether this rank has been asked to.
  bool wants_to_stop();
  void ask_to_stop() { wants_to_stop_ = true; }

  /// Votes on a call that all ranks are about to make, which `call` sums up. It says no if any rank wants to stop, and
  /// from then on without a vote. Refuses ranks whose calls differ.
  bool proceeds(uint32_t call);
  [[nodiscard]] bool has_stopped() const { return has_stopped_; }

 private:
  ProcessGroup& group_;
  std::function<bool()> should_stop_;
  bool wants_to_stop_ = false;
  bool has_stopped_ = false;
};

}  // namespace whelp
