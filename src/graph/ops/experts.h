#pragma once

#include <cstdint>

#include "graph/ops/traits.h"

// A mixture of experts. Each token chooses `top_k` experts, and each of those choices gets a *slot*: a row in the
// tensors that the experts work on. Slots are sorted by expert, and within an expert by token. There are always
// tokens · top_k of them, so no token is dropped, every shape is fixed, and the host never learns who chose what.
//
// A layer is Route, an ExpertMatmul from tokens, ExpertSwiGlu, and an ExpertMatmul to tokens. The router's weights
// scale the activation and not the experts' results, so nothing as wide as a token is ever kept for each slot.

namespace whelp::op {

/// logits [tokens, experts] of any float type → weights f32 [tokens, top_k], probabilities f32 [tokens, experts],
/// picks? f32 [tokens, experts], chosen i32 [tokens, top_k], and the three tensors of Routes
///
/// The probabilities are the softmax of the logits. `chosen` are the experts with the largest logits, largest first;
/// of equal ones the lower expert wins, and a NaN counts as -∞, so they are always distinct. The weights are their
/// probabilities. For the balancing loss, `picks` is 1 where an expert is chosen and 0 elsewhere.
struct Route {
  /// Only the weights and the probabilities have gradients.
  static constexpr Traits kTraits{.name = "route", .gradient_outputs = true};
  enum Output : uint8_t { kWeights, kProbabilities, kPicks, kChosen, kOffsets, kChoices, kSlots };
  /// What every back end must take.
  static constexpr int kMostExperts = 512;
  static constexpr int kMostChosen = 32;
  int top_k = 1;
  /// Divides a token's weights by their sum.
  bool normalizes = false;
};

/// probabilities, chosen, dweights? f32, dprobabilities? f32 → dlogits, in the logits' type
struct RouteGrad {
  static constexpr Traits kTraits{.name = "route_grad"};
  enum Input : uint8_t { kProbabilities, kChosen, kDweights, kDprobabilities };
  Route route;
};

/// The first three inputs of all that follow, in i32. Choice j of token t has the number t · top_k + j.
/// - offsets [experts + 1]: expert e has the slots from offsets[e] up to offsets[e + 1]
/// - choices [tokens · top_k]: the choice in each slot
/// - slots [tokens, top_k]: the slot of each choice
struct Routes {
  enum Input : uint8_t { kOffsets, kChoices, kSlots, kInputs };
};

/// Which side of the experts' matrices has a row for each token, if any. The other has one for each slot.
enum class TokenSide : uint8_t { none, input, output };

/// Routes, x [slots or tokens, k], matrices [experts · n, k], scales? → [slots or tokens, n], in x's type
///
/// A grouped matmul: each slot gets factor · its row of x · (its expert's n rows of the matrices)ᵀ. From tokens, a slot
/// reads its token's row. To tokens, a token gets the sum over its slots, which may be rounded before they are summed.
/// With scales, f32 [experts · n], the matrices are codes as in Gemv; then it is not transposed, and has no gradient.
/// The same holds for matrices of blocks.
struct ExpertMatmul {
  static constexpr Traits kTraits{.name = "expert_matmul", .addable_outputs = 0b1};
  enum Input : uint8_t { kX = Routes::kInputs, kMatrices, kScales };
  TokenSide tokens = TokenSide::none;
  /// The matrices are [experts · k, n], and each is used as it lies. That gives x's gradient.
  bool transposed = false;
  float factor = 1;
  /// With blocks; see QuantizedMatmul::may_round.
  bool may_round = false;
};

/// Routes, x, dy of an ExpertMatmul that is not transposed → dmatrices f32 [experts · n, k]
///
/// An expert that nobody chose gets zeros.
struct ExpertMatricesGrad {
  static constexpr Traits kTraits{.name = "expert_matrices_grad", .addable_outputs = 0b1};
  enum Input : uint8_t { kX = Routes::kInputs, kDy };
  ExpertMatmul matmul;
};

/// Routes, gate_up [slots, 2 n], Route's weights → [slots, n]: SwiGlu of each slot, times the weight of its choice
struct ExpertSwiGlu {
  static constexpr Traits kTraits{.name = "expert_swiglu"};
  enum Input : uint8_t { kGateUp = Routes::kInputs, kWeights };
};

/// ExpertSwiGlu's inputs, dy → dgate_up, dweights f32
struct ExpertSwiGluGrad {
  enum Input : uint8_t { kGateUp = Routes::kInputs, kWeights, kDy };
  enum Output : uint8_t { kDgateUp, kDweights };
  static constexpr Traits kTraits{.name = "expert_swiglu_grad", .reuses_input = kGateUp};
};

// Fused.

/// ExpertMatmul's inputs, low_rank? [slots, rank], thin_matrices?, weights?, gate_up? → y, second?
///
/// The product is the ExpertMatmul, plus that of low_rank and the thin matrices with the same `transposed` and the
/// same side for its result: LoRA's term, as more steps along k. The first has a factor of 1.
struct FusedExpertMatmul {
  enum Input : uint8_t { kLowRank = ExpertMatmul::kScales + 1, kThinMatrices, kWeights, kGateUp };
  enum Output : uint8_t { kY, kSecond };
  static constexpr Traits kTraits{.name = "fused_expert_matmul", .reuses_input = kGateUp, .addable_outputs = 0b1};
  /// The outputs are the product; its ExpertSwiGlu and the product?; or ExpertSwiGluGrad's, with the product as dy.
  /// Only the first may be added to.
  enum class Finish : uint8_t { none, swiglu, swiglu_grad };
  ExpertMatmul matmul;
  float thin_factor = 1;
  Finish finish = Finish::none;
};

}  // namespace whelp::op
