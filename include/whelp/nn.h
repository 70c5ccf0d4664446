#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "whelp/error.h"

// What every model is written with, built in or a Definition. These functions compute nothing: they record a model,
// from which whelp derives training, evaluation and decoding for any device and precision. A mistake throws an
// InputError that names its place.
//
// Layers that have the same scope share their parameters.

namespace whelp {
class LayerGraph;
}  // namespace whelp

#pragma GCC visibility push(default)

namespace whelp::nn {

struct Access;

/// The data's vocabulary, and the run's settings of the same names. A model's folder keeps them.
struct Sizes {
  int64_t vocabulary = 0;
  int64_t context = 0;
  int layers = 0;
  int heads = 0;
  /// The hidden size.
  int64_t width = 0;
  float dropout = 0;
};

/// What the four handles below have in common: each is cheap to copy, and serves only within the call of
/// Definition::logits that it comes from.
class Handle {
 public:
  // It has no moves, which would leave an empty one behind.
  Handle(const Handle&) = default;
  Handle& operator=(const Handle&) = default;
  ~Handle() = default;

 private:
  friend struct Access;
  Handle(std::shared_ptr<LayerGraph> layers, int index) : layers_(std::move(layers)), index_(index) {}

  std::shared_ptr<LayerGraph> layers_;
  int index_;
};

/// A place in the model's tree of names, as in `root / "blocks" / 3 / "mlp"`, whose weight is "blocks.3.mlp.weight".
class Scope : Handle {
 public:
  /// Letters, digits, `_`, `-` and `.`.
  Scope operator/(std::string_view part) const;
  Scope operator/(int64_t index) const;

 private:
  friend struct Access;
  explicit Scope(const Handle& handle) : Handle(handle) {}
};

/// A row of numbers for each token. Only attention, the convolution and the delta rule let a token see another.
class [[nodiscard]] Value : Handle {
 public:
  [[nodiscard]] int64_t width() const;

 private:
  friend struct Access;
  explicit Value(const Handle& handle) : Handle(handle) {}
};

/// An embedding table: a learned row for each token of the vocabulary, or for each position.
class [[nodiscard]] Table : Handle {
  friend struct Access;
  explicit Table(const Handle& handle) : Handle(handle) {}
};

/// The end of a model. Only output_head gives it.
class [[nodiscard]] Logits : Handle {
  friend struct Access;
  explicit Logits(const Handle& handle) : Handle(handle) {}
};

// Layers.

Table table(const Scope& scope, int64_t entries, int64_t width, float deviation = 0.02F);
/// Each token's row of a table of Sizes::vocabulary entries.
Value token_embedding(const Table& table);
/// The row for each token's place in its document, of a table of at least Sizes::context entries.
Value position_embedding(const Table& table);
/// x against each row of a table of Sizes::vocabulary entries, which may be the embedding's. With a `soft_cap` other
/// than 0, a logit z becomes soft_cap · tanh(z / soft_cap).
Logits output_head(const Value& x, const Table& table, float soft_cap = 0);

/// The normal distribution that a parameter starts from.
struct Init {
  float mean = 0;
  float deviation = 0;
};
/// A learned vector, the same for every token: a gain or a bias.
Value parameter(const Scope& scope, int64_t width, const Init& init = {});

struct LinearOptions {
  bool bias = true;
  /// The standard deviation of the first weights. The bias starts at 0.
  float deviation = 0.02F;
  /// The weight is [outputs, inputs], as in torch.nn.Linear, and not [inputs, outputs], as in GPT-2.
  bool transposed = false;
};
/// x · weight + bias. These are the matrices that Muon, fp8 and LoRA apply to.
Value linear(const Scope& scope, const Value& x, int64_t outputs, const LinearOptions& options = {});

struct Projection {
  std::string name;
  int64_t outputs = 0;
};
struct StackedLinearOptions {
  bool bias = true;
  float deviation = 0.02F;
};
/// The results of several transposed linear layers side by side, as for q, k and v, or gate and up. Each has the scope
/// `scope / name`. A device that gains by it runs them as one matmul.
Value stacked_linear(const Scope& scope, const Value& x, const std::vector<Projection>& projections,
                     const StackedLinearOptions& options = {});

struct ExpertOptions {
  int experts = 8;
  /// The experts that each token uses.
  int top_k = 2;
  /// Of one expert.
  int64_t intermediate_size = 0;
  /// A token's weights are divided by their sum.
  bool normalize = true;
  float deviation = 0.02F;
};
/// Sparse SwiGLU MLPs. The router `scope / "gate"` gives each token a softmax over the experts, and the result is the
/// sum of the likeliest ones' results, weighted by it. No token is dropped. Training reports the load-balancing loss.
Value mixture_of_experts(const Scope& scope, const Value& x, const ExpertOptions& options);

Value layer_norm(const Scope& scope, const Value& x, float epsilon = 1e-5F, bool bias = true);
/// It scales by offset + weight, which starts at 1. Gemma's offset is 1.
Value rms_norm(const Scope& scope, const Value& x, float epsilon = 1e-5F, float offset = 0);
/// These two have no parameters.
Value layer_norm(const Value& x, float epsilon = 1e-5F);
Value rms_norm(const Value& x, float epsilon = 1e-5F);
/// silu(gate) · the rms_norm of each head of x. The heads share its weight.
Value gated_rms_norm(const Scope& scope, const Value& x, const Value& gate, int heads, float epsilon = 1e-5F);

struct AttentionOptions {
  int heads = 1;
  /// KV heads, which must divide `heads`; 0 means as many.
  int key_heads = 0;
  float dropout = 0;
  /// If not 0, queries and keys get rotary position embeddings (RoPE) as in Llama, whose base is 10000.
  double rotary_base = 0;
  /// In place of a base: the radians for each position, for each of a head's pairs.
  std::vector<double> rotary_frequencies;
  /// If not 0, a sliding window: the most tokens that one sees, itself among them.
  int window = 0;
  /// Each head's queries and keys get an RMSNorm before they are rotated: `scope / "q_norm"` and `scope / "k_norm"`.
  bool qk_norm = false;
  float qk_norm_epsilon = 1e-5F;
  /// As rms_norm's offset.
  float qk_norm_offset = 0;
  /// If not 0, it multiplies the scores in place of 1 / sqrt(a head's size).
  double scale = 0;
  /// If not 0, only so many of a head's first columns rotate, and the base or the frequencies are for their pairs.
  int64_t rotary_size = 0;
  /// Multiplies the rotated columns of both queries and keys, as YaRN and LongRoPE do.
  double rotary_scale = 1;
  /// The context that the next two count from.
  int64_t original_context = 0;
  /// LongRoPE: the frequencies for every token of a text that is longer than that.
  std::vector<double> long_frequencies;
  /// As in Llama 4: the rotated columns of queries are multiplied by 1 + this · ln(1 + ⌊position / original_context⌋).
  double query_growth = 0;
};
/// Each token attends to itself and to those before it in its document. The result is as wide as the queries.
Value causal_attention(const Scope& scope, const Value& queries, const Value& keys, const Value& values,
                       const AttentionOptions& options);
/// Likewise, with the three side by side in one value, which is faster.
Value causal_attention(const Scope& scope, const Value& qkv, const AttentionOptions& options);

struct ConvolutionOptions {
  /// The tokens that one sees, itself among them: from 2 to 4.
  int taps = 4;
  bool bias = false;
  /// The result goes through SiLU.
  bool silu = false;
};
/// A depthwise convolution over each token and those before it in its document. The weight is [width, 1, taps], as in
/// torch.nn.Conv1d.
Value causal_convolution(const Scope& scope, const Value& x, const ConvolutionOptions& options = {});

struct DeltaRuleOptions {
  /// The heads of queries and keys, which must divide those of values; 0 means as many.
  int key_heads = 0;
  /// Of such a head; 0 means as large as a head of values. Neither may be above 128.
  int64_t key_size = 0;
};
/// Gated DeltaNet's linear attention (Yang et al., 2024), over queries, keys and values that lie side by side. `a` and
/// `b` have a column for each head of values. At each token a head's state is multiplied by
/// exp(−exp(A_log) · softplus(a + dt_bias)), and then what it holds for the key moves towards the value by sigmoid(b).
/// A_log and dt_bias are the layer's parameters. Queries and keys are normalized. The result is as wide as the values.
Value gated_delta_rule(const Scope& scope, const Value& qkv, const Value& a, const Value& b,
                       const DeltaRuleOptions& options = {});

/// Only training drops anything.
Value dropout(const Value& x, float rate);

// Functions of each element. Their operands have equal shapes or are broadcast: a number, a parameter as wide as a row,
// or a value with one number for each row, such as row_mean gives.

/// A value or a number.
struct Operand {
  Operand(const Value& given) : value(given) {}
  Operand(double given) : number(given) {}

