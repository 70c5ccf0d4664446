#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "whelp/error.h"

// What a Definition is written with. These functions compute nothing: they describe a model, from which whelp derives
// training, evaluation and decoding for any device and precision. A mistake throws an InputError that names its place.
//
// Layers that have the same scope share their parameters.

namespace whelp {
class Blueprint;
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
  Handle(std::shared_ptr<Blueprint> blueprint, int index) : blueprint_(std::move(blueprint)), index_(index) {}

  std::shared_ptr<Blueprint> blueprint_;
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

/// A row of numbers for each token. Only attention lets a token see another.
class [[nodiscard]] Value : Handle {
 public:
  [[nodiscard]] int64_t width() const;

 private:
  friend struct Access;
  explicit Value(const Handle& handle) : Handle(handle) {}
};

/// A learned row for each token of the vocabulary, or for each position.
class [[nodiscard]] Table : Handle {
  friend struct Access;
  explicit Table(const Handle& handle) : Handle(handle) {}
};

/// The end of a model. Only output_head gives it.
class [[nodiscard]] Logits : Handle {
  friend struct Access;
  explicit Logits(const Handle& handle) : Handle(handle) {}
};

/// The normal distribution that a parameter starts from.
struct Init {
  float mean = 0;
  float deviation = 0;
};

Table table(const Scope& scope, int64_t entries, int64_t width, float deviation = 0.02F);
/// Each token's row of a table of Sizes::vocabulary entries.
Value token_embedding(const Table& table);
/// The row for each token's place in its document, of a table of at least Sizes::context entries.
Value position_embedding(const Table& table);
/// x against each row of a table of Sizes::vocabulary entries, which may be the embedding's.
Logits output_head(const Value& x, const Table& table);

/// A learned vector, the same for every token: a gain or a bias.
Value parameter(const Scope& scope, int64_t width, const Init& init = {});

struct LinearOptions {
  bool bias = true;
  /// Of the first weights. The bias starts at 0.
  float deviation = 0.02F;
};
/// x · weight + bias. These are the matrices that Muon, fp8 and LoRA apply to.
Value linear(const Scope& scope, const Value& x, int64_t outputs, const LinearOptions& options = {});

Value layer_norm(const Scope& scope, const Value& x, float epsilon = 1e-5F);
Value rms_norm(const Scope& scope, const Value& x, float epsilon = 1e-5F);

struct AttentionOptions {
  int heads = 1;
  /// Heads of keys and values, which must divide `heads`; 0 means as many.
  int key_heads = 0;
  float dropout = 0;
  /// If not 0, queries and keys turn with their positions as in Llama, whose base is 10000.
  double rotary_base = 0;
};
/// Each token attends to itself and to those before it in its document. The result is as wide as the queries.
Value causal_attention(const Scope& scope, const Value& queries, const Value& keys, const Value& values,
                       const AttentionOptions& options);
/// Likewise, with the three side by side in one value. It takes no rotary_base.
Value causal_attention(const Scope& scope, const Value& qkv, const AttentionOptions& options);

/// With tanh, as in GPT-2.
Value gelu(const Value& x);
/// silu(gate) · up
Value silu_gate(const Value& gate, const Value& up);
/// Only training drops anything.
Value dropout(const Value& x, float rate);

/// Element by element, of equal shapes.
Value operator+(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator*(const Value& x, float factor);

/// Each token's numbers as rows of another width, so that a norm or a linear layer takes each head by itself.
/// Attention, dropout and the output head need them in one row again.
Value reshape(const Value& x, int64_t width);

/// The same value, such as a block's result, which the setting `recompute` keeps while it drops those in between.
Value landmark(const Value& x);

}  // namespace whelp::nn

#pragma GCC visibility pop
