#pragma once

#include "graph/graph.h"

// The functions that append the operations of graph/ops/neurons.h and graph/ops/low_bit.h.

namespace whelp {

/// With Result::matrix, `upcast` keeps the type of the sums.
Value head_matmul(Value a, Value b, const op::HeadMatmul& operation, bool upcast = false);

struct Rotated {
  Value keys;
  /// It carries no gradient.
  Value fired;
};
Rotated relu_rotate(Value u, Value positions, const op::ReluRotate& rotation, bool count_fired = false);
Value relu_gate(Value u, Value v, float dropout = 0);

Value linear_attention(Value keys, Value values, const op::LinearAttention& attention, Value positions = {},
                       Value state = {});
Value key_value_sums(Value keys, Value values, const op::KeyValueSums& sums);
Value forget_state(Value state, Value positions, int64_t length);

struct Codes {
  Value codes;
  Value scales;
};
Codes pack_state(Value values, int64_t block);
Value unpack_state(const Codes& packed, int64_t block, DType dtype = DType::f32);

/// Variables, all but the count. An f32 state has nothing else.
struct RecurrentState {
  Value state, scales, recent_keys, recent_values, recent_count;
};
Value recurrent_step(Value keys, Value values, const RecurrentState& state, const op::RecurrentStep& step);

Value neuron_dots(Value x, Value matrix, int heads, Value where = {});
Value neuron_sum(Value y, Value matrix);
/// The same on codes, with results in `dtype`.
Value neuron_dots(const Codes& x, const Codes& packed_matrix, const op::NeuronDots& dots, DType dtype,
                  Value where = {});
Value neuron_sum(const Codes& y, const Codes& packed_matrix, const op::NeuronSum& sum, DType dtype, int64_t width);

/// Without `scales`, each row gets its own.
Codes quantize(Value x, CodeRange range, Value scales = {});
Codes quantize_weights(Value weights, WeightFormat format, int64_t matrices);
Value dequantize(const Codes& x, int offset, DType dtype, int64_t columns);
Value unpack_codes(Value packed, int bits, int64_t columns);
/// For i32, the codes have no scales.
Value integer_matmul(const Codes& a, const Codes& b, const op::IntegerMatmul& operation, DType dtype,
                     bool a_is_per_head = false);

}  // namespace whelp
