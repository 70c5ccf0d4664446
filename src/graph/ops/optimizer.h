#pragma once

#include <cstdint>
#include <vector>

#include "graph/ops/traits.h"
#include "whelp/update_rules.h"

// What follows the backward pass. Each operation takes any number of tensors, in a fixed number of launches.

namespace whelp::op {

/// loss_scale? f32 [1], gradients… → factor [1], norm [1], found_inf f32 [1]
///
/// The gradients may be of any float types. `factor` and `norm` are f64 if one of them is, else f32. The gradients are
/// left as they are, and `factor` is what unscales and clips them: 1 / loss_scale, times max_norm / (norm + 1e-6) if
/// the norm is finite and above max_norm. `norm` is that of the unscaled gradients. `found_inf` is 1, and the norm
/// +inf, if an unscaled element is not finite in its own type or the sum of squares overflows the norm's type; else it
/// is 0.
struct GradientClip {
  static constexpr Traits kTraits{.name = "gradient_clip"};
  enum Input : uint8_t { kLossScale, kFirstGradient };
  enum Output : uint8_t { kFactor, kNorm, kFoundInf };
  double max_norm = 0;  // 0 turns clipping off
};

/// factor (as GradientClip gives it), variables… → nothing. Multiplies each in place.
struct ScaleInPlace {
  static constexpr Traits kTraits{.name = "scale_in_place", .mutates = true};
  enum Input : uint8_t { kFactor, kFirstTensor };
};

/// found_inf f32 [1], scale f32 [1], tracker i32 [1] → nothing
///
/// An overflow multiplies the scale by `backoff`, and `growth_interval` steps in a row without one double it. Either
/// sets the tracker, which counts those steps, to 0. The new scale is clamped to [lowest, highest].
struct UpdateLossScale {
  static constexpr Traits kTraits{.name = "update_loss_scale", .mutates = true};
  enum Input : uint8_t { kFoundInf, kScale, kTracker };
  int32_t growth_interval = 2000;
  float backoff = 0.5F;
  float lowest = 1;
  float highest = 0x1p24F;
};

/// The inputs of every optimizer: factor, found_inf, learning_rate (all f32 [1]), count? i32 [1], directions?, and then
/// for each tensor weight?, gradient?, m?, v? (all f32) and copy? (16 bits, of one type for all).
///
/// If found_inf is not 0, nothing changes. Else the count grows by 1 and becomes t; the rule updates weight, m and v
/// from g = factor · gradient, with lr = learning_rate · lr_factor and λ = weight_decay; and the new weight is rounded
/// into the copy.
struct Update {
  enum Input : uint8_t { kFactor, kFoundInf, kLearningRate, kCount, kDirections, kFirstTensor };
  enum TensorInput : uint8_t { kWeight, kGradient, kM, kV, kCopy, kInputsPerTensor };
  std::vector<float> weight_decay;  // for each tensor
  float lr_factor = 1;
};

struct AdamW : Update {
  static constexpr Traits kTraits{.name = "adamw", .mutates = true};
  AdamWRule rule;
};

/// It has no v, and an m only with momentum.
struct Sgd : Update {
  static constexpr Traits kTraits{.name = "sgd", .mutates = true};
  SgdRule rule;
};

/// It has no count and no m. Its v is the sum of squares.
struct Adagrad : Update {
  static constexpr Traits kTraits{.name = "adagrad", .mutates = true};
  AdagradRule rule;
};

/// Two passes: one for the moments and each tensor's two norms, and one for the weights.
struct Lamb : Update {
  static constexpr Traits kTraits{.name = "lamb", .mutates = true};
  static constexpr float kMaxTrust = 10;
  LambRule rule;
};

/// Of each tensor, gradient and m → directions [matrices, rows, columns], in f32 or bf16
///
/// The tensors hold those matrices end to end, one or more each. m ← μm + (1 − μ)g. A direction is m, or with Nesterov
/// μm + (1 − μ)g, divided by its matrix's Frobenius norm or by kEpsilon if that is more. With found_inf it is 0.
struct MuonDirections : Update {
  static constexpr Traits kTraits{.name = "muon_directions", .mutates = true};
  static constexpr float kEpsilon = 1e-7F;
  double momentum = 0.95;
  bool nesterov = true;
};

/// directions, and of each tensor weight and copy? → nothing: p ← p(1 − lr·λ) − lr · gain · direction
struct MuonStep : Update {
  static constexpr Traits kTraits{.name = "muon_step", .mutates = true};
  float gain = 1;
};

}  // namespace whelp::op
