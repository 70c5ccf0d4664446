#include <atomic>
#include <limits>

#include "backends/cpu/kernels.h"
#include "backends/cpu/onednn.h"
#include "core/error.h"

// Arithmetic bounds a product, unless it has only a few rows: then it is reading b. Each thread owns a rectangle of the
// result and goes through it in blocks, to which it applies the bias and GELU before they leave the cache.

namespace whelp::cpu {
namespace {

/// Up to this many rows, packing b would take longer than multiplying by it.
constexpr int64_t kThinRows = 8;
/// The longest side of a block: long enough that packing its operands is a small part of its time.
constexpr int64_t kBlockSide = 1024;
/// How much of the inner dimension is widened from bf16 at a time.
constexpr int64_t kWidenedDepth = 256;

/// The threads' rectangles.
struct Grid {
  int down = 1;
  int across = 1;

  /// The one whose largest rectangle takes the least time.
  static Grid choose(const ProductSizes& sizes, int threads) {
    // Packing an element of a or b takes about as long as this many multiply-adds.
    constexpr int64_t kPackingCost = 16;
    const int parts = useful_threads(threads, (sizes.m + kPackingCost) * sizes.n * sizes.k / kPackingCost);
    Grid best;
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int down = static_cast<int>(std::min<int64_t>(parts, ceil_div(sizes.m, kThinRows))); down > 0; --down) {
      const Grid grid{down, static_cast<int>(std::min<int64_t>(parts / down, ceil_div(sizes.n, kLineFloats)))};
      const int64_t rows = grid.most_rows(sizes);
      const int64_t columns = grid.most_columns(sizes);
      if (const int64_t cost = rows * columns + kPackingCost * (rows + columns); cost < least) {
        best = grid;
        least = cost;
      }
    }
    return best;
  }

  [[nodiscard]] int parts() const { return down * across; }
  [[nodiscard]] int64_t most_rows(const ProductSizes& sizes) const { return ceil_div(sizes.m, down); }
  [[nodiscard]] int64_t most_columns(const ProductSizes& sizes) const {
    return round_up(ceil_div(sizes.n, across), kLineFloats);
  }
};

/// The side of the blocks that cut a length evenly.
int64_t block_side(int64_t length) {
  return std::min(length, round_up(ceil_div(length, ceil_div(length, kBlockSide)), kLineFloats));
}

enum class Epilogue : uint8_t { none, gelu, gelu_grad };

class Product {
 public:
  Product(const op::Matmul& product, Epilogue epilogue, const Instruction& plan, Machine machine)
      : product_(product),
        sizes_(product, plan),
        epilogue_(epilogue),
        machine_(machine),
        biased_(epilogue != Epilogue::gelu_grad && plan.inputs[op::Matmul::kBias]),
        result_(epilogue == Epilogue::gelu && plan.outputs[op::MatmulGelu::kProduct] ? op::MatmulGelu::kProduct
                                                                                     : op::MatmulGelu::kY),
        thin_(sizes_.m <= kThinRows && !product.transpose_a),
        grid_(Grid::choose(sizes_, machine.threads)),
        block_rows_(block_side(grid_.most_rows(sizes_))),
        block_columns_(block_side(grid_.most_columns(sizes_))),
        depth_(sizes_.k) {
    const int parts = grid_.parts();
    const bool bf16 = plan.inputs[0].dtype == DType::bf16;
    if (bf16 && machine.native_bf16 && !thin_) {
      native_ = native_product(product, biased_, result_, plan, machine.threads);
    }
    if (native_) {
      scratch_.reserve<std::byte>(1, native_->scratch_bytes);  // first, where it looks for it
    } else if (bf16) {
      if (!thin_) depth_ = std::min(depth_, kWidenedDepth);
      wide_a_ = scratch_.reserve(parts, block_rows_ * depth_);
      if (!thin_) wide_b_ = scratch_.reserve(parts, depth_ * block_columns_);
      if (plan.outputs[0].dtype == DType::bf16) wide_c_ = scratch_.reserve(parts, block_rows_ * block_columns_);
    }
    if (epilogue == Epilogue::gelu_grad && plan.outputs[op::MatmulGeluGrad::kSums]) {
      sums_.emplace(scratch_, grid_.down, sizes_.n);
    }
  }

  [[nodiscard]] Kernel kernel() const { return {*this, scratch_.bytes()}; }

  void operator()(const Instruction& call) const {
    if (native_) {
      native_->run(call);
      if (epilogue_ == Epilogue::none) return;
    }
    std::atomic<bool> failed = false;
    run_parts(machine_.threads, grid_.parts(), [&](int part) {
      const int band = part / grid_.across;
      const Range own_rows = Range{0, sizes_.m}.part(band, grid_.down);
      const Range own_columns = Range{0, sizes_.n}.part(part % grid_.across, grid_.across, kLineFloats);
      own_columns.for_each_piece(block_columns_, [&](Range columns) {
        float* column_sums = sums_ ? sums_->start(call, band, columns) : nullptr;
        own_rows.for_each_piece(block_rows_, [&](Range rows) {
          const Block block{call, part, rows, columns};
          if (!native_ && !multiply(block)) failed = true;
          finish(block, column_sums);
        });
      });
    });
    if (failed) fail("out of memory in a product of [{0}, {1}] and [{1}, {2}]", sizes_.m, sizes_.k, sizes_.n);
    if (sums_) sums_->finish(call, *machine_.simd, call.outputs[op::MatmulGeluGrad::kSums]);
  }

