#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "backends/cpu/simd/chip.h"
#include "core/arithmetic.h"

// Work is cut into parts when a kernel is prepared, by sizes alone, so that every run gives the same bits.

namespace whelp::cpu {

/// Threads that write side by side keep this many f32 apart: a cache line.
constexpr int64_t kLineFloats = 16;

struct Range {
  int64_t begin;
  int64_t end;

  [[nodiscard]] int64_t size() const { return end - begin; }

  /// One of `parts` nearly equal ranges, cut at multiples of `unit` from the beginning.
  [[nodiscard]] Range part(int64_t index, int64_t parts, int64_t unit = 1) const {
    const int64_t units = ceil_div(size(), unit);
    const auto cut = [&](int64_t i) { return std::min(end, begin + units * i / parts * unit); };
    return {cut(index), cut(index + 1)};
  }

  /// Calls visit(piece) for consecutive pieces of at most `limit`.
  template <typename Visitor>
  void for_each_piece(int64_t limit, Visitor visit) const {
    for (int64_t first = begin; first < end; first += limit) visit(Range{first, std::min(first + limit, end)});
  }
};

/// How many threads a job repays. Its `work` is in elements of a simple pass over memory.
inline int useful_threads(int threads, int64_t work) {
  constexpr int64_t kLeastWork = 4096;
  return work < 4 * kLeastWork ? 1 : static_cast<int>(std::min<int64_t>(threads, work / kLeastWork));
}

/// Calls body(part) for each of at most `threads` parts, all at once. The body must not throw.
template <typename Body>
void run_parts(int threads, int parts, Body body) {
  if (parts == 1) {
    const FlushDenormals flush;
    return body(0);
  }
  // Always the whole team, since GCC's OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
  {
    const FlushDenormals flush;
    for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) body(part);
  }
}

/// Items 0 … count − 1, shared among threads in multiples of `unit`.
class Split {
 public:
  Split(int threads, int64_t count, int64_t work_per_item, int64_t unit = 1)
      : threads_(threads), count_(count), unit_(unit) {
    const int64_t useful = useful_threads(threads, count * work_per_item);
    parts_ = static_cast<int>(std::clamp<int64_t>(ceil_div(count, unit), 1, useful));
  }

  [[nodiscard]] int parts() const { return parts_; }

  /// Calls body(part, its items).
  template <typename Body>
  void run(Body body) const {
    run_parts(threads_, parts_, [&](int part) { body(part, Range{0, count_}.part(part, parts_, unit_)); });
  }

  /// Calls body(part, item).
  template <typename Body>
  void for_each(Body body) const {
    run([&](int part, Range items) {
      for (int64_t item = items.begin; item < items.end; ++item) body(part, item);
    });
  }

  /// The same for items of unequal cost, whose results do not depend on the part: a free thread takes the next one.
  template <typename Body>
  void for_each_in_turn(Body body) const {
    std::atomic<int64_t> next = 0;
    run_parts(threads_, parts_, [&](int part) {
      for (int64_t item = next++; item < count_; item = next++) body(part, item);
    });
  }

 private:
  int threads_;
  int parts_;
  int64_t count_;
  int64_t unit_;
};

/// Rows cut into pieces, so that even one row keeps all threads busy.
struct RowPieces {
  struct Piece {
    int64_t index;
    int64_t row;
    Range columns;
  };

  RowPieces(int threads, int64_t rows, int64_t row_length, int64_t longest, int64_t work_per_column = 1)
      : columns(row_length),
        length(std::min(columns, longest)),
        per_row(ceil_div(columns, length)),
        count(rows * per_row),
        split(threads, count, length * work_per_column) {}

  [[nodiscard]] Piece operator[](int64_t index) const {
    const int64_t first = index % per_row * length;
    return {index, index / per_row, {first, std::min(first + length, columns)}};
  }

  /// These call body(part, piece).
  template <typename Body>
  void for_each(Body body) const {
    split.for_each([&](int part, int64_t index) { body(part, (*this)[index]); });
  }
  template <typename Body>
  void for_each_in_turn(Body body) const {
    split.for_each_in_turn([&](int part, int64_t index) { body(part, (*this)[index]); });
  }

  int64_t columns, length, per_row, count;
  Split split;
};

using Piece = RowPieces::Piece;

/// While it lives, the libraries that this thread calls use so many threads.
class LibraryThreads {
 public:
  explicit LibraryThreads(int threads) { omp_set_num_threads(threads); }
  LibraryThreads(const LibraryThreads&) = delete;
  LibraryThreads& operator=(const LibraryThreads&) = delete;
  ~LibraryThreads() { omp_set_num_threads(saved_); }

 private:
  int saved_ = omp_get_max_threads();
};

}  // namespace whelp::cpu
