#include <algorithm>

#include "backends/webgpu/column_sums.h"
#include "backends/webgpu/program.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// About as many outputs as keep a large GPU busy. A product with fewer splits its sum.
constexpr int64_t kOutputsToFill = int64_t{1} << 23;
constexpr int64_t kShortestSplit = 512;
/// Below this many, small tiles do better.
constexpr int64_t kOutputsForLargeTiles = int64_t{1} << 18;

struct Product {
  op::Matmul layout;
  const Operand& a;
  const Operand& b;
  const Operand& result;
  Operand bias;
  /// Null, "GELU" or "GELU_GRAD".
  const char* epilogue = nullptr;
  Operand gelu_input;
  /// For a BatchedMatmul: its factors, and which of its matrices to multiply. Several must lie in one piece.
  const op::BatchedMatmul* batched = nullptr;
  Operand addend;
  Run matrices{0, 1, 1};
};

/// The part of a product that one kernel does.
struct Block {
  Run m, n, k;
};

/// Binds the piece of a matrix in which a block starts, with the block's `_start` and the matrix's `_stride`.
void bind_block(Kernel& kernel, const std::string& name, const Operand& matrix, int64_t row, int64_t column) {
  if (!matrix) return;
  const int64_t piece_rows = matrix.piece_bytes / size_of(matrix.dtype) / matrix.columns();
  const int64_t first_row = row / piece_rows * piece_rows;
  kernel.buffers[name] = Run{first_row, std::min(piece_rows, matrix.rows() - first_row), matrix.rows()}.of(matrix);
  kernel.parameters[name + "_start"] = (row - first_row) * matrix.columns() + column;
  kernel.parameters[name + "_stride"] = matrix.columns();
}

int64_t splits_for(const Product& product, const Block& block) {
  if (product.batched != nullptr || product.bias || product.epilogue != nullptr || block.m.total == 1 ||
      block.n.count < block.n.total)
    return 1;
  return std::max<int64_t>(std::min(kOutputsToFill / (block.m.count * block.n.count), block.k.count / kShortestSplit),
                           1);
}

void cut_into_tiles(Kernel& kernel, const Lowering& out, const Block& block, int64_t batches) {
  const bool is_large = std::min(block.m.count, block.n.count) > kSmallTile.rows &&
                        block.m.count * block.n.count * batches >= kOutputsForLargeTiles;
  const Tile tile = is_large ? out.tile() : kSmallTile;
  const int threads = tile.rows / tile.own_rows * tile.columns / tile.own_columns;
  kernel.constants.insert({{"TILE_M", tile.rows},
                           {"TILE_N", tile.columns},
                           {"BLOCKS_M", tile.own_rows / 4},
                           {"BLOCKS_N", tile.own_columns / 4},
                           {"THREADS", threads},
                           {"FETCHES", ceil_div(tile.rows + tile.columns, threads)}});
  kernel.workgroups = ceil_div(block.m.count, tile.rows) * ceil_div(block.n.count, tile.columns) * batches;
}

void lower_block(Lowering& out, const Product& product, const Block& block) {
  const auto& [m, n, k] = block;
  const auto [flip_a, flip_b] = product.layout;
  const bool accumulate = product.result.accumulate || k.first > 0;
  const int64_t splits = splits_for(product, block);
  const bool is_row = m.total == 1 && product.batched == nullptr;
  Kernel kernel{
      .shader = is_row ? "matmul_row" : "matmul",
      .constants = {{"FLIP_A", flip_a}, {"FLIP_B", flip_b}, {"ACCUMULATE", accumulate && splits == 1}},
      .parameters = {{"m", m.count}, {"n", n.count}, {"k", k.count}, {"bias_start", n.first}},
      .workgroups = ceil_div(n.count, 16),
      .flops = 2 * static_cast<double>(m.count * n.count) * static_cast<double>(k.count * product.matrices.count)};
  const auto bind = [&](const char* name, const Operand& matrix, const Run& rows, const Run& columns) {
    bind_block(kernel, name, matrix, product.matrices.first * rows.total + rows.first, columns.first);
  };
  bind("a", product.a, flip_a ? k : m, flip_a ? m : k);
  bind("b", product.b, flip_b ? n : k, flip_b ? k : n);
  bind("result", product.result, m, n);
  if (k.first + k.count == k.total) {
    kernel.buffers["bias"] = whole(product.bias);
    bind("gelu_input", product.gelu_input, m, n);
    bind("addend", product.addend, m, n);
    if (product.epilogue != nullptr) kernel.constants[product.epilogue] = true;
  }
  if (product.batched != nullptr) {
    kernel.constants["BATCHED"] = true;
    kernel.parameters.insert({{"factor", product.batched->factor}, {"addend_factor", product.batched->addend_factor}});
  }
  if (!is_row) {
    kernel.constants["WIDE"] = lanes_for(product.a.columns() | product.b.columns() | n.total) > 1;
    kernel.parameters["k_per_batch"] = round_up(ceil_div(k.count, splits), 16);
    cut_into_tiles(kernel, out, block, splits * product.matrices.count);
  }
  if (splits == 1) {
    out.kernels.push_back(kernel);
    return;
  }
  const Slice parts = out.scratch(splits * m.count * n.count);
  kernel.buffers["result"] = parts;
  kernel.parameters["result_start"] = 0;
  out.kernels.insert(out.kernels.end(), {kernel, add_parts(parts, m.of(product.result), accumulate)});
}

