#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "core/dropout_mask.h"
#include "core/one_of.h"
#include "graph/ops/decoding.h"
#include "graph/ops/experts.h"
#include "graph/ops/fp8.h"
#include "graph/ops/low_bit.h"
#include "graph/ops/neurons.h"
#include "graph/ops/optimizer.h"
#include "graph/ops/primitives.h"
#include "graph/ops/projected.h"
#include "graph/ops/recurrent.h"
#include "graph/ops/reduction.h"
#include "graph/ops/rotary.h"
#include "graph/ops/schedule.h"
#include "graph/ops/stacked.h"
#include "graph/ops/traits.h"

// Every operation, as plain data: its attributes, and the order of its inputs and outputs. A `?` marks those that may
// be absent. Activations are matrices with a row for each token. In a graph of f64, what is f32 here is f64.
// graph/ops/ has the primitives, and the operations of optimizers, fp8, BDH, recurrent layers, experts, low bits,
// decoding, stacked matmuls, reductions and the schedule. Shape rules and gradient rules are in graph/rules/.

namespace whelp::op {

/// nothing → zeros
struct Zeros {
  static constexpr Traits kTraits{.name = "zeros"};
};

/// a, b → a + b
struct Add {
  static constexpr Traits kTraits{.name = "add", .reuses_input = 0};
};

/// x → the same elements in another float type or another shape; see also graph/passes/views.h
struct Cast {
  static constexpr Traits kTraits{.name = "cast"};
};

/// x → some of its elements in another order, with zeros between them. It takes any type, and has no gradient.
struct Rearrange {
  static constexpr Traits kTraits{.name = "rearrange"};
  /// Of the result. A step along it moves `stride` elements in x, and what lies past the first `taken` is 0.
  struct Axis {
    int64_t size = 1;
    int64_t stride = 0;
    int64_t taken = size;
  };
  /// Outermost first.
  std::array<Axis, 4> axes;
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

/// x [rows, columns] → f32 [columns]
struct SumRows {
  static constexpr Traits kTraits{.name = "sum_rows", .addable_outputs = 0b1};
};

/// a [m, k], b [k, n], bias? [n] → a · b + bias, in the inputs' type or f32. A transposed side is stored flipped.
struct Matmul {
  static constexpr Traits kTraits{.name = "matmul", .addable_outputs = 0b1};
  enum Input : uint8_t { kA, kB, kBias };
  bool transpose_a = false;
  bool transpose_b = false;
};

/// a [batch, m, k], b [batch, k, n], addend? [batch, m, n] → factor · a · b + addend_factor · addend, all of one type
struct BatchedMatmul {
  static constexpr Traits kTraits{.name = "batched_matmul"};
  enum Input : uint8_t { kA, kB, kAddend };
  Matmul layout;
  float factor = 1;
  float addend_factor = 1;
};

/// table [entries, width], ids i32 [tokens] → [tokens, width]. An id outside the table gives zeros.
///
/// A table of blocks gives its weights in any float type, and has no gradient.
struct Embedding {
  static constexpr Traits kTraits{.name = "embedding"};
};

/// dy, ids → dtable, in dy's type or f32. The result does not depend on the order of threads.
struct EmbeddingGrad {
  static constexpr Traits kTraits{.name = "embedding_grad", .addable_outputs = 0b1};
};

/// x, weight? f32, bias? f32 → y, statistics f32 [tokens, 2]: each row's mean and 1 / √(variance + ε)
struct LayerNorm {
  static constexpr Traits kTraits{.name = "layer_norm"};
  enum Input : uint8_t { kX, kWeight, kBias };
  enum Output : uint8_t { kY, kStatistics };
  float epsilon = 1e-5F;
  /// If not, the mean is taken as 0, which makes it RMSNorm.
  bool centered = true;
};

/// dy, x, weight?, statistics → dx, dweight? f32, dbias? f32
struct LayerNormGrad {
  static constexpr Traits kTraits{.name = "layer_norm_grad", .addable_outputs = 0b111};
  enum Input : uint8_t { kDy, kX, kWeight, kStatistics };
  enum Output : uint8_t { kDx, kDweight, kDbias };
  bool centered = true;
};

/// qkv [sequences · length, width + 2 · key width], positions? i32 [tokens], key? → y [tokens, width], log_sums f32
/// [sequences, heads, length]: the log of each softmax's denominator.
///
/// Causal, with scores divided by √(width / heads). A row of qkv is all heads' queries, then keys, then values;
/// `group` neighbouring heads share a head of keys and values, so the key width is width / group.
/// Token t of a sequence sees the keys from first_key to t. Dropout acts on the probabilities; its columns are the
/// keys' t.
struct Attention {
  static constexpr Traits kTraits{.name = "attention"};
  /// What every back end must take.
  static constexpr int kMaxHeadSize = 512;
  enum Input : uint8_t { kQkv, kPositions, kKey };
  enum Output : uint8_t { kY, kLogSums };
  int heads = 1;
  int64_t length = 1;
  DropoutSite dropout;
  int group = 1;
  /// A sliding window: the most keys that a token sees, its own among them.
  int32_t window = std::numeric_limits<int32_t>::max();

