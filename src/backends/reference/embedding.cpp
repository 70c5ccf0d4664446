#include "backends/reference/kernels.h"

namespace whelp::reference {

void run(const op::Embedding&, const Instruction& call) {
  const Array table = load(call.inputs[0]);
  const Array ids = load(call.inputs[1]);
  Array y(call.outputs[0]);
  for (int64_t token = 0; token < y.rows; ++token) {
    const auto id = static_cast<int64_t>(ids[token]);
    if (id < 0 || id >= table.rows) continue;
    for (int64_t c = 0; c < y.columns; ++c) y(token, c) = table(id, c);
  }
  store(y, call.outputs[0]);
}

void run(const op::EmbeddingGrad&, const Instruction& call) {
  const Array dy = load(call.inputs[0]);
  const Array ids = load(call.inputs[1]);
  Array dtable(call.outputs[0]);
  for (int64_t token = 0; token < dy.rows; ++token) {
    const auto id = static_cast<int64_t>(ids[token]);
    if (id < 0 || id >= dtable.rows) continue;
    for (int64_t c = 0; c < dy.columns; ++c) dtable(id, c) += dy(token, c);
  }
  store(dtable, call.outputs[0]);
}

}  // namespace whelp::reference
