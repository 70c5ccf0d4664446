#pragma once

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/neurons.h"

// For one token, a task is a piece of the neurons: it lists those that fired and reads only their rows. Each task has
// a result of its own, so the threads take them in turn and the sums are still in a fixed order.

namespace whelp::cpu {

constexpr int64_t kTaskNeurons = 2048;

/// Each thread's room for the list of one task.
class RowLists {
 public:
  RowLists(Scratch& scratch, int parts)
      : indices_(scratch.reserve<int32_t>(parts, kTaskNeurons + kMostLanes)),
        factors_(scratch.reserve(parts, kTaskNeurons + kMostLanes)) {}

  [[nodiscard]] ChosenRows of(const Instruction& call, int part) const {
    return {indices_.of<int32_t>(call, part), factors_.of(call, part), 0};
  }

 private:
  Scratch::Arrays indices_, factors_;
};

/// A vector for each task. Those of one row of the tasks add up to that row of the first output.
class TaskSums {
 public:
  TaskSums(Scratch& scratch, const RowPieces& tasks, int64_t width)
      : sums_(scratch.reserve(static_cast<int>(tasks.count), width)), per_row_(tasks.per_row), width_(width) {}

  /// Set to 0.
  [[nodiscard]] float* start(const Instruction& call, const Piece& task) const {
    std::fill_n(of(call, task.index), width_, 0.F);
    return of(call, task.index);
  }

  /// Multiplies each row by scale(row).
  template <typename Scale>
  void finish(const Instruction& call, const Routines& simd, Scale scale) const {
    const Operand& output = call.outputs[0];
    for (int64_t row = 0; row < output.rows(); ++row) {
      float* total = of(call, row * per_row_);
      for (int64_t i = 1; i < per_row_; ++i) simd.f32.add_to(of(call, row * per_row_ + i), total, width_);
      simd.rows(output.dtype).narrow(total, scale(row), Matrix(output).at(row), width_);
    }
  }

 private:
  [[nodiscard]] float* of(const Instruction& call, int64_t task) const {
    return sums_.of(call, static_cast<int>(task));
  }

  Scratch::Arrays sums_;
  int64_t per_row_, width_;
};

}  // namespace whelp::cpu