  /// Without positions, `position` is t. With them, documents that are packed into a sequence do not see each other.
  [[nodiscard]] constexpr int32_t first_key(int32_t t, int32_t position) const {
    return t - std::min(std::clamp(position, 0, t), window - 1);
  }
  [[nodiscard]] constexpr bool has_window() const { return window < length; }
};

/// Attention's inputs, y, log_sums, dy → dqkv
struct AttentionGrad {
  static constexpr Traits kTraits{.name = "attention_grad"};
  enum Input : uint8_t { kQkv, kPositions, kKey, kY, kLogSums, kDy };
  Attention attention;
};

/// logits [tokens, ≥ classes], targets i32 [tokens] → total f32 [1], losses f32 [tokens]
///
/// Columns from `classes` on are padding. A target outside [0, classes) is ignored: its loss and gradient are 0.
struct CrossEntropy {
  static constexpr Traits kTraits{.name = "cross_entropy"};
  enum Input : uint8_t { kLogits, kTargets };
  enum Output : uint8_t { kTotal, kLosses };
  int64_t classes = 0;
  /// If not 0, each logit x counts as soft_cap · tanh(x / soft_cap).
  float soft_cap = 0;

  bool operator==(const CrossEntropy&) const = default;
};

/// logits, targets, dtotal f32 [1] → dlogits, 0 in the padding
struct CrossEntropyGrad {
  static constexpr Traits kTraits{.name = "cross_entropy_grad", .reuses_input = 0};
  enum Input : uint8_t { kLogits, kTargets, kDtotal };
  CrossEntropy loss;
};

// Fused operations. Only the rules in graph/fusion/ make them, and only for a device that takes them. Each means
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
  bool centered = true;
};

/// Matmul's inputs → gelu(preactivation), preactivation? (the matmul itself)
struct MatmulGelu {
  static constexpr Traits kTraits{.name = "matmul_gelu"};
  enum Output : uint8_t { kY, kPreactivation };
  Matmul matmul;
};

/// a, b, x → dx = gelu_grad(a · b, x), sums? = sum_rows(dx)
struct MatmulGeluGrad {
  static constexpr Traits kTraits{.name = "matmul_gelu_grad", .addable_outputs = 0b10};
  enum Input : uint8_t { kA, kB, kX };
  enum Output : uint8_t { kDx, kSums };
  Matmul matmul;
};

/// AttentionGrad's inputs → dqkv, sums = sum_rows(dqkv)
struct AttentionGradWithSums {
  static constexpr Traits kTraits{.name = "attention_grad_with_sums", .addable_outputs = 0b10};
  enum Output : uint8_t { kDqkv, kSums };
  AttentionGrad grad;
};

/// CrossEntropyGrad's inputs → dlogits, then CrossEntropy's outputs
struct CrossEntropyWithGrad {
  static constexpr Traits kTraits{.name = "cross_entropy_with_grad", .reuses_input = 0};
  enum Input : uint8_t { kLogits, kTargets, kDtotal };
  enum Output : uint8_t { kDlogits, kTotal, kLosses };
  CrossEntropy loss;
};

/// Gemv's inputs, norm_weight?, norm_bias?, other? → finish(Gemv's result for norm(x))
struct FusedGemv {
  static constexpr Traits kTraits{.name = "fused_gemv"};
  enum Input : uint8_t { kNormWeight = Gemv::kBias + 1, kNormBias, kOther };
  /// Of the GEMV's result y: y, gelu(y), other + y, or silu_gate(other, y). `other` is like the result.
  enum class Finish : uint8_t { none, gelu, add, silu_gate };
  std::optional<LayerNorm> norm;
  Finish finish = Finish::none;
};

/// ToFp8's inputs, gelu_input? → its outputs for f(x), sums? = sum_rows(f(x))
struct MapToFp8 {
  static constexpr Traits kTraits{.name = "map_to_fp8", .addable_outputs = 0b100};
  enum Input : uint8_t { kX, kScaling, kGeluInput };
  enum Output : uint8_t { kCodes, kTransposed, kSums };
  /// f(x) is x, gelu(x), or gelu_grad(x, gelu_input).
  enum class Function : uint8_t { identity, gelu, gelu_grad };
  Function function = Function::identity;
};

/// Fp8Matmul's inputs, scaling, gelu_input? → MapToFp8's outputs for the matmul, preactivation?
///
/// The map is gelu_grad, from and to e5m2, if there is a gelu_input, and else gelu, from and to e4m3. The codes are
/// present. Only the gradient has sums, and only GELU a bias or the preactivation.
struct Fp8MatmulToFp8 {
  static constexpr Traits kTraits{.name = "fp8_matmul_to_fp8", .addable_outputs = 0b100};
  enum Input : uint8_t { kScaling = Fp8Matmul::kBScaling + 1, kGeluInput };
  enum Output : uint8_t { kCodes, kTransposed, kSums, kPreactivation };
  /// Tensor cores keep some 14 bits of an fp8 sum. Up to this length, they lose less than the rounding to bf16 does.
  static constexpr int64_t kMaxTerms = 1024;
};

/// ResidualNorm's inputs, scaling → its outputs without y, then ToFp8's for y. The codes are present.
struct ResidualNormToFp8 {
  static constexpr Traits kTraits{.name = "residual_norm_to_fp8", .reuses_input = 0};
  enum Input : uint8_t { kScaling = ResidualNorm::kKey + 1 };
  enum Output : uint8_t { kCodes = ResidualNorm::kStatistics + 1, kTransposed };
  ResidualNorm norm;
};

/// ResidualNormGrad's inputs, scaling → its outputs without dbranch, then ToFp8's for dropout(dx). The codes are
/// present.
struct ResidualNormGradToFp8 {
  static constexpr Traits kTraits{.name = "residual_norm_grad_to_fp8", .addable_outputs = 0b10111};
  enum Input : uint8_t { kScaling = ResidualNormGrad::kKey + 1 };
  enum Output : uint8_t { kCodes = ResidualNormGrad::kBranchSums + 1, kTransposed };
  ResidualNormGrad grad;
};

}  // namespace whelp::op

