#include <atomic>

#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/gemm/local_gemm.h"
#include "core/error.h"

// A GEMM is compute-bound. Each thread owns a rectangle of the result and goes through it in blocks, to which it
// applies the bias and GELU before they leave the cache.

namespace whelp::cpu {
namespace {

/// Up to this many rows, packing b would take longer than multiplying by it.
constexpr int64_t kSkinnyRows = 8;
/// With no more columns than this, oneDNN spends half its time packing a wide transposed a.
constexpr int64_t kNarrowColumns = 64;
/// The longest side of a block: long enough that packing its operands is a small part of its time.
constexpr int64_t kBlockSide = 1024;
/// How much of the inner dimension is widened from bf16 at a time.
constexpr int64_t kWidenedDepth = 256;
/// Packing an element of a or b, or any simple pass over one, takes about as long as this many multiply-adds.
constexpr int64_t kPassCost = 16;

/// The threads' rectangles, and the largest of them.
struct Grid {
  int down, across;
  int64_t rows, columns;

  Grid(const MatmulSizes& sizes, int parts, int bands)
      : down(bands),
        across(static_cast<int>(std::min<int64_t>(parts / bands, ceil_div(sizes.n, kLineFloats)))),
        rows(ceil_div(sizes.m, down)),
        columns(round_up(ceil_div(sizes.n, across), kLineFloats)) {}

  [[nodiscard]] int parts() const { return down * across; }
  [[nodiscard]] int64_t cost() const { return rows * columns + kPassCost * (rows + columns); }
};

/// Of equally fast grids it takes the one with most bands, since the operations around a GEMM share out rows too.
Grid fastest_grid(const MatmulSizes& sizes, int parts) {
  Grid best(sizes, parts, 1);
  for (int bands = 2; bands <= std::min<int64_t>(parts, sizes.m); ++bands) {
    if (const Grid grid(sizes, parts, bands); grid.cost() <= best.cost()) best = grid;
  }
  return best;
}

/// The side of the blocks that cut a length evenly.
int64_t block_side(int64_t length) {
  return std::min(length, round_up(ceil_div(length, ceil_div(length, kBlockSide)), kLineFloats));
}

/// The kernel that stores the whole GEMM by itself, where one is faster than blocks of f32.
std::optional<Kernel> whole_gemm(const Gemm& gemm, const Instruction& plan, Machine machine) {
  if (gemm.m <= kSkinnyRows && !gemm.transpose_a) {
    return gemm.transpose_b ? gemv_kernel(gemm, plan, machine) : skinny_gemm(gemm, plan, machine);
  }
  if (plan.inputs[0].dtype == DType::bf16 && machine.native_bf16) return onednn_gemm(gemm, plan, machine.threads);
  const bool is_narrow = gemm.transpose_a && gemm.n <= kNarrowColumns && gemm.m >= 8 * kNarrowColumns;
  if (is_narrow && !gemm.biased && gemm.result == 0) {
    return batched_gemm(1, gemm.m, gemm.n, gemm.k, machine, [=](const Instruction& call, int64_t) {
      const View b(call.inputs[1]);
      return Operands{View(call.inputs[0]).transposed(), gemm.transpose_b ? b.transposed() : b, View(call.outputs[0])};
    });
  }
  return std::nullopt;
}

enum class Epilogue : uint8_t { none, gelu, gelu_grad };

class BlockedGemm {
 public:
  BlockedGemm(const Gemm& gemm, Epilogue epilogue, const Instruction& plan, Machine machine)
      : gemm_(gemm),
        epilogue_(epilogue),
        machine_(machine),
        whole_(whole_gemm(gemm, plan, machine)),
        grid_(fastest_grid(gemm, useful_threads(machine.threads, work()))),
        block_rows_(block_side(grid_.rows)),
        block_columns_(block_side(grid_.columns)),
        depth_(gemm.k) {
    if (whole_) {
      scratch_.reserve<std::byte>(1, whole_->scratch_bytes);  // at the start, where it looks for them
    } else if (plan.inputs[0].dtype == DType::bf16) {
      depth_ = std::min(depth_, kWidenedDepth);
      f32_a_ = scratch_.reserve(grid_.parts(), block_rows_ * depth_);
      f32_b_ = scratch_.reserve(grid_.parts(), depth_ * block_columns_);
      if (plan.outputs[0].dtype == DType::bf16) f32_c_ = scratch_.reserve(grid_.parts(), block_rows_ * block_columns_);
    }
    if (epilogue == Epilogue::gelu_grad && plan.outputs[op::MatmulGeluGrad::kSums]) {
      sums_.emplace(scratch_, grid_.down, gemm.n);
    }
  }

  [[nodiscard]] Kernel kernel() const {
    return whole_ && epilogue_ == Epilogue::none ? *whole_ : Kernel{*this, scratch_.bytes()};
  }

  void operator()(const Instruction& call) const {
    if (whole_) whole_->run(call);
    std::atomic<bool> failed = false;
    run_parts(machine_.threads, grid_.parts(), [&](int part) {
      const int band = part / grid_.across;
      const Range own_rows = Range{0, gemm_.m}.part(band, grid_.down);
      const Range own_columns = Range{0, gemm_.n}.part(part % grid_.across, grid_.across, kLineFloats);
      own_columns.for_each_piece(block_columns_, [&](Range columns) {
        float* column_sums = sums_ ? sums_->start(call, band, columns) : nullptr;
        own_rows.for_each_piece(block_rows_, [&](Range rows) {
          const Block block{call, part, rows, columns};
          if (!whole_ && !multiply(block)) failed = true;
          finish(block, column_sums);
        });
      });
    });
    if (failed) fail("out of memory in a matmul of [{0}, {1}] and [{1}, {2}]", gemm_.m, gemm_.k, gemm_.n);
    if (sums_) sums_->finish(call, *machine_.simd, call.outputs[op::MatmulGeluGrad::kSums]);
  }

