#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "infer/block_manager.h"

namespace whelp {

/// Which rows of the pools of recurrent states each slot uses. A slot has two: one that its passes write, and a
/// snapshot of an earlier position, to which it can go back. Nothing is copied: the rows trade places, and the pass
/// that goes on from the snapshot reads one and writes the other.
class StateRows {
 public:
  explicit StateRows(int slots) : slots_(slots) {}

  [[nodiscard]] int64_t size() const { return 2 * std::ssize(slots_); }
  /// The tokens that the snapshot has seen; 0 if there is none.
  [[nodiscard]] int64_t snapshot(int slot) const { return slots_.at(slot).snapshot; }
  /// The row that a pass reads, and the row that it writes.
  [[nodiscard]] std::array<int32_t, 2> rows_for(const SlotTokens& pass) const {
    const Slot& own = slots_.at(pass.slot);
    const int32_t written = 2 * pass.slot + own.written;
    return {pass.begin == own.snapshot ? written ^ 1 : written, written};
  }

  /// Right after a pass that ended at this position.
  void take_snapshot(int slot, int64_t position) { slots_.at(slot) = {1 - slots_.at(slot).written, position}; }
  void drop_snapshot(int slot) { slots_.at(slot).snapshot = 0; }

 private:
  struct Slot {
    /// 0 or 1
    int32_t written = 0;
    int64_t snapshot = 0;
  };
  std::vector<Slot> slots_;
};

}  // namespace whelp