namespace whelp {

// clang-format off
using Operation = OneOf<
    op::Primitive, op::Split, op::Concat, op::RowReduce, op::Elementwise,

    op::Add, op::Dropout, op::Gelu, op::GeluGrad, op::SumRows, op::Matmul, op::BatchedMatmul,
    op::Embedding, op::EmbeddingGrad, op::LayerNorm, op::LayerNormGrad, op::Attention, op::AttentionGrad,
    op::CachedAttention, op::CrossEntropy, op::CrossEntropyGrad, op::Cast, op::Rearrange,
    op::Rotary, op::RotaryGrad, op::Zeros,

    op::SwiGlu, op::SwiGluGrad, op::QkRotary, op::QkRotaryGrad, op::LoraUp, op::LoraUpGrad,

    op::Convolution, op::ConvolutionGrad, op::CachedConvolution, op::DeltaRule, op::DeltaRuleGrad, op::CachedDeltaRule,
    op::GatedNorm, op::GatedNormGrad,

    op::Route, op::RouteGrad, op::ExpertMatmul, op::ExpertMatricesGrad, op::ExpertSwiGlu, op::ExpertSwiGluGrad,

    op::GradientClip, op::ScaleInPlace, op::UpdateLossScale, op::AdamW, op::Sgd, op::Adagrad, op::Lamb,
    op::MuonDirections, op::MuonStep,

    op::ToFp8, op::FromFp8, op::TransposeFp8, op::Fp8Matmul, op::AdvanceFp8Scalings,

    op::HeadMatmul, op::ReluRotate, op::ReluRotateGrad, op::ReluGate, op::ReluGateGrad, op::LinearAttention,
    op::LinearAttentionGrad, op::KeyValueSums, op::ForgetState, op::PackState, op::UnpackState, op::RecurrentStep,
    op::NeuronDots, op::NeuronSum,

    op::Quantize, op::QuantizeWeights, op::Dequantize, op::UnpackCodes, op::IntegerMatmul, op::DequantizeBlocks,
    op::QuantizedMatmul,

    op::Gemv, op::Sample, op::StartReduction, op::FinishReductions,

    op::NextStage, op::StartOffload, op::StartReload, op::AwaitCopies,

    op::ResidualNorm, op::ResidualNormGrad, op::MatmulGelu, op::MatmulGeluGrad, op::CrossEntropyWithGrad,
    op::FusedGemv, op::MapToFp8, op::ResidualNormToFp8, op::ResidualNormGradToFp8,

    op::Fp8MatmulToFp8, op::AttentionGradWithSums, op::ProjectedRotate, op::ProjectedGate, op::ProjectedGateGrad,
    op::ProjectedAttentionGrad, op::DequantizedMatmul,

    op::LoraSwiGlu, op::LoraSwiGluGrad, op::MatmulSwiGlu, op::MatmulSwiGluGrad, op::FusedExpertMatmul>;
// clang-format on

const op::Traits& traits(const Operation& operation);

}  // namespace whelp
