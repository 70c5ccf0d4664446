#include <ranges>

#include "backends/reference/kernels.h"

namespace whelp::reference {

void run(const op::Cast&, const Instruction& call) { store(load(call.inputs[0]), call.outputs[0]); }

void run(const op::Rearrange& rearrange, const Instruction& call) {
  const Array x = load(call.inputs[0]);
  Array y(call.outputs[0]);
  for (int64_t i = 0; i < y.size(); ++i) {
    int64_t rest = i;
    int64_t source = 0;
    bool is_taken = true;
    for (const auto& [size, stride, taken] : std::views::reverse(rearrange.axes)) {
      source += rest % size * stride;
      is_taken = is_taken && rest % size < taken;
      rest /= size;
    }
    y[i] = is_taken ? x[source] : 0;
  }
  store(y, call.outputs[0]);
}

}  // namespace whelp::reference
