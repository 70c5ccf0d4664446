#include <algorithm>

#include "backends/webgpu/gemm/gemm.h"
#include "backends/webgpu/gemm/teams.h"
#include "backends/webgpu/runtime/program.h"
#include "core/arithmetic.h"
#include "device/expert_sizes.h"
#include "graph/passes/pieces.h"

// Grouped matmuls. The host does not know which pieces of the operands meet, so there is a dispatch for each way in
// which they can, and its workgroups look for their slots; see shaders/routes.wgsl.

namespace whelp::webgpu {
namespace {

using op::TokenSide;

/// What lies within one piece of the matrices: all the rows of some experts, or some rows of one.
struct MatrixRun {
  Run experts;
  Run rows;

  [[nodiscard]] int64_t first_row() const { return experts.first * rows.total + rows.first; }
};

std::vector<MatrixRun> matrix_runs(const Operand& matrices, int64_t experts) {
  const int64_t each = matrices.rows() / experts;
  std::vector<MatrixRun> result;
  for (const Run& piece : runs(matrices.rows(), {&matrices})) {
    for (int64_t first = piece.first, left = piece.count; left > 0;) {
      const int64_t rows = std::min(left, each - first % each);
      const int64_t count = rows == each ? left / each : 1;
      result.push_back({{first / each, count, experts}, {first % each, rows, each}});
      first += count * rows;
      left -= count * rows;
    }
  }
  return result;
}

/// The sides of x [·, k] → y [·, n], for a matmul and for its matrices' gradient.
struct Sides : ExpertSizes {
  Sides(const op::ExpertMatmul& operation, const Instruction& call, const Operand& input, const Operand& output)
      : ExpertSizes(call), matmul(operation), x(input), y(output), n(y.columns()), k(x.columns()) {}

  [[nodiscard]] bool from_tokens() const { return matmul.tokens == TokenSide::input; }
  [[nodiscard]] bool to_tokens() const { return matmul.tokens == TokenSide::output; }
  [[nodiscard]] int64_t lanes() const { return std::min(lanes_for(n), lanes_for(k)); }

  /// No kernel may run for too long, even if one expert has all its slots.
  [[nodiscard]] std::vector<Run> slot_runs(int64_t most) const {
    most = std::min(most, static_cast<int64_t>(kFlopsPerSubmission) / (2 * n * k));
    return runs(slots, {from_tokens() ? nullptr : &x, to_tokens() ? nullptr : &y}, std::max(most, kPieceRows));
  }

