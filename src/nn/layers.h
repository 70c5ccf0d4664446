#pragma once

#include <optional>
#include <vector>

#include "graph/functions.h"
#include "nn/scope.h"

// Operations together with their parameters, which are named as Hugging Face names them.

namespace whelp {

struct LinearForm {
  bool bias = true;
  HiddenLayout layout = HiddenLayout::inputs_by_outputs;
};
/// x · weight + bias
Value linear(const Scope& scope, Value x, int64_t outputs, float deviation, LinearForm form = {});

struct RotaryHeads {
  int heads = 1;
  int key_heads = 1;
  /// See op::Rotary.
  std::vector<double> frequencies;
  /// With it, each head's queries and keys get an RMSNorm: `q_norm` and `k_norm`.
  std::optional<float> norm_epsilon;
};
/// `q_proj`, `k_proj` and `v_proj` of x, rotated, as causal_attention takes them.
Value rotary_qkv(const Scope& scope, Value x, const RotaryHeads& heads, float deviation, bool bias);

/// silu_gate of `gate_proj` and `up_proj` of x
Value swiglu(const Scope& scope, Value x, int64_t outputs, float deviation, bool bias);

Value layer_norm(const Scope& scope, Value x, float epsilon);
/// Each of a row's equal `parts` by itself, with one weight for all.
Value rms_norm(const Scope& scope, Value x, float epsilon, int parts = 1);

/// The same row for each token.
Value learned_vector(const Scope& scope, int64_t width, Parameter::Init init);

/// A table for `embedding` and `output_head`. Rows of zeros pad it to a size that suits tensor cores.
Value embedding_table(const Scope& scope, int64_t entries, int64_t width, float deviation);
/// Likewise, but files hold it as [width, entries], under the scope's own name.
Value transposed_table(const Scope& scope, int64_t entries, int64_t width, float deviation);

/// Logits against each row of a table, padding included, for the tokens that the pass predicts.
Value output_head(const Scope& scope, Value x, Value table);

struct CausalAttentionOptions {
  int heads = 1;
  float dropout = 0;
  /// Heads for each head of keys and values.
  int group = 1;
};
/// Attends within the sequence or, when the pass has a cache, to all that came before.
Value causal_attention(const Scope& scope, Value qkv, const CausalAttentionOptions& options);

}  // namespace whelp
