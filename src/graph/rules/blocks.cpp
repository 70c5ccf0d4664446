#include "graph/rules/rules.h"

namespace whelp {

bool is_block_matrix(Value value) {
  return value && is_blocks(value.dtype()) && value.type().shape.size() == 2 && is_variable(value);
}

Value quantized_matmul(Value x, Value matrix, const op::QuantizedMatmul& matmul, Value bias, bool upcast) {
  constexpr op::Traits kTraits = op::QuantizedMatmul::kTraits;
  const int64_t k = matmul.transposed ? matrix.rows() : matrix.columns();
  const int64_t n = matmul.transposed ? matrix.columns() : matrix.rows();
  require(is_float_matrix(x) && is_block_matrix(matrix) && x.columns() == k, kTraits,
          "a float matrix, and a variable of blocks with an equal inner size", {x, matrix});
  const DType dtype = upcast ? full_precision(x.dtype()) : x.dtype();
  require(absent_or(bias, {dtype, {n}}) && !(bias && matmul.transposed), kTraits,
          "a bias like one row of the result, and none if it is transposed", {x, matrix, bias});
  return emit(matmul, {x, matrix, bias}, {dtype, {x.rows(), n}});
}

void gradient_rule(const op::QuantizedMatmul& matmul, Backward& node) {
  using enum op::QuantizedMatmul::Input;
  if (node.wants(kBias)) node.give(kBias, sum_rows(node.dy()));
  if (!node.wants(kX)) return;
  const Value dy = cast(node.dy(), node.input(kX).dtype());
  const bool widen = node.gradient_type(kX).dtype != dy.dtype();
  node.give(kX, quantized_matmul(dy, node.input(kMatrix), {.transposed = !matmul.transposed}, {}, widen));
}

Value dequantize_blocks(const std::vector<Value>& matrices, DType dtype) {
  const Value first = matrices.at(0);
  int64_t rows = 0;
  for (const Value matrix : matrices) {
    require((is_block_matrix(matrix) || is_float_matrix(matrix)) && matrix.columns() == first.columns() &&
                matrix.columns() % block_of(DType::q8_0) == 0 && is_float(dtype),
            op::DequantizeBlocks::kTraits, "matrices with equally long rows of whole blocks", {first, matrix});
    rows += matrix.rows();
  }
  const Value result = first.graph().declare({dtype, {rows, first.columns()}});
  first.graph().append(op::DequantizeBlocks{}, matrices, {result});
  return result;
}

Value embedding(Value table, Value ids, DType dtype) {
  require(is_block_matrix(table) && ids.type() == TensorType{DType::i32, {ids.columns()}} && is_float(dtype),
          op::Embedding::kTraits, "a variable of blocks and a vector of i32", {table, ids});
  return emit(op::Embedding{}, {table, ids}, {dtype, {ids.columns(), table.columns()}});
}

}  // namespace whelp
