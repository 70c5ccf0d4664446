#include "backends/cpu/gemm/local_gemm.h"

#include <numeric>

#include "backends/cpu/simd/panels.h"

namespace whelp::cpu {
namespace {

constexpr int64_t kDepth = 256;
/// The panels stay in the L2 cache, beside two blocks of a or of c.
constexpr int64_t kPanelFloats = 32768;
constexpr int64_t kMostColumns = 512;
/// The rows of a block of a. A transposed one has more, to take several lines from each row in memory.
constexpr int64_t kRows = 24;
constexpr int64_t kTransposedRows = 96;
/// An odd number of cache lines, so that a column of the copy spreads over the whole cache.
constexpr int64_t kTransposedStride = kTransposedRows + kLineFloats;
/// The side of the blocks in which a result in bf16 is summed.
constexpr int64_t kF32BlockSide = 256;
/// Up to this many rows, packing b would take longer than multiplying by it.
constexpr int64_t kSkinnyRows = 3;

Lookahead lookahead(const View& matrix, Range rows, Range columns) {
  if (rows.size() == 0 || columns.size() == 0) return {};
  const std::byte* corner = matrix.from(rows.begin, columns.begin).data;
  if (matrix.is_transposed) std::swap(rows, columns);
  return {corner, matrix.stride * size_of(matrix.dtype), columns.size() * size_of(matrix.dtype), rows.size()};
}

/// What to fetch during one block of a GEMM: the next block of a or of c, whichever is larger, and a share of the
/// next block of b.
Lookaheads next_blocks(const ViewGemm& gemm, Range rows, Range columns, Range inner) {
  const auto after = [](Range piece, int64_t end) { return Range{piece.end, std::min(piece.end + piece.size(), end)}; };
  const Range next_rows = after(rows, gemm.m);
  Lookaheads next{inner.size() >= columns.size() ? lookahead(gemm.a, next_rows, inner)
                                                 : lookahead(gemm.c, next_rows, columns)};

  next[1] = columns.end < gemm.n ? lookahead(gemm.b, inner, after(columns, gemm.n))
                                 : lookahead(gemm.b, after(inner, gemm.k), {0, columns.size()});
  const int64_t first = next[1].rows * rows.begin / gemm.m;
  next[1].row += first * next[1].stride;
  next[1].rows = next[1].rows * rows.end / gemm.m - first;
  return next;
}

}  // namespace

LocalGemm::LocalGemm(Scratch& scratch, int parts, Machine machine)
    : machine_(machine),
      a_(scratch.reserve(parts, kDepth * kTransposedStride)),
      panels_(scratch.reserve(parts, kPanelFloats)),
      c_(scratch.reserve(parts, kF32BlockSide * kF32BlockSide)) {}

void LocalGemm::operator()(const Instruction& call, int part, const ViewGemm& gemm) const {
  if (gemm.c.dtype == DType::f32) return multiply_into_f32(call, part, gemm);
  const RowRoutines& routines = machine_.simd->rows(gemm.c.dtype);
  const Floats in_f32{c_.of(call, part), kF32BlockSide};
  Range{0, gemm.m}.for_each_piece(kF32BlockSide, [&](Range rows) {
    Range{0, gemm.n}.for_each_piece(kF32BlockSide, [&](Range columns) {
      multiply_into_f32(call, part,
                        {gemm.a.from(rows.begin), gemm.b.from(0, columns.begin), View(in_f32), rows.size(),
                         columns.size(), gemm.k, false, gemm.reach + rows.begin - columns.begin});
      for (int64_t r = 0; r < rows.size(); ++r) {
        std::byte* target = gemm.c.from(rows.begin + r, columns.begin).data;
        routines.blend(in_f32[r], 1, gemm.accumulate ? target : nullptr, 1, target, columns.size());
      }
    });
  });
}

void LocalGemm::multiply_into_f32(const Instruction& call, int part, const ViewGemm& gemm) const {
  float* copy = a_.of(call, part);
  if (gemm.m <= kSkinnyRows && !gemm.a.is_transposed) return multiply_skinny(gemm, copy);

  float* panels = panels_.of(call, part);
  const PanelRoutines::Packing& packing = machine_.panels->packing(gemm.b.dtype);
  const auto pack = gemm.b.is_transposed ? packing.transposed : packing.straight;
  const int64_t depth = round_up(std::min(gemm.k, kDepth), kPanelDepthUnit);
  const int64_t width = std::min(kMostColumns, kPanelFloats / depth / kWidestPanel * kWidestPanel);
  const int64_t height = gemm.a.is_transposed ? kTransposedRows : kRows;

  Range{0, gemm.k}.for_each_piece(depth, [&](Range inner) {
    Range{0, gemm.n}.for_each_piece(width, [&](Range columns) {
      pack(gemm.b.from(inner.begin, columns.begin).data, gemm.b.stride, columns.size(), inner.size(), panels);
      Range{0, gemm.m}.for_each_piece(height, [&](Range rows) {
        const int64_t reach = gemm.reach + rows.begin - columns.begin;
        if (reach + rows.size() <= 1) return;
        machine_.panels->multiply({gather(gemm.a.from(rows.begin, inner.begin), rows.size(), inner.size(), copy),
                                   gemm.a.is_transposed, panels, gemm.c.from(rows.begin, columns.begin).floats(),
                                   rows.size(), columns.size(), inner.size(), gemm.accumulate || inner.begin > 0, reach,
                                   next_blocks(gemm, rows, columns, inner)});
      });
    });
  });
}

void LocalGemm::multiply_skinny(const ViewGemm& gemm, float* f32_a) const {
  const RowRoutines& routines = machine_.simd->rows(gemm.b.dtype);
  const auto multiply = gemm.b.is_transposed ? routines.dot_rows : routines.mix_rows;
  for (int64_t r = 0; r < gemm.m && !gemm.accumulate; ++r) std::fill_n(gemm.c.floats()[r], gemm.n, 0.F);
  Range{0, gemm.k}.for_each_piece(kDepth, [&](Range inner) {
    multiply({gather(gemm.a.from(0, inner.begin), gemm.m, inner.size(), f32_a), gemm.b.from(inner.begin).data,
              gemm.b.stride, gemm.c.floats(), gemm.m, gemm.n, inner.size()});
  });
}

/// A block of a in f32, in the order in which it is stored: where it is, if that is fast, and otherwise in `copy`.
Floats LocalGemm::gather(const View& block, int64_t rows, int64_t columns, float* copy) const {
  if (block.dtype == DType::f32 && !block.is_transposed) return block.floats();
  if (block.is_transposed) std::swap(rows, columns);
  const Floats target{copy, block.is_transposed ? kTransposedStride : columns};
  const auto widen = machine_.simd->widen(block.dtype);
  const int64_t row_bytes = block.stride * size_of(block.dtype);
  for (int64_t r = 0; r < rows; ++r) widen(block.data + r * row_bytes, target[r], columns);
  return target;
}

Kernel batched_gemm(int64_t count, int64_t m, int64_t n, int64_t k, Machine machine,
                    const std::function<Operands(const Instruction&, int64_t)>& describe) {
  // Each GEMM is cut so that every thread gets as many pieces. Cutting the rows packs b once more for each piece.
  const bool cuts_rows = m >= n || m >= kF32BlockSide;
  const int64_t most_pieces = ceil_div(cuts_rows ? m : n, kWidestPanel);
  const int64_t pieces = count >= 8 * machine.threads
                             ? 1
                             : std::min(most_pieces, machine.threads / std::gcd<int64_t>(count, machine.threads));
  const Split split(machine.threads, count * pieces, (m * n * k / 16 + (m + n) * k + m * n) / pieces);
  Scratch scratch;
  const LocalGemm multiply(scratch, split.parts(), machine);
  const auto run = [=](const Instruction& call) {
    split.for_each([&](int part, int64_t task) {
      const auto [a, b, c] = describe(call, task % count);
      const Range rows = cuts_rows ? Range{0, m}.part(task / count, pieces, kWidestPanel) : Range{0, m};
      const Range columns = cuts_rows ? Range{0, n} : Range{0, n}.part(task / count, pieces, kWidestPanel);
      multiply(call, part,
               {a.from(rows.begin), b.from(0, columns.begin), c.from(rows.begin, columns.begin), rows.size(),
                columns.size(), k, call.outputs[0].accumulate});
    });
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
