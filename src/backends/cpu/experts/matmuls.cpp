#include <optional>

#include "backends/cpu/gemm/block_gemm.h"
#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/simd/decoding.h"
#include "backends/cpu/simd/panels.h"
#include "device/expert_sizes.h"

// Grouped matmuls. Arithmetic bounds an expert with many slots, and reading its matrix one with few. So that uneven
// groups keep all threads busy, each expert's work is shared among them.

namespace whelp::cpu {
namespace {

using op::TokenSide;

/// An expert's slots are gathered so many at a time.
constexpr int64_t kBlockRows = 240;
/// For oneDNN they are padded to a multiple of this, so that it meets few sizes.
constexpr int64_t kRowUnit = 16;
constexpr int64_t kBlockColumns = 512;
/// A GEMV packs nothing, so up to these many rows it is ahead of a GEMM in f32, and of one in bf16.
constexpr int64_t kGemvRows = 48;
constexpr int64_t kGemvRowsInBf16 = 12;
/// Gathering or packing an element takes about as long as this many multiply-adds.
constexpr int64_t kPassCost = 16;

class Routes {
 public:
  explicit Routes(const Instruction& call)
      : offsets_(data<int32_t>(call.inputs[op::Routes::kOffsets])),
        choices_(data<int32_t>(call.inputs[op::Routes::kChoices])),
        top_k_(ExpertSizes(call).top_k) {}

  [[nodiscard]] Range slots_of(int64_t expert) const { return {offsets_[expert], offsets_[expert + 1]}; }

  /// Only those that have one of `rows`, in a tensor of tokens or of slots.
  [[nodiscard]] Range slots_of(int64_t expert, Range rows, bool of_tokens) const {
    const Range all = slots_of(expert);
    const auto first_from = [&](int64_t row) -> int64_t {
      if (!of_tokens) return std::clamp(row, all.begin, all.end);
      return std::lower_bound(choices_ + all.begin, choices_ + all.end, row * top_k_) - choices_;
    };
    return {first_from(rows.begin), first_from(rows.end)};
  }

  [[nodiscard]] int64_t row_of(int64_t slot, bool of_tokens) const {
    return of_tokens ? choices_[slot] / top_k_ : slot;
  }

 private:
  const int32_t* offsets_;
  const int32_t* choices_;
  int64_t top_k_;
};

/// The extra lines keep rows out of each other's sets in the cache.
constexpr int64_t padded(int64_t columns) { return round_up(columns, 2 * kLineFloats) + 2 * kLineFloats; }

int64_t most_block_rows(const ExpertSizes& sizes) { return std::min(kBlockRows, round_up(sizes.tokens, kRowUnit)); }

/// In f32, LocalGemm is as fast. With thin matrices, a call would take longer than the arithmetic.
bool repays_onednn(DType dtype, int64_t n, int64_t k, Machine machine) {
  return dtype == DType::bf16 && machine.native_bf16 && std::min(n, k) >= 64;
}

/// Copies some slots' rows of an input side by side.
class Gatherer {
 public:
  Gatherer(Scratch& scratch, int parts, const Instruction& plan, int input, bool of_tokens, int64_t most_columns,
           Machine machine)
      : input_(input),
        of_tokens_(of_tokens),
        widen_(machine.simd->widen(plan.inputs[input].dtype)),
        stride_(padded(most_columns)),
        copies_(scratch.reserve(parts, most_block_rows(ExpertSizes(plan)) * stride_)) {}

  /// In f32, or for oneDNN in bf16 and with rows of zeros after them.
  View operator()(const Instruction& call, int part, Range slots, Range columns, bool for_onednn) const {
    const Routes routes(call);
    const View source(call.inputs[input_]);
    View copy(Floats{copies_.of(call, part), stride_});
    if (for_onednn) copy.dtype = source.dtype;
    const int64_t bytes = columns.size() * size_of(copy.dtype);
    for (int64_t r = 0; r < slots.size(); ++r) {
      const std::byte* row = source.from(routes.row_of(slots.begin + r, of_tokens_), columns.begin).data;
      if (for_onednn) {
        std::copy_n(row, bytes, copy.from(r).data);
      } else {
        widen_(row, copy.floats()[r], columns.size());
      }
    }
    for (int64_t r = slots.size(); for_onednn && r % kRowUnit != 0; ++r) {
      std::fill_n(copy.from(r).data, bytes, std::byte{0});
    }
    return copy;
  }

 private:
  int input_;
  bool of_tokens_;
  decltype(RowRoutines::widen) widen_;
  int64_t stride_;
  Scratch::Arrays copies_;
};

/// The threads' rectangles of a result. Each may have to read its columns of every expert, and its rows of x.
struct Grid {
  int down, across;