  std::optional<Value> value;
  double number = 0;
};

struct FunctionInfo {
  std::string name;
  std::string help;
  /// The names of its operands.
  std::vector<std::string> operands;
  /// If present, the last operand is a number that may be left out.
  std::optional<double> last_default;
};
/// The primitives, and the activations under their own names and those of Hugging Face's hidden_act.
std::vector<FunctionInfo> elementwise_functions();
/// One of those, of at least one value. A chain of them becomes one kernel.
Value elementwise(std::string_view function, const std::vector<Operand>& operands);

/// An activation by its name, such as "relu2" or "silu".
Value activation(std::string_view name, const Value& x);
/// activation(gate) · up, where a row is the gate and then up: SwiGLU with "silu", GeGLU with "gelu".
Value gated_activation(std::string_view name, const Value& gate_up);
/// The activation "gelu_tanh", as in GPT-2.
Value gelu(const Value& x);
/// silu(gate) · up
Value silu_gate(const Value& gate, const Value& up);

Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
Value operator/(const Operand& a, const Operand& b);
Value operator-(const Value& x);

// Functions of each row.

/// These three give a width of 1.
Value row_sum(const Value& x);
Value row_mean(const Value& x);
Value row_max(const Value& x);
Value softmax(const Value& x);

/// The columns in runs of these widths, which add up to x's.
std::vector<Value> split(const Value& x, const std::vector<int64_t>& widths);
Value slice(const Value& x, int64_t first, int64_t width);
/// Side by side.
Value concat(const std::vector<Value>& parts);
/// Each token's numbers as rows of another width, so that a norm or a linear layer takes each head by itself.
/// Attention, dropout and the output head need them in one row again.
Value reshape(const Value& x, int64_t width);

// Marks, which give the same value.

/// For a block's result, which gradient checkpointing keeps while it drops the values in between.
Value checkpoint(const Value& x);
/// The same as checkpoint.
inline Value landmark(const Value& x) { return checkpoint(x); }
/// Lets a Model give it out as an activation with the scope's name, as it does the result of every layer.
Value named(const Scope& scope, const Value& x);

}  // namespace whelp::nn

#pragma GCC visibility pop
