#include "backends/cpu/runtime/kernels.h"
#include "device/formula_call.h"

namespace whelp::cpu {
namespace {

/// With a few dozen values, the tiles of a formula still fit the first cache.
constexpr int64_t kTile = 256;

/// Memory bounds a short formula, since each operand passes once, and the stores to its tiles bound a long one.
class TiledFormula {
 public:
  TiledFormula(const Formula& formula, const Instruction& plan, Machine machine, Scratch& scratch)
      : formula_(formula),
        call_(formula, plan),
        simd_(machine.simd),
        pieces_(machine.threads, call_.rows, call_.columns, kTile, std::ssize(formula.writes)),
        tiles_(scratch.reserve(pieces_.split.parts(), formula.values() * kTile)) {}

  void run(const Instruction& call) const {
    pieces_.split.run([&](int part, Range own) {
      float* tiles = tiles_.of(call, part);
      for (int value = formula_.first_constant(); const double constant : formula_.constants) {
        std::fill_n(tiles + value++ * kTile, kTile, static_cast<float>(constant));
      }
      for (int64_t index = own.begin; index < own.end; ++index) run(call, pieces_[index], tiles);
    });
  }

 private:
  void run(const Instruction& call, const Piece& piece, float* tiles) const {
    const int64_t count = piece.columns.size();
    const auto tile = [&](int value) { return tiles + value * kTile; };
    const auto start = [&](const FormulaCall::Access& access, const Operand& operand) {
      const int64_t element =
          access.first + piece.row * access.row_stride + (access.is_splat ? 0 : piece.columns.begin);
      return host_pointer(operand.address()) + element * size_of(access.dtype);
    };
    for (int value = 0; const FormulaCall::Access& read : call_.reads) {
      float* target = tile(value++);
      simd_->widen(read.dtype)(start(read, call.inputs[read.operand]), target, read.is_splat ? 1 : count);
      if (read.is_splat) std::fill_n(target + 1, count - 1, *target);
    }
    for (int value = formula_.first_step(); const auto& [function, arguments] : formula_.steps) {
      simd_->apply(function, tile(arguments.front()), tile(arguments[arguments.size() / 2]), tile(arguments.back()),
                   tile(value++), count);
    }
    for (size_t i = 0; const FormulaCall::Access& write : call_.writes) {
      simd_->narrow(write.dtype)(tile(formula_.writes[i++].value), 1, start(write, call.outputs[write.operand]), count);
    }
  }

  Formula formula_;
  FormulaCall call_;
  const Routines* simd_;
  RowPieces pieces_;
  Scratch::Arrays tiles_;
};

}  // namespace

Kernel prepare(const op::Elementwise& elementwise, const Instruction& plan, Machine machine) {
  Scratch scratch;
  std::vector<TiledFormula> formulas;
  formulas.reserve(elementwise.formulas.size());
  for (const Formula& formula : elementwise.formulas) formulas.emplace_back(formula, plan, machine, scratch);
  const auto run = [formulas](const Instruction& call) {
    for (const TiledFormula& formula : formulas) formula.run(call);
  };
  return {run, scratch.bytes()};
}

/// Bound by memory.
Kernel prepare(const op::RowReduce& reduce, const Instruction& plan, Machine machine) {
  const auto of_row = machine.simd->rows(plan.inputs[0].dtype).reduce;
  const Split split(machine.threads, plan.inputs[0].rows(), plan.inputs[0].columns());
  return {[=](const Instruction& call) {
    const Matrix x(call.inputs[0]);
    split.for_each(
        [&](int, int64_t r) { data<float>(call.outputs[0])[r] = of_row(x.at(r), reduce.is_max, x.columns()); });
  }};
}

}  // namespace whelp::cpu
