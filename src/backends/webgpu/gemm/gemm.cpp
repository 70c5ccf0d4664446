#include "backends/webgpu/gemm/gemm.h"

#include <algorithm>

#include "backends/webgpu/elementwise/column_sums.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// About as many outputs as keep a large GPU busy. A GEMM with fewer uses split-K.
constexpr int64_t kOutputsToFill = int64_t{1} << 23;
constexpr int64_t kShortestSplit = 512;
/// Below this many, small tiles do better.
constexpr int64_t kOutputsForLargeTiles = int64_t{1} << 18;

/// Matrices whose rows and columns, as they are stored, follow two of the axes.
struct StridedOperand {
  StridedOperand(const Operand& operand, const Matrices& matrices, Axis row_axis, Axis column_axis)
      : view{operand, {matrices.sequence_stride, matrices.head_stride}, matrices.start},
        rows(row_axis),
        columns(column_axis) {
    view.strides[rows] = matrices.row_stride;
    view.strides[columns] = 1;
  }

  [[nodiscard]] bool is_in_quads(const Box& box) const {
    const auto& strides = view.strides;
    return (view.first_in(box) | strides[kSequence] | strides[kHead] | strides[rows] | box[columns].count) % 4 == 0;
  }

  void bind(Kernel& kernel, const std::string& name, const Box& box) const {
    bind_view(kernel, name, view, box);
    kernel.parameters[name + "_stride"] = view.strides[rows];
  }

  View view;
  Axis rows, columns;
};

struct Operands {
  explicit Operands(const Gemm& gemm)
      : a(gemm.a.tensor, gemm.a, gemm.layout.transpose_a ? kK : kM, gemm.layout.transpose_a ? kM : kK),
        b(gemm.b.tensor, gemm.b, gemm.layout.transpose_b ? kN : kK, gemm.layout.transpose_b ? kK : kN),
        result(gemm.result.tensor, gemm.result, kM, kN),
        gelu_input(gemm.gelu_input, gemm.result, kM, kN),
        addend(gemm.addend, gemm.result, kM, kN) {}

  StridedOperand a, b, result, gelu_input, addend;
};

int64_t splits_for(const Gemm& gemm, const Box& box) {
  const auto& [sequences, heads, m, n, k] = box;
  if (!gemm.is_plain || gemm.bias || gemm.epilogue != nullptr || n.count < n.total) return 1;
  return std::max<int64_t>(std::min(kOutputsToFill / (m.count * n.count), k.count / kShortestSplit), 1);
}

void cut_into_tiles(Kernel& kernel, const Lowering& out, int64_t m, int64_t n, int64_t batches) {
  const bool is_large = std::min(m, n) > kSmallTile.rows && m * n * batches >= kOutputsForLargeTiles;
  const Tile tile = is_large ? out.tile() : kSmallTile;
  use_tile(kernel, tile);
  kernel.workgroups = ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * batches;
}

void lower_box(Lowering& out, const Gemm& gemm, const Operands& operands, const Box& box) {
  const auto& [sequences, heads, m, n, k] = box;
  const bool accumulate = gemm.accumulate || gemm.result.tensor.accumulate || k.first > 0;
  const int64_t splits = splits_for(gemm, box);
  const int64_t k_per_batch = round_up(ceil_div(k.count, splits), 16);
  Kernel kernel{.shader = "matmul",
                .constants = {{"TRANSPOSE_A", gemm.layout.transpose_a}, {"TRANSPOSE_B", gemm.layout.transpose_b}},
                .parameters = {{"heads", heads.count * splits},
                               {"m", m.count},
                               {"n", n.count},
                               {"k", k.count},
                               {"k_per_batch", k_per_batch},
                               {"k_per_head", splits > 1 ? k_per_batch : 0},
                               {"triangle", static_cast<int>(gemm.triangle)},
                               {"diagonal", m.first - (gemm.triangle == Gemm::Triangle::lower_result ? n : k).first},
                               {"accumulate", accumulate && splits == 1},
                               {"bias_start", n.first},
                               {"factor", gemm.factor},
                               {"addend_factor", gemm.addend_factor}},
                .flops = flops_of(box)};
  operands.a.bind(kernel, "a", box);
  operands.b.bind(kernel, "b", box);
  operands.result.bind(kernel, "result", box);
  if (k.first + k.count == k.total) {
    kernel.buffers["bias"] = whole(gemm.bias);
    operands.gelu_input.bind(kernel, "gelu_input", box);
    operands.addend.bind(kernel, "addend", box);
    if (gemm.epilogue != nullptr) kernel.constants[gemm.epilogue] = true;
  }
  kernel.constants["VECTORIZED"] =
      operands.a.is_in_quads(box) && operands.b.is_in_quads(box) && operands.result.is_in_quads(box);
  cut_into_tiles(kernel, out, m.count, n.count, sequences.count * heads.count * splits);
  if (splits == 1) {
    out.kernels.push_back(kernel);
    return;
  }
  // The parts of the sum take the place of heads.
  const Slice parts = out.scratch(splits * m.count * n.count);
  kernel.buffers["result"] = parts;
  kernel.parameters["result_start"] = 0;
  kernel.parameters["result_head"] = m.count * n.count;
  out.kernels.insert(out.kernels.end(), {kernel, add_parts(parts, m.of(gemm.result.tensor), accumulate)});
}

}  // namespace

void use_tile(Kernel& kernel, Tile tile) {
  const int threads = tile.rows / tile.own_rows * tile.columns / tile.own_columns;
  kernel.constants.insert({{"TILE_M", tile.rows},
                           {"TILE_N", tile.columns},
                           {"BLOCKS_M", tile.own_rows / 4},
                           {"BLOCKS_N", tile.own_columns / 4},
                           {"THREADS", threads},
                           {"FETCHES", ceil_div(tile.rows + tile.columns, threads)}});
}

void multiply(Lowering& out, const Gemm& gemm) {
  const Operands operands(gemm);
  const auto& [a, b, result, gelu_input, addend] = operands;
  for (const Box& box : cut(gemm.box, {b.view, a.view, result.view, gelu_input.view, addend.view})) {
    lower_box(out, gemm, operands, box);
  }
}

}  // namespace whelp::webgpu