 private:
  struct Block {
    const Instruction& call;
    int part;
    Range rows;
    Range columns;
  };

  [[nodiscard]] int64_t work() const { return gemm_.m * gemm_.n * (1 + (whole_ ? 0 : gemm_.k / kPassCost)); }

  /// Some rows and columns of an input: where they are if it is f32, and otherwise widened into `in_f32`.
  [[nodiscard]] Floats read(const Operand& input, bool transposed, Range rows, Range columns, float* in_f32) const {
    if (transposed) std::swap(rows, columns);
    const Matrix matrix(input);
    if (input.dtype == DType::f32)
      return {reinterpret_cast<float*>(matrix.at(rows.begin, columns.begin)), matrix.columns()};
    const Floats copy{in_f32, columns.size()};
    for (int64_t r = 0; r < rows.size(); ++r) {
      machine_.simd->bf16.widen(matrix.at(rows.begin + r, columns.begin), copy[r], columns.size());
    }
    return copy;
  }

  /// Where a block is summed: in the result if that is f32, and otherwise in scratch.
  [[nodiscard]] Floats accumulator(const Block& block) const {
    const Operand& result = block.call.outputs[gemm_.result];
    if (result.dtype == DType::bf16) return {f32_c_.of(block.call, block.part), block.columns.size()};
    return {data<float>(result) + block.rows.begin * gemm_.n + block.columns.begin, gemm_.n};
  }

  [[nodiscard]] bool multiply(const Block& block) const {
    const Instruction& call = block.call;
    const Operand& result = call.outputs[gemm_.result];
    const bool adds = result.accumulate && result.dtype == DType::f32;
    bool done = true;
    Range{0, gemm_.k}.for_each_piece(depth_, [&](Range inner) {
      const Floats a = read(call.inputs[0], gemm_.transpose_a, block.rows, inner, f32_a_.of(call, block.part));
      const Floats b = read(call.inputs[1], gemm_.transpose_b, inner, block.columns, f32_b_.of(call, block.part));
      done &= sgemm(gemm_, a, b, accumulator(block), block.rows.size(), block.columns.size(), inner.size(),
                    adds || inner.begin > 0);
    });
    return done;
  }

  /// Takes each row of a block from its sums to all the outputs.
  void finish(const Block& block, float* column_sums) const {
    const auto& [call, part, rows, columns] = block;
    const Operand& output = call.outputs[gemm_.result];
    const RowRoutines& routines = machine_.simd->rows(output.dtype);
    const Matrix result(output);
    const Matrix y(call.outputs[0]);
    const Matrix third(call.inputs[2]);  // the bias, or gelu_grad's x
    const Floats sums = whole_ ? Floats{} : accumulator(block);
    const int64_t count = columns.size();

    for (int64_t r = rows.begin; r < rows.end; ++r) {
      void* row = result.at(r, columns.begin);
      if (!whole_) {
        float* in_f32 = sums[r - rows.begin];
        if (gemm_.biased) routines.add_to(third.element(columns.begin), in_f32, count);
        if (output.dtype == DType::bf16) {
          if (output.accumulate) routines.add_to(row, in_f32, count);
          routines.narrow(in_f32, 1, row, count);
        }
      }
      if (epilogue_ == Epilogue::gelu) routines.gelu(row, y.at(r, columns.begin), count);
      if (epilogue_ == Epilogue::gelu_grad) routines.gelu_grad(row, third.at(r, columns.begin), row, count);
      if (column_sums != nullptr) routines.add_to(row, column_sums, count);
    }
  }

  Gemm gemm_;
  Epilogue epilogue_;
  Machine machine_;
  /// With this, only the epilogue is left to the blocks.
  std::optional<Kernel> whole_;
  Grid grid_;
  int64_t block_rows_, block_columns_, depth_;
  Scratch scratch_;
  Scratch::Arrays f32_a_, f32_b_, f32_c_;
  std::optional<ColumnSums> sums_;
};

}  // namespace

Kernel prepare(const op::Matmul& matmul, const Instruction& plan, Machine machine) {
  const Gemm gemm{matmul, {matmul, plan}, plan.inputs[op::Matmul::kBias].present, 0};
  return BlockedGemm(gemm, Epilogue::none, plan, machine).kernel();
}

Kernel prepare(const op::MatmulGelu& fused, const Instruction& plan, Machine machine) {
  using Op = op::MatmulGelu;
  const int result = plan.outputs[Op::kPreactivation] ? Op::kPreactivation : Op::kY;
  const Gemm gemm{fused.matmul, {fused.matmul, plan}, plan.inputs[op::Matmul::kBias].present, result};
  return BlockedGemm(gemm, Epilogue::gelu, plan, machine).kernel();
}

Kernel prepare(const op::MatmulGeluGrad& fused, const Instruction& plan, Machine machine) {
  const Gemm gemm{fused.matmul, {fused.matmul, plan}, false, op::MatmulGeluGrad::kDx};
  return BlockedGemm(gemm, Epilogue::gelu_grad, plan, machine).kernel();
}

}  // namespace whelp::cpu
