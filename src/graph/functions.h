#pragma once

#include <span>

#include "graph/primitives.h"

// The functions that build a graph. Each checks its arguments' types and appends one operation of graph/ops.h.

namespace whelp {

Value zeros(Graph& graph, const TensorType& type);
/// As sum + term, but the node that computes the term adds it to the sum in place, whatever the device fuses.
Value accumulate_into(Value sum, Value term);
/// The identity, if x has that type.
Value cast(Value x, DType dtype);
/// It usually costs no copy; see graph/passes/views.h.
Value reshape(Value x, const Shape& shape);
Value rearrange(Value x, const std::vector<op::Rearrange::Axis>& axes, const Shape& shape);
Value gelu(Value x);
/// The identity, unless the graph has dropout enabled and the rate is positive.
Value dropout(Value x, float rate);
Value sum_rows(Value x);

struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Value bias;
  /// Keeps the result in the type of its sums.
  bool upcast = false;
};
Value matmul(Value a, Value b, const MatmulOptions& options = {});

struct GemvOptions {
  Value scales;
  Value bias;
  bool upcast = false;
};
Value gemv(Value x, Value matrix, const GemvOptions& options = {});

/// These three take blocks.
Value quantized_matmul(Value x, Value matrix, const op::QuantizedMatmul& matmul = {}, Value bias = {},
                       bool upcast = false);
Value dequantize_blocks(const std::vector<Value>& matrices, DType dtype);
Value embedding(Value table, Value ids, DType dtype);

Value batched_matmul(Value a, Value b, const op::BatchedMatmul& gemm = {}, Value addend = {});

Value embedding(Value table, Value ids);

Value layer_norm(Value x, Value weight, Value bias, float epsilon = 1e-5F);
Value rms_norm(Value x, Value weight, float epsilon = 1e-5F);

Value rotary(const op::Rotary& rope, Value queries, Value keys, Value values, Value positions, Value lengths = {});

/// These three are in graph/ops/stacked.h.
Value swiglu(Value gate_up, op::SwiGlu glu = {});
Value qk_rotary(const op::QkRotary& rotary, Value qkv, Value positions, Value query_weight = {}, Value key_weight = {},
                Value lengths = {});
Value lora_up(const op::LoraUp& up, Value low_rank, Value b, int64_t columns);

struct AttentionOptions {
  int heads = 1;
  int64_t length = 1;
  float dropout = 0;
  /// Give them only where a sequence may hold several documents: without them attention can be faster.
  Value positions;
  int group = 1;
  int32_t window = op::Attention{}.window;
};
Value attention(Value qkv, const AttentionOptions& options);
Value cached_attention(const op::CachedAttention& attention, Value qkv, Value positions, Value tables, Value pool);

/// These are in graph/ops/recurrent.h. With a pool they are the cached forms, which need positions.
struct StateSlots {
  Value slots;
  Value pool;
};
Value convolution(const op::Convolution& convolution, Value x, Value weight, Value bias, Value positions,
                  const StateSlots& cache = {});
Value delta_rule(const op::DeltaRule& rule, Value qkv, Value log_decay, Value beta, Value positions,
                 const StateSlots& cache = {});
Value gated_norm(Value x, Value gate, Value weight, float epsilon);

struct Loss {
  Value total;
  /// It carries no gradient.
  Value per_token;
};
Loss cross_entropy(Value logits, Value targets, int64_t classes, float soft_cap = 0);

Value sample(Value logits, Value settings, Value positions, Value seen, int64_t classes);

struct Clipping {
  Value factor, norm, found_inf;
};
/// Without gradients, it needs a loss scale.
Clipping gradient_clip(std::span<const Value> gradients, double max_norm, Value loss_scale = {});
void scale_in_place(Value factor, std::span<const Value> variables);
void update_loss_scale(const op::UpdateLossScale& policy, Value found_inf, Value scale, Value tracker);

/// The inputs of op::Update.
struct UpdateInputs {
  struct Tensor {
    Value weight, gradient, m, v, copy;
  };

  Clipping clipping;
  Value learning_rate;
  Value count;
  std::vector<Tensor> tensors;
};
void update(const op::AdamW& adamw, const UpdateInputs& inputs);
void update(const op::Sgd& sgd, const UpdateInputs& inputs);
void update(const op::Adagrad& adagrad, const UpdateInputs& inputs);
void update(const op::Lamb& lamb, const UpdateInputs& inputs);
/// These two each take what they need of `inputs`.
Value muon_directions(const op::MuonDirections& muon, const UpdateInputs& inputs, DType dtype, int64_t matrix_rows);
void muon_step(const op::MuonStep& muon, const UpdateInputs& inputs, Value directions);

/// Marks a value, such as a block's output, that recomputation keeps.
Value checkpoint(Value x);

}  // namespace whelp
