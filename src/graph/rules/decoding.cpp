#include "core/arithmetic.h"
#include "core/sampling.h"
#include "graph/rules/rules.h"

namespace whelp {

Value gemv(Value x, Value matrix, const GemvOptions& options) {
  constexpr op::Traits kTraits = op::Gemv::kTraits;
  const int64_t n = matrix.rows();
  const DType kept = is_blocks(matrix.dtype()) ? matrix.dtype() : x.dtype();
  const TensorType expected = options.scales ? TensorType{DType::i8, {n, packed_row_bytes(x.columns(), 8)}}
                                             : TensorType{kept, {n, x.columns()}};
  require(is_float_matrix(x) && is_variable(matrix) && matrix.type() == expected, kTraits,
          "a float matrix, and a variable with rows as long, of that type, of codes or of blocks", {x, matrix});
  require(absent_or(options.scales, {DType::f32, {n}}) && absent_or(options.bias, {x.dtype(), {n}}), kTraits,
          "a scale and a bias for each row of the matrix", {matrix, options.scales, options.bias});
  return emit(op::Gemv{}, {x, matrix, options.scales, options.bias},
              {options.upcast ? full_precision(x.dtype()) : x.dtype(), {x.rows(), n}});
}

Value sample(Value logits, Value settings, Value positions, Value seen, int64_t classes) {
  constexpr op::Traits kTraits = op::Sample::kTraits;
  const int64_t rows = logits.rows();
  require(is_float_matrix(logits) && logits.dtype() == full_precision(logits.dtype()) && classes > 0 &&
              classes <= logits.columns(),
          kTraits, "f32 logits for every class", {logits});
  require(settings.type() == TensorType{DType::i32, {rows, kSamplingWords}}, kTraits, "settings for each row",
          {logits, settings});
  require(is_variable(positions) && positions.type() == TensorType{DType::i32, {rows}} && is_variable(seen) &&
              seen.type() == TensorType{DType::i32, {rows, ceil_div(classes, 32)}},
          kTraits, "variables with a position for each row and a bit for each of its classes", {positions, seen});
  return emit(op::Sample{classes}, {logits, settings, positions, seen}, positions.type());
}

}  // namespace whelp
