#pragma once

#include <cstdint>
#include <string_view>
#include <variant>
#include <vector>

#include "core/dropout_mask.h"

// Every operation, as plain data: its attributes, and the order of its inputs and outputs. A `?` marks those that may
// be absent. Activations are matrices with a row for each token. "wide" is f32, or f64 in a graph of f64.
// Shape rules and gradient rules are in graph/ops/.

namespace whelp::op {

/// What the passes need to know of an operation.
struct Traits {
  std::string_view name;
  /// The first output may be written over this input, when nothing reads it later.
  int reuses_input = -1;
  /// A bit for each output that kernels can add to instead of writing.
  unsigned addable_outputs = 0;
  /// It changes variables among its inputs, so it is never dropped, moved or run twice.
  bool mutates = false;
};

/// a, b → a + b
struct Add {
  static constexpr Traits kTraits{.name = "add", .reuses_input = 0};
};

/// x, key → x with each element dropped or scaled. It is its own gradient.
struct Dropout {
  static constexpr Traits kTraits{.name = "dropout", .reuses_input = 0};
  DropoutSite site;
};

/// x → GELU(x), in the tanh form
struct Gelu {
  static constexpr Traits kTraits{.name = "gelu", .reuses_input = 0};
};

/// dy, x → dx
struct GeluGrad {
  static constexpr Traits kTraits{.name = "gelu_grad", .reuses_input = 0};
};

/// x [rows, columns] → wide [columns]
struct SumRows {
  static constexpr Traits kTraits{.name = "sum_rows", .addable_outputs = 0b1};
};

/// a [m, k], b [k, n], bias? [n] → a · b + bias, in the inputs' type or wide. A transposed side is stored flipped.
struct Matmul {
  static constexpr Traits kTraits{.name = "matmul", .addable_outputs = 0b1};
  enum Input : uint8_t { kA, kB, kBias };
  bool transpose_a = false;
  bool transpose_b = false;
};

/// table [entries, width], ids i32 [tokens] → [tokens, width]. An id outside the table gives zeros.
struct Embedding {
  static constexpr Traits kTraits{.name = "embedding"};
};

/// dy, ids → dtable, in dy's type or wide. The result does not depend on the order of threads.
struct EmbeddingGrad {
  static constexpr Traits kTraits{.name = "embedding_grad", .addable_outputs = 0b1};
};

/// x, weight? wide, bias? wide → y, statistics wide [tokens, 2]: each row's mean and 1 / √(variance + ε)
struct LayerNorm {
  static constexpr Traits kTraits{.name = "layer_norm"};
  enum Input : uint8_t { kX, kWeight, kBias };
  enum Output : uint8_t { kY, kStatistics };
  float epsilon = 1e-5F;
};

/// dy, x, weight?, statistics → dx, dweight? wide, dbias? wide
struct LayerNormGrad {
  static constexpr Traits kTraits{.name = "layer_norm_grad", .addable_outputs = 0b111};
  enum Input : uint8_t { kDy, kX, kWeight, kStatistics };
  enum Output : uint8_t { kDx, kDweight, kDbias };
};

/// qkv [sequences · length, 3 · width], positions? i32 [tokens], key? → y [tokens, width], log_sums wide
/// [sequences, heads, length]: the log of each softmax's denominator.
///
/// Causal, with scores divided by √(width / heads). A row of qkv is all heads' queries, then keys, then values.
/// Token t of a sequence sees keys 0 … t, or with positions t − clamp(positions[t], 0, t) … t, so that documents packed
/// into one sequence do not see each other. Dropout acts on the probabilities; its columns are the keys' t.
struct Attention {
  static constexpr Traits kTraits{.name = "attention"};
  enum Input : uint8_t { kQkv, kPositions, kKey };
  enum Output : uint8_t { kY, kLogSums };
  int heads = 1;
  int64_t length = 1;
  DropoutSite dropout;
};

/// Attention's inputs, y, log_sums, dy → dqkv
struct AttentionGrad {
  static constexpr Traits kTraits{.name = "attention_grad"};
  enum Input : uint8_t { kQkv, kPositions, kKey, kY, kLogSums, kDy };
  Attention attention;
};

/// qkv [sequences · length, 3 · width], positions i32 [tokens], slots i32 [sequences], cache [slot count, capacity,
/// 2 · width] → y [tokens, width]
///
/// First every token's keys and values go to cache[its sequence's slot][its position]; then each token attends to rows
/// 0 … position there. A token whose position or slot is outside the cache is padding: it stores nothing, and its y is
/// 0.
struct CachedAttention {
  static constexpr Traits kTraits{.name = "cached_attention", .mutates = true};
  enum Input : uint8_t { kQkv, kPositions, kSlots, kCache };
  int heads = 1;
};

/// logits [tokens, ≥ classes], targets i32 [tokens] → total wide [1], losses wide [tokens]
///
/// Columns from `classes` on are padding. A target outside [0, classes) is ignored: its loss and gradient are 0.
struct CrossEntropy {
  static constexpr Traits kTraits{.name = "cross_entropy"};
  enum Input : uint8_t { kLogits, kTargets };
  enum Output : uint8_t { kTotal, kLosses };
  int64_t classes = 0;
};

/// logits, targets, dtotal wide [1] → dlogits, 0 in the padding
struct CrossEntropyGrad {
  static constexpr Traits kTraits{.name = "cross_entropy_grad", .reuses_input = 0};
  enum Input : uint8_t { kLogits, kTargets, kDtotal };
  int64_t classes = 0;
};

/// f32 gradients… → f32 [3], a ClipVerdict. The gradients are left as they are: the optimizer applies the factor.
struct GradientClip {
  static constexpr Traits kTraits{.name = "gradient_clip"};
  float max_norm = 0;  // 0 turns clipping off
};

struct ClipVerdict {
  float factor;     // max_norm / (norm + 1e-6) if the norm is finite and above max_norm, else 1
  float norm;       // over all the tensors; +inf when found_inf
  float found_inf;  // 1 if an element is not finite or the sum of squares overflows f32, else 0
};

/// verdict, rate f32 [1], count i32 [1], then for each tensor: weight, gradient, m, v (all f32), copy? → nothing
///
/// Unless the verdict found an infinity, it adds 1 to the count, updates weight, m and v from factor · gradient, and
/// rounds the new weight into the copy.
struct AdamW {
  static constexpr Traits kTraits{.name = "adamw", .mutates = true};
  enum Input : uint8_t { kVerdict, kRate, kCount, kFirstTensor };
  enum TensorInput : uint8_t { kWeight, kGradient, kM, kV, kCopy, kInputsPerTensor };
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  std::vector<float> weight_decay;  // for each tensor
};

// Fused operations. Only the rules in graph/fusion.cpp make them, and only for a device that takes them. Each means
// exactly the operations that it replaces.

/// branch, residual, weight?, bias?, key? → sum = residual + dropout(branch), then LayerNorm's outputs for the sum
struct ResidualNorm {
  static constexpr Traits kTraits{.name = "residual_norm", .reuses_input = 0};
  enum Input : uint8_t { kBranch, kResidual, kWeight, kBias, kKey };
  enum Output : uint8_t { kSum, kY, kStatistics };
  LayerNorm norm;
  DropoutSite dropout;
};

/// LayerNormGrad's inputs, key? → its outputs, dbranch? = dropout(dx), branch_sums = sum_rows(dbranch, or else dx)
///
/// Where dx is added to, dbranch and branch_sums come from the total.
struct ResidualNormGrad {
  static constexpr Traits kTraits{.name = "residual_norm_grad", .addable_outputs = 0b10111};
  enum Input : uint8_t { kDy, kX, kWeight, kStatistics, kKey };
  enum Output : uint8_t { kDx, kDweight, kDbias, kDbranch, kBranchSums };
  DropoutSite dropout;
};

/// Matmul's inputs → gelu(product), product?
struct MatmulGelu {
  static constexpr Traits kTraits{.name = "matmul_gelu"};
  enum Output : uint8_t { kY, kProduct };
  Matmul matmul;
};

/// a, b, x → dx = gelu_grad(a · b, x), sums? = sum_rows(dx)
struct MatmulGeluGrad {
  static constexpr Traits kTraits{.name = "matmul_gelu_grad", .addable_outputs = 0b10};
  enum Input : uint8_t { kA, kB, kX };
  enum Output : uint8_t { kDx, kSums };
  Matmul matmul;
};

/// CrossEntropyGrad's inputs → dlogits, then CrossEntropy's outputs
struct CrossEntropyWithGrad {
  static constexpr Traits kTraits{.name = "cross_entropy_with_grad", .reuses_input = 0};
  enum Input : uint8_t { kLogits, kTargets, kDtotal };
  enum Output : uint8_t { kDlogits, kTotal, kLosses };
  int64_t classes = 0;
};

}  // namespace whelp::op

namespace whelp {

using Operation =
    std::variant<op::Add, op::Dropout, op::Gelu, op::GeluGrad, op::SumRows, op::Matmul, op::Embedding,
                 op::EmbeddingGrad, op::LayerNorm, op::LayerNormGrad, op::Attention, op::AttentionGrad,
                 op::CachedAttention, op::CrossEntropy, op::CrossEntropyGrad, op::GradientClip, op::AdamW,
                 op::ResidualNorm, op::ResidualNormGrad, op::MatmulGelu, op::MatmulGeluGrad, op::CrossEntropyWithGrad>;

inline const op::Traits& traits(const Operation& operation) {
  return std::visit([](const auto& kind) -> const op::Traits& { return kind.kTraits; }, operation);
}

}  // namespace whelp
