#include <algorithm>
#include <span>

#include "backends/cpu/runtime/kernels.h"
#include "device/formula_call.h"

namespace whelp::cpu {
namespace {

/// With a dozen values, the tiles of a formula still fit the first cache.
constexpr int64_t kTile = 512;

bool is_written(const Formula& formula, int value) {
  return std::ranges::count(formula.writes, value, &Formula::Write::value) > 0;
}

/// A result is stored unless the next step alone takes it, once, and as an argument that can come from registers.
std::vector<FormulaStep> steps_of(const Formula& formula) {
  std::vector<int> readers(formula.values());
  std::vector<FormulaStep> steps;
  for (int value = formula.first_step(); const auto& [function, arguments] : formula.steps) {
    FormulaStep& step = steps.emplace_back(FormulaStep{function, {}, value++});
    std::ranges::copy(arguments, step.arguments.begin());
    const std::span eligible = std::span(step.arguments).first(arguments.size() == 2 ? 2 : 1);
    const auto latest = std::ranges::find(eligible, step.result - 1);
    if (steps.size() > 1 && latest != eligible.end()) *latest = FormulaStep::kInRegisters;
    for (const int argument : std::span(step.arguments).first(arguments.size())) {
      if (argument != FormulaStep::kInRegisters) ++readers[argument];
    }
  }
  for (FormulaStep& step : steps) {
    if (readers[step.result] == 0 && !is_written(formula, step.result)) step.result = FormulaStep::kInRegisters;
  }
  return steps;
}

/// Memory bounds a short formula, since each operand passes once, and the stores to its tiles bound a long one.
class TiledFormula {
 public:
  TiledFormula(const Formula& formula, const Instruction& plan, Machine machine, Scratch& scratch)
      : formula_(formula),
        steps_(steps_of(formula)),
        call_(formula, plan),
        simd_(machine.simd),
        pieces_(machine.threads, call_.rows, call_.columns, kTile, std::ssize(formula.writes)),
        tiles_(scratch.reserve(pieces_.split.parts(), formula.values() * kTile)),
        places_(scratch.reserve<float*>(pieces_.split.parts(), formula.values())) {}

  void run(const Instruction& call) const {
    pieces_.split.run([&](int part, Range own) {
      float* tiles = tiles_.of(call, part);
      for (int value = formula_.first_constant(); const double constant : formula_.constants) {
        std::fill_n(tiles + value++ * kTile, kTile, static_cast<float>(constant));
      }
      for (int64_t index = own.begin; index < own.end; ++index) {
        run(call, pieces_[index], tiles, places_.of<float*>(call, part));
      }
    });
  }

 private:
  void run(const Instruction& call, const Piece& piece, float* tiles, float** places) const {
    const int64_t count = piece.columns.size();
    const auto start = [&](const FormulaCall::Access& access, const std::vector<Operand>& operands) {
      const int64_t element =
          access.first + piece.row * access.row_stride + (access.is_splat ? 0 : piece.columns.begin);
      return static_cast<void*>(host_pointer(operands[access.operand].address()) + element * size_of(access.dtype));
    };
    // Whole blocks of f32 need no tile.
    const auto is_direct = [&](const FormulaCall::Access& access) {
      return access.dtype == DType::f32 && !access.is_splat && count % kFormulaBlock == 0;
    };
    for (int value = 0; value < formula_.values(); ++value) places[value] = tiles + value * kTile;

    for (int value = 0; value < formula_.first_constant(); ++value) {
      const FormulaCall::Access& read = call_.reads[value];
      // What is only copied needs its tile, since another write may come first and overwrite it.
      if (is_direct(read) && !is_written(formula_, value)) {
        places[value] = static_cast<float*>(start(read, call.inputs));
        continue;
      }
      simd_->widen(read.dtype)(start(read, call.inputs), places[value], read.is_splat ? 1 : count);
      if (read.is_splat) std::fill_n(places[value] + 1, count - 1, *places[value]);
    }
    for (size_t i = 0; const FormulaCall::Access& write : call_.writes) {
      // Output 0 may lie over an input, which only the last step has finished with.
      const int value = formula_.writes[i++].value;
      const bool is_safe = write.operand != 0 || !call.inputs[0] || value == formula_.values() - 1;
      if (is_direct(write) && value >= formula_.first_step() && is_safe) {
        places[value] = static_cast<float*>(start(write, call.outputs));
      }
    }
    simd_->evaluate(steps_, places, round_up(count, kFormulaBlock));
    for (size_t i = 0; const FormulaCall::Access& write : call_.writes) {
      const float* result = places[formula_.writes[i++].value];
      if (void* target = start(write, call.outputs); target != result)
        simd_->narrow(write.dtype)(result, 1, target, count);
    }
  }

  Formula formula_;
  std::vector<FormulaStep> steps_;
  FormulaCall call_;
  const Routines* simd_;
  RowPieces pieces_;
  Scratch::Arrays tiles_;
  /// Where each value of the piece is.
  Scratch::Arrays places_;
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