/// Like `runs`, for the rows of the first of some stacked matrices.
std::vector<Run> runs_within(const Run& matrices, int64_t rows, std::initializer_list<const Operand*> operands,
                             int64_t longest = std::numeric_limits<int64_t>::max()) {
  const int64_t start = matrices.first * rows;
  std::vector<Run> result;
  for (const Run& run : runs(matrices.total * rows, operands)) {
    const int64_t end = std::min(run.first + run.count - start, rows);
    for (int64_t first = std::max<int64_t>(run.first - start, 0); first < end; first += result.back().count) {
      result.push_back({first, std::min(end - first, longest), rows});
    }
  }
  return result;
}

/// Cuts the product wherever an operand's piece ends, and so that no kernel runs for too long.
void lower_product(Lowering& out, const Product& product, const ProductSizes& sizes) {
  const auto [flip_a, flip_b] = product.layout;
  for (const Run& n : runs_within(product.matrices, sizes.n, {flip_b ? &product.b : nullptr})) {
    for (const Run& k :
         runs_within(product.matrices, sizes.k, {flip_a ? &product.a : nullptr, flip_b ? nullptr : &product.b})) {
      const int64_t most_rows = static_cast<int64_t>(kFlopsPerSubmission) / (2 * n.count * k.count);
      for (const Run& m :
           runs_within(product.matrices, sizes.m,
                       {&product.result, &product.gelu_input, &product.addend, flip_a ? nullptr : &product.a},
                       std::max<int64_t>(most_rows / 128 * 128, 128))) {
        lower_block(out, product, {m, n, k});
      }
    }
  }
}

}  // namespace

void lower(Lowering& out, const op::Matmul& product, const Instruction& call) {
  lower_product(out, {product, call.inputs[0], call.inputs[1], call.outputs[0], call.inputs[op::Matmul::kBias]},
                {product, call});
}

void lower(Lowering& out, const op::BatchedMatmul& product, const Instruction& call) {
  using Op = op::BatchedMatmul;
  const Operand& a = call.inputs[Op::kA];
  const Operand& b = call.inputs[Op::kB];
  const Operand& result = call.outputs[0];
  ProductSizes sizes(product.layout, call);
  sizes.m = result.shape[1];
  sizes.k = a.shape[product.layout.transpose_a ? 1 : 2];
  const bool is_cut = std::max({a.pieces.size(), b.pieces.size(), result.pieces.size()}) > 1;
  const int64_t most = static_cast<int64_t>(kFlopsPerSubmission) / (2 * sizes.m * sizes.n * sizes.k);
  for (const Run& matrices : runs(result.shape[0], {}, is_cut ? 1 : std::max<int64_t>(most, 1))) {
    lower_product(out,
                  {.layout = product.layout,
                   .a = a,
                   .b = b,
                   .result = result,
                   .batched = &product,
                   .addend = call.inputs[Op::kAddend],
                   .matrices = matrices},
                  sizes);
  }
}

void lower(Lowering& out, const op::MatmulGelu& fused, const Instruction& call) {
  lower_product(out,
                {fused.matmul, call.inputs[0], call.inputs[1], call.outputs[0], call.inputs[op::Matmul::kBias], "GELU",
                 call.outputs[op::MatmulGelu::kProduct]},
                {fused.matmul, call});
}

void lower(Lowering& out, const op::MatmulGeluGrad& fused, const Instruction& call) {
  using Op = op::MatmulGeluGrad;
  const Operand& dx = call.outputs[Op::kDx];
  lower_product(out, {fused.matmul, call.inputs[Op::kA], call.inputs[Op::kB], dx, {}, "GELU_GRAD", call.inputs[Op::kX]},
                {fused.matmul, call});
  if (call.outputs[Op::kSums]) sum_columns(out, dx, call.outputs[Op::kSums]);
}

}  // namespace whelp::webgpu
