#pragma once

#include <vector>

#include "backends/cpu/runtime/memory.h"

namespace whelp::cpu {

/// Many tensors, whose elements threads share as if they lay end to end.
class TensorList {
 public:
  /// The longest piece: short enough to be summed in f32 and to stay in cache.
  static constexpr int64_t kPiece = 4096;

  TensorList(const std::vector<int64_t>& sizes, int threads, int64_t work_per_element)
      : starts_(starts_of(sizes)), split_(threads, starts_.back(), work_per_element, kLineFloats) {}

  [[nodiscard]] size_t size() const { return starts_.size() - 1; }
  [[nodiscard]] int parts() const { return split_.parts(); }
  [[nodiscard]] int64_t start(size_t tensor) const { return starts_[tensor]; }

  /// Calls visit(part, tensor's index, some of its elements). A part's pieces come in order.
  template <typename Visitor>
  void for_each_piece(Visitor visit) const {
    split_.run([&](int part, Range own) {
      for (size_t index = 0; index < size(); ++index) {
        const int64_t first = starts_[index];
        const Range overlap{std::max(own.begin, first) - first, std::min(own.end, starts_[index + 1]) - first};
        overlap.for_each_piece(kPiece, [&](Range piece) { visit(part, index, piece); });
      }
    });
  }

 private:
  static std::vector<int64_t> starts_of(const std::vector<int64_t>& sizes) {
    std::vector<int64_t> starts{0};
    for (const int64_t size : sizes) starts.push_back(starts.back() + size);
    return starts;
  }

  std::vector<int64_t> starts_;
  Split split_;
};

/// Some sums in f64. Each part of a job has its own, and they are added in order.
class PartSums {
 public:
  PartSums(Scratch& scratch, int parts, size_t count)
      : partial_(scratch.reserve<double>(parts, static_cast<int64_t>(count))), parts_(parts), count_(count) {}

  void clear(const Instruction& call) const {
    for (int part = 0; part < parts_; ++part) std::fill_n(of(call, part), count_, 0.0);
  }
  [[nodiscard]] double* of(const Instruction& call, int part) const { return partial_.of<double>(call, part); }

  /// Once, after the job.
  [[nodiscard]] double* totals(const Instruction& call) const {
    double* totals = of(call, 0);
    for (int part = 1; part < parts_; ++part) {
      std::transform(totals, totals + count_, of(call, part), totals, std::plus());
    }
    return totals;
  }

 private:
  Scratch::Arrays partial_;
  int parts_;
  size_t count_;
};

}  // namespace whelp::cpu
