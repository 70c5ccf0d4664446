#include "graph/neuron_functions.h"
#include "graph/rules/rules.h"

namespace whelp {
namespace {

TensorType codes_type(int64_t rows, int64_t columns) { return {DType::i8, {rows, packed_row_bytes(columns, 8)}}; }

bool are_codes(Value codes) { return codes.type() == codes_type(codes.rows(), codes.columns()); }

/// Whether `scales` can be shared out among so many rows or heads.
bool are_scales(Value scales, int64_t count) {
  return scales && scales.type() == TensorType{DType::f32, {scales.columns()}} && count % scales.columns() == 0;
}

bool are_scaled_codes(const Codes& x) { return are_codes(x.codes) && are_scales(x.scales, x.codes.rows()); }

bool is_packed(Value matrix, int bits, int64_t columns) {
  return (bits == 1 || bits == 2 || bits == 8) &&
         matrix.type() == TensorType{DType::i8, {matrix.rows(), packed_row_bytes(columns, bits)}};
}

}  // namespace

Codes quantize(Value x, CodeRange range, Value scales) {
  require(is_float_matrix(x) && range.qmax > 0 && range.qmax <= (range.positive_only ? 255 : 127) &&
              (!scales || are_scales(scales, x.rows())),
          op::Quantize::kTraits, "a float matrix, f32 scales for its rows, and codes that fit 8 bits", {x, scales});
  Graph& graph = x.graph();
  const Codes result{graph.declare(codes_type(x.rows(), x.columns())),
                     scales ? scales : graph.declare({DType::f32, {x.rows()}})};
  graph.append(op::Quantize{range}, {x, scales}, {result.codes, scales ? Value{} : result.scales});
  return result;
}

Codes quantize_weights(Value weights, WeightFormat format, int64_t matrices) {
  require(is_float_matrix(weights) && weights.dtype() == full_precision(weights.dtype()) &&
              format != WeightFormat::floats && matrices > 0 && weights.rows() % matrices == 0,
          op::QuantizeWeights::kTraits, "a whole number of f32 matrices, and a low-bit format", {weights});
  Graph& graph = weights.graph();
  const Codes result{graph.declare(codes_type(weights.rows(), weights.columns())),
                     graph.declare({DType::f32, {matrices}})};
  graph.append(op::QuantizeWeights{format}, {weights}, {result.codes, result.scales});
  return result;
}

Value dequantize(const Codes& x, int offset, DType dtype, int64_t columns) {
  require(are_scaled_codes(x) && x.codes.columns() == packed_row_bytes(columns, 8) && is_float(dtype),
          op::Dequantize::kTraits, "rows of codes, and f32 scales for them", {x.codes, x.scales});
  return emit(op::Dequantize{offset}, {x.codes, x.scales}, {dtype, {x.codes.rows(), columns}});
}

Value unpack_codes(Value packed, int bits, int64_t columns) {
  require(is_packed(packed, bits, columns), op::UnpackCodes::kTraits, "rows of codes in 1, 2 or 8 bits", {packed});
  return bits == 8 ? packed : emit(op::UnpackCodes{bits, columns}, {packed}, codes_type(packed.rows(), columns));
}

Value integer_matmul(const Codes& a, const Codes& b, const op::IntegerMatmul& operation, DType dtype,
                     bool a_is_per_head) {
  constexpr op::Traits kTraits = op::IntegerMatmul::kTraits;
  const int64_t rows_per_token = a_is_per_head ? operation.heads : 1;
  require(are_codes(a.codes) && are_codes(b.codes) && a.codes.columns() == b.codes.columns() && operation.heads > 0 &&
              a.codes.rows() % rows_per_token == 0 && b.codes.rows() % operation.heads == 0,
          kTraits, "rows of codes of one length, for whole heads", {a.codes, b.codes});
  if (dtype == DType::i32) {
    require(!a.scales && !b.scales && a.codes.columns() <= op::IntegerMatmul::kExactTerms, kTraits,
            "no scales, and sums that cannot overflow, to give i32", {a.codes, a.scales, b.scales});
  } else {
    require(is_float(dtype) && are_scaled_codes(a) && are_scales(b.scales, operation.heads), kTraits,
            "f32 scales for a's rows and for b's heads", {a.scales, b.scales});
  }
  return emit(operation, {a.codes, b.codes, a.scales, b.scales},
              {dtype, {a.codes.rows() / rows_per_token, b.codes.rows()}});
}

Value neuron_dots(const Codes& x, const Codes& packed_matrix, const op::NeuronDots& dots, DType dtype, Value where) {
  const auto& [matrix, scales] = packed_matrix;
  const int64_t rows = x.codes.rows();
  const TensorType result{dtype, {where ? where.rows() : rows, matrix.rows()}};
  require(are_scaled_codes(x) && is_packed(matrix, dots.bits, x.codes.columns()) && dots.heads > 0 &&
              matrix.rows() % dots.heads == 0 && are_scales(scales, dots.heads) && absent_or(where, result) &&
              (rows == result.rows() || rows == result.rows() * dots.heads) &&
              x.codes.columns() <= op::IntegerMatmul::kExactTerms,
          op::NeuronDots::kTraits, "codes for each token or head, and a packed neuron matrix",
          {x.codes, matrix, where});
  return emit(dots, {x.codes, matrix, x.scales, scales, where}, result);
}

Value neuron_sum(const Codes& y, const Codes& packed_matrix, const op::NeuronSum& sum, DType dtype, int64_t width) {
  const auto& [matrix, scale] = packed_matrix;
  require(are_scaled_codes(y) && is_packed(matrix, sum.bits, width) && are_scales(scale, 1) &&
              y.codes.columns() == packed_row_bytes(matrix.rows(), 8),
          op::NeuronSum::kTraits, "a code for each neuron, and a packed neuron matrix", {y.codes, matrix});
  return emit(sum, {y.codes, matrix, y.scales, scale}, {dtype, {y.codes.rows(), width}});
}

}  // namespace whelp