  op::ExpertMatmul matmul;
  const Operand &x, &y;
  int64_t n, k;
};

/// With the arguments of shaders/routes.wgsl, and those of shaders/matmul_epilogue.wgsl that do not name an operand.
Kernel grouped_kernel(const Instruction& call, const Sides& sides, const MatrixRun& part, const Run& slots,
                      const Run& tokens) {
  const int64_t elements = part.experts.count * part.rows.count * (sides.matmul.transposed ? sides.n : sides.k);
  return {.constants = {{"VECTORIZED", sides.lanes() > 1}},
          .buffers = {{"offsets", whole(call.inputs[op::Routes::kOffsets])},
                      {"choices", whole(call.inputs[op::Routes::kChoices])}},
          .parameters = {{"top_k", sides.top_k},
                         {"first_expert", part.experts.first},
                         {"experts", part.experts.count},
                         {"rows_each", part.rows.total},
                         {"first_slot", slots.first},
                         {"slots", slots.count},
                         {"first_token", tokens.first},
                         {"tokens", tokens.count},
                         {"cuts_tokens", tokens.count < tokens.total},
                         {"bias_start", 0},
                         {"factor", sides.matmul.factor}},
          .flops = 2 * static_cast<double>(elements) * static_cast<double>(slots.count) /
                   static_cast<double>(sides.experts)};
}

void bind_rows(Kernel& kernel, const std::string& name, const Operand& operand, int64_t row, int64_t column = 0) {
  bind_piece(kernel, name, operand, row * operand.columns() + column);
  kernel.parameters[name + "_stride"] = operand.columns();
}

/// The largest tile of plain matmuls would leave no workgroup memory to find the slots in.
Tile tile_for(int64_t m, int64_t n) { return std::min(m, n) > kSmallTile.rows ? default_tile() : kSmallTile; }

void bind_matrices(Kernel& kernel, const Instruction& call, const Sides& sides, const MatrixRun& part) {
  const Operand& matrices = call.inputs[op::ExpertMatmul::kMatrices];
  const int64_t within = part.first_row() % (matrices.piece_bytes / (matrices.bytes() / matrices.rows()));
  bind_piece(kernel, "matrix", matrices, part.first_row() * matrices.columns());
  kernel.buffers["scales"] = whole(call.inputs[op::ExpertMatmul::kScales]);
  kernel.parameters.insert({{"vectors", (sides.matmul.transposed ? sides.n : sides.k) / sides.lanes()},
                            {"first_row", within},
                            {"first_scale", part.first_row() - within},
                            {"b_start", 0},
                            {"b_stride", 0}});
}

/// The products of some slots, into the rows of `result` from `first_row` on.
Kernel product_kernel(const Instruction& call, const Sides& sides, const MatrixRun& part, const Run& slots,
                      const Run& tokens, const Operand& result, int64_t first_row) {
  const bool transposed = sides.matmul.transposed;
  const Run columns = transposed ? Run{0, sides.n, sides.n} : part.rows;
  const Run terms = transposed ? part.rows : Run{0, sides.k, sides.k};
  Kernel kernel = grouped_kernel(call, sides, part, slots, tokens);
  bind_rows(kernel, "a", sides.x, sides.from_tokens() ? tokens.first : slots.first, terms.first);
  bind_rows(kernel, "result", result, first_row, columns.first);
  bind_matrices(kernel, call, sides, part);
  kernel.parameters.insert({{"m", slots.count},
                            {"n", columns.count},
                            {"k", terms.count},
                            {"a_has_tokens", sides.from_tokens()},
                            {"accumulate", result.accumulate || terms.first > 0}});

  if (!transposed && sides.tokens <= op::Gemv::kMostRows) {
    const int64_t teams = columns.count / sides.lanes();
    const int64_t team = team_size(slots.count * teams, sides.k / sides.lanes());
    kernel.shader = "expert_gemv";
    kernel.constants["COLUMNS"] = sides.lanes();
    kernel.parameters["team"] = team;
    kernel.workgroups = slots.count * ceil_div(teams * team, kGemvThreads);
  } else {
    const Tile tile = tile_for(sides.slots / sides.experts, sides.n);
    kernel.shader = "expert_matmul";
    kernel.constants.insert({{"TRANSPOSE_A", false}, {"TRANSPOSE_B", !transposed}});
    use_tile(kernel, tile);
    kernel.workgroups = (slots.count / tile.rows + part.experts.count) * ceil_div(columns.count, tile.columns);
  }
  return kernel;
}

void sum_slots(Lowering& out, const Instruction& call, const Sides& sides, const Run& slots, Slice products) {
  const int64_t vectors = sides.n / lanes_for(sides.n);
  for (const Run& tokens : runs(sides.tokens, {&sides.y})) {
    out.kernels.push_back({.shader = "sum_slots",
                           .constants = {{"VECTORIZED", lanes_for(sides.n) > 1}},
                           .buffers = {{"products", products},
                                       {"slots", tokens.of(call.inputs[op::Routes::kSlots])},
                                       {"y", tokens.of(sides.y)}},
                           .parameters = {{"first_slot", slots.first},
                                          {"count", slots.count},
                                          {"tokens", tokens.count},
                                          {"top_k", sides.top_k},
                                          {"vectors", vectors},
                                          {"accumulate", sides.y.accumulate || slots.first > 0}},
                           .workgroups = ceil_div(tokens.count * vectors, 256)});
  }
}

}  // namespace

void lower(Lowering& out, const op::ExpertMatmul& matmul, const Instruction& call) {
  const Sides sides(matmul, call, call.inputs[op::ExpertMatmul::kX], call.outputs[0]);
  const std::vector<MatrixRun> parts = matrix_runs(call.inputs[op::ExpertMatmul::kMatrices], sides.experts);
  const auto multiply_into = [&](const Run& slots, const Operand& result, int64_t first_row) {
    for (const Run& tokens : runs(sides.tokens, {sides.from_tokens() ? &sides.x : nullptr})) {
      for (const MatrixRun& part : parts) {
        out.kernels.push_back(product_kernel(call, sides, part, slots, tokens, result, first_row));
      }
    }
  };
  if (!sides.to_tokens()) {
    for (const Run& slots : sides.slot_runs(sides.slots)) multiply_into(slots, sides.y, slots.first);
    return;
  }
  // There are no float atomics, so the products wait in the scratch until each token collects its own.
  for (const Run& slots : sides.slot_runs(Limits{}.binding_bytes / (sides.n * kFloatBytes))) {
    const Slice products = out.scratch(slots.count * sides.n);
    multiply_into(slots, {{{DType::f32, {slots.count, sides.n}}, products.bytes, {products.address}}, true}, 0);
    sum_slots(out, call, sides, slots, products);
  }
}

void lower(Lowering& out, const op::ExpertMatricesGrad& grad, const Instruction& call) {
  using enum op::ExpertMatricesGrad::Input;
  const Sides sides(grad.matmul, call, call.inputs[kX], call.inputs[kDy]);
  const Operand& result = call.outputs[0];
  const Tile tile = tile_for(sides.n, sides.k);
  for (const Run& slots : sides.slot_runs(sides.slots)) {
    for (const Run& tokens :
         runs(sides.tokens, {sides.from_tokens() ? &sides.x : nullptr, sides.to_tokens() ? &sides.y : nullptr})) {
      for (const MatrixRun& part : matrix_runs(result, sides.experts)) {
        Kernel& kernel = out.kernels.emplace_back(grouped_kernel(call, sides, part, slots, tokens));
        kernel.shader = "expert_matrices_grad";
        bind_rows(kernel, "a", sides.y, sides.to_tokens() ? tokens.first : slots.first, part.rows.first);
        bind_rows(kernel, "b", sides.x, sides.from_tokens() ? tokens.first : slots.first);
        bind_rows(kernel, "result", result, part.first_row());
        kernel.constants.insert({{"TRANSPOSE_A", true}, {"TRANSPOSE_B", false}});
        kernel.parameters.insert({{"m", part.rows.count},
                                  {"n", sides.k},
                                  {"k", slots.count},
                                  {"a_has_tokens", sides.to_tokens()},
                                  {"b_has_tokens", sides.from_tokens()},
                                  {"accumulate", result.accumulate || slots.first > 0 || tokens.first > 0}});
        use_tile(kernel, tile);
        kernel.workgroups = part.experts.count * ceil_div(part.rows.count, tile.rows) * ceil_div(sides.k, tile.columns);
      }
    }
  }
}

}  // namespace whelp::webgpu
