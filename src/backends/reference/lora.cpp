#include "backends/reference/kernels.h"

namespace whelp::reference {
namespace {

/// Calls visit(a column of the result, its row of b, the first of its band's columns in low_rank).
template <typename Visitor>
void for_each_column(const op::LoraUp& up, int64_t rank, Visitor visit) {
  int64_t row_of_b = 0;
  int64_t first_low_rank = 0;
  for (const auto& [first_column, columns] : up.bands) {
    for (int64_t c = 0; c < columns; ++c) visit(first_column + c, row_of_b++, first_low_rank);
    first_low_rank += rank;
  }
}

}  // namespace

void run(const op::LoraUp& up, const Instruction& call) {
  const Array low_rank = load(call.inputs[op::LoraUp::kLowRank]);
  const Array b = load(call.inputs[op::LoraUp::kB]);
  Array y(call.outputs[0]);
  for_each_column(up, b.columns, [&](int64_t column, int64_t row_of_b, int64_t first_low_rank) {
    for (int64_t t = 0; t < y.rows; ++t) {
      for (int64_t r = 0; r < b.columns; ++r)
        y(t, column) += up.scale * low_rank(t, first_low_rank + r) * b(row_of_b, r);
    }
  });
  store(y, call.outputs[0]);
}

void run(const op::LoraUpGrad& grad, const Instruction& call) {
  using Op = op::LoraUpGrad;
  const Array low_rank = load(call.inputs[Op::kLowRank]);
  const Array b = load(call.inputs[Op::kB]);
  const Array dy = load(call.inputs[Op::kDy]);
  Array dlow_rank(low_rank.rows, low_rank.columns);
  Array db(b.rows, b.columns);
  for_each_column(grad.up, b.columns, [&](int64_t column, int64_t row_of_b, int64_t first_low_rank) {
    for (int64_t t = 0; t < dy.rows; ++t) {
      for (int64_t r = 0; r < b.columns; ++r) {
        dlow_rank(t, first_low_rank + r) += grad.up.scale * dy(t, column) * b(row_of_b, r);
        db(row_of_b, r) += grad.up.scale * dy(t, column) * low_rank(t, first_low_rank + r);
      }
    }
  });
  store(dlow_rank, call.outputs[Op::kDlowRank]);
  store(db, call.outputs[Op::kDb]);
}

}  // namespace whelp::reference