  [[nodiscard]] int parts() const { return down * across; }
};

Grid fastest_grid(const ExpertSizes& sizes, int64_t rows, int64_t n, int64_t k, int threads) {
  const auto cost = [&](Grid grid) {
    const int64_t slots = ceil_div(rows, grid.down) * (sizes.slots / rows);
    const int64_t columns = round_up(ceil_div(n, grid.across), kWidestPanel);
    return slots * columns + kPassCost * (slots + std::min(slots, sizes.experts) * columns);
  };
  Grid best{1, 1};
  const int parts = useful_threads(threads, cost(best) * k / kPassCost);
  for (int down = 1; down <= std::min<int64_t>(parts, rows); ++down) {
    const Grid grid{down, static_cast<int>(std::min<int64_t>(parts / down, ceil_div(n, kWidestPanel)))};
    if (cost(grid) < cost(best)) best = grid;
  }
  return best;
}

/// A thread owns a rectangle of the result, and takes the experts in order. So it can also sum a token's slots.
class ExpertGemm {
 public:
  ExpertGemm(const op::ExpertMatmul& matmul, const Instruction& plan, Machine machine)
      : matmul_(matmul),
        machine_(machine),
        sizes_(plan),
        rows_(plan.outputs[0].rows()),
        n_(plan.outputs[0].columns()),
        k_(plan.inputs[Op::kX].columns()),
        repays_onednn_(repays_onednn(plan.inputs[Op::kMatrices].dtype, n_, k_, machine)),
        rounds_(matmul.may_round && is_blocks(plan.inputs[Op::kMatrices].dtype)),
        out_(&machine.simd->rows(plan.outputs[0].dtype)),
        grid_(fastest_grid(sizes_, rows_, n_, k_, machine.threads)),
        gather_(scratch_, grid_.parts(), plan, Op::kX, matmul.tokens == TokenSide::input, k_, machine),
        gemm_(scratch_, grid_.parts(), machine),
        sums_(scratch_.reserve(grid_.parts(), most_block_rows(sizes_) * padded(kBlockColumns))),
        totals_(scratch_.reserve(1, to_tokens() ? rows_ * n_ : 0)) {
    if (rounds_) {
      rounded_ = scratch_.reserve<std::byte>(grid_.parts(), most_block_rows(sizes_) * RoundedRows::row_bytes(k_));
    } else if (is_blocks(plan.inputs[Op::kMatrices].dtype)) {
      dequantizing_.emplace(scratch_, grid_.parts(), machine);
    }
  }

  [[nodiscard]] Kernel kernel() const { return {*this, scratch_.bytes()}; }

  void operator()(const Instruction& call) const {
    const Routes routes(call);
    const Floats totals{totals_.of(call), n_};
    run_parts(machine_.threads, grid_.parts(), [&](int part) {
      const Range rows = Range{0, rows_}.part(part / grid_.across, grid_.down);
      const Range columns = Range{0, n_}.part(part % grid_.across, grid_.across, kWidestPanel);
      for (int64_t r = rows.begin; to_tokens() && r < rows.end; ++r) {
        std::fill_n(totals[r] + columns.begin, columns.size(), 0.F);
      }
      for (int64_t expert = 0; expert < sizes_.experts; ++expert) {
        routes.slots_of(expert, rows, to_tokens()).for_each_piece(kBlockRows, [&](Range slots) {
          const View x = gather_(call, part, slots, {0, k_}, uses_onednn(slots.size()));
          if (rounds_) round(call, part, x.floats(), slots.size());
          columns.for_each_piece(dequantizing_ ? DequantizingGemm::kMostColumns : kBlockColumns, [&](Range block) {
            finish(call, slots, block, multiply(call, part, expert, x, slots.size(), block));
          });
        });
      }
      for (int64_t r = rows.begin; to_tokens() && r < rows.end; ++r) store(call, r, columns, totals[r] + columns.begin);
    });
  }

 private:
  using Op = op::ExpertMatmul;

  [[nodiscard]] bool to_tokens() const { return matmul_.tokens == TokenSide::output; }
  [[nodiscard]] bool uses_onednn(int64_t m) const { return repays_onednn_ && m > kGemvRowsInBf16; }

  [[nodiscard]] RoundedRows rounded(const Instruction& call, int part) const {
    return {rounded_.of<std::byte>(call, part), k_};
  }

  void round(const Instruction& call, int part, Floats x, int64_t m) const {
    const DType blocks = call.inputs[Op::kMatrices].dtype;
    for (int64_t r = 0; r < m; ++r) machine_.blocks->round(x[r], k_, blocks, rounded(call, part).from(r));
  }