 private:
  struct Block {
    const Instruction& call;
    int part;
    Range rows;
    Range columns;
  };

  /// Some rows and columns of an input: where they are if it is f32, and otherwise widened into scratch.
  [[nodiscard]] Floats read(const Block& block, int input, Range rows, Range columns, bool transposed) const {
    if (transposed) std::swap(rows, columns);
    const Operand& operand = block.call.inputs[input];
    const Matrix matrix(operand);
    if (operand.dtype == DType::f32) {
      return {reinterpret_cast<float*>(matrix.at(rows.begin, columns.begin)), matrix.columns()};
    }
    const Floats wide{(input == op::Matmul::kA ? wide_a_ : wide_b_).of(block.call, block.part), columns.size()};
    for (int64_t r = 0; r < rows.size(); ++r) {
      machine_.simd->bf16.widen(matrix.at(rows.begin + r, columns.begin), wide[r], columns.size());
    }
    return wide;
  }

  /// Where a block is summed: in the result if that is f32, and otherwise in scratch.
  [[nodiscard]] Floats accumulator(const Block& block) const {
    const Operand& result = block.call.outputs[result_];
    if (result.dtype == DType::bf16) return {wide_c_.of(block.call, block.part), block.columns.size()};
    return {data<float>(result) + block.rows.begin * sizes_.n + block.columns.begin, sizes_.n};
  }

  [[nodiscard]] bool multiply(const Block& block) const {
    const auto& [call, part, rows, columns] = block;
    const Floats c = accumulator(block);
    const bool adds = call.outputs[result_].accumulate && call.outputs[result_].dtype == DType::f32;
    if (thin_) {
      if (!adds) {
        for (int64_t r = 0; r < rows.size(); ++r) std::fill_n(c[r], columns.size(), 0.F);
      }
      const RowRoutines& routines = machine_.simd->rows(call.inputs[op::Matmul::kB].dtype);
      const Matrix b(call.inputs[op::Matmul::kB]);
      const Floats a = read(block, op::Matmul::kA, rows, {0, sizes_.k}, false);
      const void* first = product_.transpose_b ? b.at(columns.begin) : b.at(0, columns.begin);
      const ThinProduct thin{a, first, b.columns(), c, rows.size(), columns.size(), sizes_.k};
      product_.transpose_b ? routines.dot_rows(thin) : routines.mix_rows(thin);
      return true;
    }
    bool done = true;
    Range{0, sizes_.k}.for_each_piece(depth_, [&](Range inner) {
      const Floats a = read(block, op::Matmul::kA, block.rows, inner, product_.transpose_a);
      const Floats b = read(block, op::Matmul::kB, inner, block.columns, product_.transpose_b);
      done &= sgemm(product_, a, b, c, block.rows.size(), block.columns.size(), inner.size(), adds || inner.begin > 0);
    });
    return done;
  }

  /// Takes each row of a block from its sums to all the outputs. The native product has already stored its result.
  void finish(const Block& block, float* column_sums) const {
    const auto& [call, part, rows, columns] = block;
    const Operand& output = call.outputs[result_];
    const RowRoutines& routines = machine_.simd->rows(output.dtype);
    const Matrix result(output);
    const Matrix y(call.outputs[0]);
    const Matrix third(call.inputs[2]);  // the bias, or gelu_grad's x
    const Floats sums = native_ ? Floats{} : accumulator(block);
    const int64_t count = columns.size();

    for (int64_t r = rows.begin; r < rows.end; ++r) {
      void* row = result.at(r, columns.begin);
      if (!native_) {
        float* wide = sums[r - rows.begin];
        if (biased_) routines.add_to(third.element(columns.begin), wide, count);
        if (output.dtype == DType::bf16) {
          if (output.accumulate) routines.add_to(row, wide, count);
          routines.narrow(wide, 1, row, count);
        }
      }
      if (epilogue_ == Epilogue::gelu) routines.gelu(row, y.at(r, columns.begin), count);
      if (epilogue_ == Epilogue::gelu_grad) routines.gelu_grad(row, third.at(r, columns.begin), row, count);
      if (column_sums != nullptr) routines.add_to(row, column_sums, count);
    }
  }

  op::Matmul product_;
  ProductSizes sizes_;
  Epilogue epilogue_;
  Machine machine_;
  bool biased_;
  /// The output that takes a · b + bias.
  int result_;
  bool thin_;
  Grid grid_;
  int64_t block_rows_, block_columns_, depth_;
  Scratch scratch_;
  Scratch::Arrays wide_a_, wide_b_, wide_c_;
  std::optional<Kernel> native_;
  std::optional<ColumnSums> sums_;
};

}  // namespace

Kernel prepare(const op::Matmul& product, const Instruction& plan, Machine machine) {
  return Product(product, Epilogue::none, plan, machine).kernel();
}

Kernel prepare(const op::MatmulGelu& fused, const Instruction& plan, Machine machine) {
  return Product(fused.matmul, Epilogue::gelu, plan, machine).kernel();
}

Kernel prepare(const op::MatmulGeluGrad& fused, const Instruction& plan, Machine machine) {
  return Product(fused.matmul, Epilogue::gelu_grad, plan, machine).kernel();
}

}  // namespace whelp::cpu
