#include <utility>

#include "graph/rules/rules.h"

namespace whelp {

Value matmul(Value a, Value b, const MatmulOptions& options) {
  constexpr op::Traits kTraits = op::Matmul::kTraits;
  require(is_float_matrix(a) && is_float_matrix(b) && a.dtype() == b.dtype(), kTraits, "two matrices of one float type",
          {a, b});
  require((options.transpose_a ? a.rows() : a.columns()) == (options.transpose_b ? b.columns() : b.rows()), kTraits,
          "equal inner sizes", {a, b});
  const int64_t m = options.transpose_a ? a.columns() : a.rows();
  const int64_t n = options.transpose_b ? b.rows() : b.columns();
  const DType dtype = options.upcast ? full_precision(a.dtype()) : a.dtype();
  require(absent_or(options.bias, {dtype, {n}}), kTraits, "a bias like one row of the result", {a, b, options.bias});
  return emit(op::Matmul{options.transpose_a, options.transpose_b}, {a, b, options.bias}, {dtype, {m, n}});
}

void gradient_rule(const op::Matmul& gemm, Backward& node) {
  using enum op::Matmul::Input;
  const Value a = node.input(kA);
  const Value b = node.input(kB);
  const Value dy = node.dy();
  const auto give = [&](int side, Value left, bool transpose_left, Value right, bool transpose_right) {
    if (!node.wants(side)) return;
    const bool widen = node.gradient_type(side).dtype != dy.dtype();
    node.give(side, matmul(left, right, {transpose_left, transpose_right, {}, widen}));
  };

  if (node.wants(kBias)) node.give(kBias, sum_rows(dy));
  // b, usually the weight, goes first: then a's memory is free sooner, and a's gradient is fresh for the next node.
  if (gemm.transpose_b) {
    give(kB, dy, true, a, gemm.transpose_a);
  } else {
    give(kB, a, !gemm.transpose_a, dy, false);
  }
  if (gemm.transpose_a) {
    give(kA, b, gemm.transpose_b, dy, true);
  } else {
    give(kA, dy, false, b, !gemm.transpose_b);
  }
}

Value batched_matmul(Value a, Value b, const op::BatchedMatmul& gemm, Value addend) {
  constexpr op::Traits kTraits = op::BatchedMatmul::kTraits;
  Shape left = a.type().shape;
  Shape right = b.type().shape;
  require(is_float(a.dtype()) && a.dtype() == b.dtype() && left.size() == 3 && right.size() == 3 && left[0] == right[0],
          kTraits, "two batches of as many matrices, of one float type", {a, b});
  if (gemm.layout.transpose_a) std::swap(left[1], left[2]);
  if (gemm.layout.transpose_b) std::swap(right[1], right[2]);
  require(left[2] == right[1], kTraits, "equal inner sizes", {a, b});
  const TensorType result{a.dtype(), {left[0], left[1], right[2]}};
  require(absent_or(addend, result), kTraits, "an addend like the result", {a, b, addend});
  return emit(gemm, {a, b, addend}, result);
}

}  // namespace whelp