  [[nodiscard]] Floats multiply(const Instruction& call, int part, int64_t expert, View x, int64_t m,
                                Range columns) const {
    const Floats sums{sums_.of(call, part), padded(kBlockColumns)};
    const int64_t first_row = expert * n_ + columns.begin;
    if (is_blocks(call.inputs[Op::kMatrices].dtype)) {
      const BlockView blocks = blocks_of(call.inputs[Op::kMatrices]).from(first_row);
      if (rounds_) machine_.blocks->multiply({rounded(call, part), blocks, sums, m, columns.size(), k_});
      if (dequantizing_) (*dequantizing_)(call, part, {x, blocks, sums, m, columns.size(), k_});
      return sums;
    }
    const View matrices(call.inputs[Op::kMatrices]);
    const View b =
        matmul_.transposed ? matrices.from(expert * k_, columns.begin) : matrices.from(first_row).transposed();
    const float* scales = data<float>(call.inputs[Op::kScales]);
    if (uses_onednn(m) && onednn_local_gemm({x, b, View(sums), round_up(m, kRowUnit), columns.size(), k_})) return sums;
    // A GEMV sums across a vector for each result, which short rows do not repay.
    if (scales != nullptr || (!matmul_.transposed && m <= std::clamp<int64_t>(k_ / kLineFloats, 1, kGemvRows))) {
      machine_.decoding->of(b.dtype).gemv({x.floats(), b.data, b.stride, sums, m, columns.size(), k_});
    } else {
      gemm_(call, part, {x, b, View(sums), m, columns.size(), k_});
    }
    for (int64_t r = 0; scales != nullptr && r < m; ++r) {
      machine_.simd->f32.multiply_elements(sums[r], scales + first_row, sums[r], columns.size());
    }
    return sums;
  }

  void finish(const Instruction& call, Range slots, Range columns, Floats sums) const {
    const Routes routes(call);
    for (int64_t r = 0; r < slots.size(); ++r) {
      const int64_t row = routes.row_of(slots.begin + r, to_tokens());
      if (to_tokens()) {
        machine_.simd->f32.add_to(sums[r], totals_.of(call) + row * n_ + columns.begin, columns.size());
      } else {
        store(call, row, columns, sums[r]);
      }
    }
  }

  void store(const Instruction& call, int64_t row, Range columns, const float* sums) const {
    void* y = Matrix(call.outputs[0]).at(row, columns.begin);
    out_->blend(sums, matmul_.factor, call.outputs[0].accumulate ? y : nullptr, 1, y, columns.size());
  }

  Op matmul_;
  Machine machine_;
  ExpertSizes sizes_;
  int64_t rows_, n_, k_;
  bool repays_onednn_, rounds_;
  const RowRoutines* out_;
  Grid grid_;
  Scratch scratch_;
  Gatherer gather_;
  LocalGemm gemm_;
  std::optional<DequantizingGemm> dequantizing_;
  Scratch::Arrays sums_, totals_, rounded_;
};

}  // namespace

Kernel prepare(const op::ExpertMatmul& matmul, const Instruction& plan, Machine machine) {
  return ExpertGemm(matmul, plan, machine).kernel();
}

/// A free thread takes the next block of an expert's gradient, and goes through all that expert's slots.
Kernel prepare(const op::ExpertMatricesGrad& grad, const Instruction& plan, Machine machine) {
  using enum op::ExpertMatricesGrad::Input;
  const op::ExpertMatmul matmul = grad.matmul;
  const ExpertSizes sizes(plan);
  const int64_t n = plan.inputs[kDy].columns();
  const int64_t k = plan.inputs[kX].columns();
  const int64_t down = ceil_div(n, kBlockColumns);
  const int64_t across = ceil_div(k, kBlockColumns);
  const int64_t blocks = down * across;
  const Split split(machine.threads, sizes.experts * blocks,
                    n * k / blocks * (1 + sizes.slots / sizes.experts / kPassCost));
  Scratch scratch;
  const Gatherer gather_x(scratch, split.parts(), plan, kX, matmul.tokens == TokenSide::input, kBlockColumns, machine);
  const Gatherer gather_dy(scratch, split.parts(), plan, kDy, matmul.tokens == TokenSide::output, kBlockColumns,
                           machine);
  const LocalGemm multiply(scratch, split.parts(), machine);
  const bool uses_onednn = matmul.factor == 1 && repays_onednn(plan.inputs[kX].dtype, n, k, machine);

  const auto run = [=](const Instruction& call) {
    const Routes routes(call);
    const Operand& result = call.outputs[0];
    split.for_each_in_turn([&](int part, int64_t task) {
      const int64_t expert = task / blocks;
      const Range rows = Range{0, n}.part(task / across % down, down, kWidestPanel);
      const Range columns = Range{0, k}.part(task % across, across, kWidestPanel);
      const View block = View(result).from(expert * n + rows.begin, columns.begin);
      const Range all = routes.slots_of(expert);
      for (int64_t r = 0; all.size() == 0 && !result.accumulate && r < rows.size(); ++r) {
        std::fill_n(block.floats()[r], columns.size(), 0.F);
      }
      all.for_each_piece(kBlockRows, [&](Range slots) {
        const View dy = gather_dy(call, part, slots, rows, uses_onednn);
        const View x = gather_x(call, part, slots, columns, uses_onednn);
        for (int64_t r = 0; matmul.factor != 1 && r < slots.size(); ++r) {
          machine.simd->f32.narrow(dy.floats()[r], matmul.factor, dy.floats()[r], rows.size());
        }
        const int64_t terms = round_up(slots.size(), uses_onednn ? kRowUnit : 1);
        const bool adds = result.accumulate || slots.begin > all.begin;
        const ViewGemm gemm{dy.transposed(), x, block, rows.size(), columns.size(), terms, adds};
        if (!uses_onednn || !onednn_local_gemm(gemm)) multiply(call, part, gemm);
      });
    });
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
