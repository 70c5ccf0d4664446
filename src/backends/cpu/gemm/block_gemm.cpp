#include "backends/cpu/gemm/block_gemm.h"

#include "backends/cpu/gemm/gemm.h"

// Matmuls of many rows with a matrix of blocks, which arithmetic bounds. The result is cut into rectangles by its size
// alone, and a thread takes each of its own from the blocks to the output.

namespace whelp::cpu {
namespace {

using Op = op::QuantizedMatmul;

/// A tile of weights takes half of a small L2 cache.
constexpr int64_t kTileRowBytes = 1024;
/// Each band of rows unpacks the matrix once more.
constexpr int64_t kMostBandRows = 512;

class Rectangles {
 public:
  Rectangles(const Instruction& plan, int64_t width, Scratch& scratch, Machine machine)
      : m_(plan.outputs[0].rows()),
        n_(plan.outputs[0].columns()),
        width_(width),
        down_(ceil_div(m_, kMostBandRows)),
        across_(ceil_div(n_, width)),
        out_(&machine.simd->rows(plan.outputs[0].dtype)),
        split_(machine.threads, down_ * across_, width * plan.inputs[Op::kX].columns()),
        sums_(scratch.reserve(split_.parts(), ceil_div(m_, down_) * width)) {}

  [[nodiscard]] int parts() const { return split_.parts(); }

  /// Calls multiply(part, rows, columns, sums) for each, adds the bias and stores it.
  template <typename Multiply>
  void fill(const Instruction& call, Multiply multiply) const {
    const Matrix bias(call.inputs[Op::kBias]);
    const Matrix y(call.outputs[0]);
    split_.for_each([&](int part, int64_t task) {
      const Range rows = Range{0, m_}.part(task / across_, down_);
      const Range columns = Range{0, n_}.part(task % across_, across_, width_);
      const Floats sums{sums_.of(call, part), width_};
      multiply(part, rows, columns, sums);
      for (int64_t r = 0; r < rows.size(); ++r) {
        out_->blend(sums[r], 1, bias ? bias.element(columns.begin) : nullptr, 1, y.at(rows.begin + r, columns.begin),
                    columns.size());
      }
    });
  }

 private:
  int64_t m_, n_, width_, down_, across_;
  const RowRoutines* out_;
  Split split_;
  Scratch::Arrays sums_;
};

Kernel rounding_kernel(const Instruction& plan, Machine machine) {
  const int64_t m = plan.inputs[Op::kX].rows();
  const int64_t k = plan.inputs[Op::kX].columns();
  const auto widen = machine.simd->widen(plan.inputs[Op::kX].dtype);
  const Split rounding(machine.threads, m, k);
  Scratch scratch;
  const Scratch::Arrays widened = scratch.reserve(rounding.parts(), k);
  const Scratch::Arrays rounded = scratch.reserve<std::byte>(1, m * RoundedRows::row_bytes(k));
  const Rectangles rectangles(plan, kWidestPanel, scratch, machine);

  const auto run = [=](const Instruction& call) {
    const Matrix x(call.inputs[Op::kX]);
    const BlockView matrix = blocks_of(call.inputs[Op::kMatrix]);
    const RoundedRows a(rounded.of<std::byte>(call), k);
    rounding.for_each([&](int part, int64_t row) {
      widen(x.at(row), widened.of(call, part), k);
      machine.blocks->round(widened.of(call, part), k, matrix.dtype, a.from(row));
    });
    rectangles.fill(call, [&](int, Range rows, Range columns, Floats sums) {
      machine.blocks->multiply({a.from(rows.begin), matrix.from(columns.begin), sums, rows.size(), columns.size(), k});
    });
  };
  return {run, scratch.bytes()};
}

Kernel dequantizing_kernel(bool transposed, const Instruction& plan, Machine machine) {
  const int64_t k = plan.inputs[Op::kX].columns();
  // Narrower rectangles share the work out more evenly.
  const int64_t width = std::max<int64_t>(128, transposed ? block_of(plan.inputs[Op::kMatrix].dtype) : 1);
  Scratch scratch;
  const Rectangles rectangles(plan, width, scratch, machine);
  const DequantizingGemm multiply(scratch, rectangles.parts(), machine);

  const auto run = [=](const Instruction& call) {
    const View x(call.inputs[Op::kX]);
    const BlockView matrix = blocks_of(call.inputs[Op::kMatrix]);
    rectangles.fill(call, [&](int part, Range rows, Range columns, Floats sums) {
      const BlockView blocks = transposed ? matrix.from(0, columns.begin) : matrix.from(columns.begin);
      multiply(call, part, {x.from(rows.begin), blocks, sums, rows.size(), columns.size(), k, transposed});
    });
  };
  return {run, scratch.bytes()};
}

}  // namespace

DequantizingGemm::DequantizingGemm(Scratch& scratch, int parts, Machine machine)
    : machine_(machine),
      multiply_(scratch, parts, machine),
      tiles_(scratch.reserve<std::byte>(parts, kMostColumns * kTileRowBytes)) {}

void DequantizingGemm::operator()(const Instruction& call, int part, const BlockGemm& gemm) const {
  const bool uses_onednn = gemm.x.dtype == DType::bf16 && machine_.native_bf16;
  View tile(Floats{tiles_.of(call, part), 0});
  if (uses_onednn) tile.dtype = DType::bf16;
  const auto dequantize = machine_.blocks->to(tile.dtype);
  Range{0, gemm.k}.for_each_piece(kTileRowBytes / size_of(tile.dtype), [&](Range inner) {
    const BlockView blocks = gemm.transposed ? gemm.blocks.from(inner.begin) : gemm.blocks.from(0, inner.begin);
    const int64_t rows = gemm.transposed ? inner.size() : gemm.n;
    tile.stride = gemm.transposed ? gemm.n : inner.size();
    for (int64_t r = 0; r < rows; ++r) dequantize(blocks.from(r), tile.from(r).data, tile.stride);
    const ViewGemm product{gemm.x.from(0, inner.begin),
                           gemm.transposed ? tile : tile.transposed(),
                           View(gemm.sums),
                           gemm.m,
                           gemm.n,
                           inner.size(),
                           inner.begin > 0};
    if (!uses_onednn || !onednn_local_gemm(product)) multiply_(call, part, product);
  });
}

Kernel prepare(const op::QuantizedMatmul& matmul, const Instruction& plan, Machine machine) {
  return matmul.may_round && !matmul.transposed ? rounding_kernel(plan, machine)
                                                : dequantizing_kernel(matmul.transposed, plan, machine);
}

}  // namespace whelp::cpu
