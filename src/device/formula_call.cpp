#include "device/formula_call.h"

#include <algorithm>

namespace whelp {

FormulaCall::FormulaCall(const Formula& formula, const Instruction& call)
    : rows(call.outputs[0].rows()), columns(formula.columns) {
  const auto access = [&](const Formula::Window& window, const std::vector<Operand>& operands) {
    const Operand& operand = operands[window.operand];
    is_flat = is_flat && operand.rows() == rows && operand.columns() == columns;
    return Access{window.operand, operand.dtype, window.first_column, operand.rows() < rows ? 0 : operand.columns(),
                  operand.columns() < columns};
  };
  for (const Formula::Window& read : formula.reads) reads.push_back(access(read, call.inputs));
  for (const Formula::Write& write : formula.writes) writes.push_back(access(write, call.outputs));
  if (!is_flat) return;
  columns *= rows;
  rows = 1;
}

bool FormulaCall::moves_in_vectors_of(int64_t elements) const {
  const auto is_aligned = [&](const Access& access) {
    return is_flat || access.is_splat || (access.first % elements == 0 && access.row_stride % elements == 0);
  };
  return columns % elements == 0 && std::ranges::all_of(reads, is_aligned) && std::ranges::all_of(writes, is_aligned);
}

}  // namespace whelp
