#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/integers.h"

// The dot instructions bound it, or for short sums writing the result. A task is a block of one head's result, which is
// summed in i32 and scaled before it leaves the cache.

namespace whelp::cpu {
namespace {

constexpr int64_t kBlockRows = 64;
constexpr int64_t kBlockColumns = 256;

class IntegerMatmul {
 public:
  using Op = op::IntegerMatmul;

  IntegerMatmul(const Op& matmul, const Instruction& plan, Machine machine)
      : matmul_(matmul),
        machine_(machine),
        tokens_(plan.outputs[0].rows()),
        n_(plan.outputs[0].columns() / matmul.heads),
        k_(plan.inputs[Op::kA].columns()),
        bands_(ceil_div(tokens_, kBlockRows)),
        width_(std::min(kBlockColumns,
                        round_up(ceil_div(n_, ceil_div(machine.threads, bands_ * matmul.heads)), kWidestPanel))),
        strips_(ceil_div(n_, width_)),
        split_(machine.threads, matmul.heads * strips_ * bands_,
               std::min(tokens_, kBlockRows) * std::min(n_, width_) * (1 + k_ / 32)),
        panels_(scratch_.reserve<int32_t>(split_.parts(), width_ * kPanelWords)),
        corrections_(scratch_.reserve<int32_t>(split_.parts(), width_)),
        column_scales_(scratch_.reserve(split_.parts(), width_)),
        sums_(scratch_.reserve<int32_t>(split_.parts(), kBlockRows * width_)),
        carried_(scratch_.reserve(split_.parts(), k_ > Op::kExactTerms ? kBlockRows * width_ : 0)) {}

  [[nodiscard]] Kernel kernel() const { return {*this, scratch_.bytes()}; }

  void operator()(const Instruction& call) const {
    split_.run([&](int part, Range tasks) {
      CodePanels panels{panels_.of<int32_t>(call, part), corrections_.of<int32_t>(call, part)};
      for (int64_t task = tasks.begin; task < tasks.end; ++task) {
        const Block block = block_of(call, part, task);
        const bool has_new_columns = task == tasks.begin || block.tokens.begin == 0;
        if (has_new_columns) gather_scales(block);
        Range{0, k_}.for_each_piece(Op::kExactTerms, [&](Range terms) {
          sum(block, terms, panels, has_new_columns || k_ > 4 * kPanelWords);
          finish(block, terms);
        });
      }
    });
  }

 private:
  struct Block {
    const Instruction& call;
    int part;
    Range tokens;
    /// Of the result, and so rows of b.
    Range columns;
    /// The first token's row of a, and the step to the next token's.
    int64_t a_row, a_step;
  };

  [[nodiscard]] Block block_of(const Instruction& call, int part, int64_t task) const {
    const int64_t head = task / bands_ / strips_;
    const int64_t token = task % bands_ * kBlockRows;
    const int64_t column = head * n_ + task / bands_ % strips_ * width_;
    const int64_t step = call.inputs[Op::kA].rows() / tokens_;
    return {call,
            part,
            {token, std::min(token + kBlockRows, tokens_)},
            {column, std::min(column + width_, (head + 1) * n_)},
            token * step + head % step,
            step};
  }

  void gather_scales(const Block& block) const {
    const RowScales scales(block.call.inputs[Op::kBScales], matmul_.heads * n_);
    float* gathered = column_scales_.of(block.call, block.part);
    for (int64_t c = 0; c < block.columns.size(); ++c) gathered[c] = scales[block.columns.begin + c];
  }

  static Lookahead result_of(const Block& block) {
    const Matrix y(block.call.outputs[0]);
    const int64_t bytes = size_of(block.call.outputs[0].dtype);
    return {y.at(block.tokens.begin, block.columns.begin), y.columns() * bytes, block.columns.size() * bytes,
            block.tokens.size()};
  }

  /// Unless it `packs`, the panels of the block above serve again.
  void sum(const Block& block, Range terms, CodePanels& panels, bool packs) const {
    const int8_t* a = data<int8_t>(block.call.inputs[Op::kA]) + block.a_row * k_;
    const int8_t* b = data<int8_t>(block.call.inputs[Op::kB]) + block.columns.begin * k_;
    terms.for_each_piece(4 * kPanelWords, [&](Range inner) {
      if (packs) {
        panels = machine_.integers->pack(b + inner.begin, k_, matmul_.a_offset,
                                         {panels.panels, panels.corrections, block.columns.size(), inner.size() / 4});
      }
      const int64_t later = std::min(4 * kPanelWords, k_ - inner.end);
      const auto rows_of = [&](const int8_t* codes, int64_t stride, int64_t rows) {
        return Lookahead{reinterpret_cast<const std::byte*>(codes + inner.end), stride, later, rows};
      };
      const Lookaheads next = later > 0 ? Lookaheads{rows_of(b, k_, block.columns.size()),
                                                     rows_of(a, block.a_step * k_, block.tokens.size())}
                                        : Lookaheads{result_of(block)};
      machine_.integers->multiply({a + inner.begin, block.a_step * k_, panels,
                                   sums_.of<int32_t>(block.call, block.part), width_, block.tokens.size(),
                                   inner.begin > terms.begin, next});
    });
  }

  void finish(const Block& block, Range terms) const {
    const auto& [call, part, tokens, columns, a_row, a_step] = block;
    const Operand& result = call.outputs[0];
    const Matrix y(result);
    const RowScales a_scales(call.inputs[Op::kAScales], call.inputs[Op::kA].rows());
    const bool is_last = terms.end == k_;
    const auto scale = machine_.neurons->rows(is_last ? result.dtype : DType::f32).scale_sums;
    const int32_t* sums = sums_.of<int32_t>(call, part);
    const float* column_scales = column_scales_.of(call, part);
    for (int64_t r = 0; r < tokens.size(); ++r, sums += width_) {
      void* target = y.at(tokens.begin + r, columns.begin);
      if (result.dtype == DType::i32) {
        std::copy_n(sums, columns.size(), static_cast<int32_t*>(target));
      } else {
        float* carried = k_ > Op::kExactTerms ? carried_.of(call, part) + r * width_ : nullptr;
        scale(sums, a_scales[a_row + r * a_step], column_scales, terms.begin > 0 ? carried : nullptr,
              is_last ? target : carried, columns.size());
      }
    }
  }

  Op matmul_;
  Machine machine_;
  int64_t tokens_, n_, k_;
  /// A head's result is `bands_` blocks high, and `strips_` blocks of `width_` columns wide.
  int64_t bands_, width_, strips_;
  Split split_;
  Scratch scratch_;
  Scratch::Arrays panels_, corrections_, column_scales_, sums_, carried_;
};

}  // namespace

Kernel prepare(const op::IntegerMatmul& matmul, const Instruction& plan, Machine machine) {
  return IntegerMatmul(matmul, plan, machine).kernel();
}

}  // namespace whelp::cpu
