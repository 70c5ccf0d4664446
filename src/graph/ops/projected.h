#pragma once

#include "graph/ops/low_bit.h"
#include "graph/ops/neurons.h"

// BDH's operations on neurons, fused with the matmuls that give their inputs. Those that need the excitation u
// compute it anew, so that it is never stored. All are in bf16, and rows of their tensors are whole 16-byte chunks for
// each head.

namespace whelp::op {

/// Four inputs that stand for a neuron tensor: x ([tokens, D] or head vectors), a neuron matrix, x_scales?,
/// matrix_scales?. With scales, which are one for each row of x and one for each head, it is a signed IntegerMatmul.
struct Projection {
  enum Input : uint8_t { kX, kMatrix, kXScales, kMatrixScales, kInputs };
};

/// u as a Projection, positions → ReluRotate's outputs, active? i32: a bit for each neuron of each token
///
/// How `active` is laid out is between a back end and its own ProjectedAttentionGrad.
struct ProjectedRotate {
  static constexpr Traits kTraits{.name = "projected_rotate"};
  enum Input : uint8_t { kPositions = Projection::kInputs };
  enum Output : uint8_t { kActive = ReluRotate::kFired + 1 };
  /// In `active`, a head's neurons are padded to a multiple of this.
  static constexpr int64_t kActiveRun = 128;
  ReluRotate rotation;
};

/// u and v as Projections of one type, key? → ReluGate's y
struct ProjectedGate {
  static constexpr Traits kTraits{.name = "projected_gate"};
  enum Input : uint8_t { kV = Projection::kInputs, kKey = 2 * Projection::kInputs };
  ReluGate gate;
  int heads = 1;
};

/// u as a Projection, gradient [tokens, D], decoder, y → ReluGateGrad's outputs for dy = gradient · decoderᵀ
struct ProjectedGateGrad {
  enum Input : uint8_t { kGradient = Projection::kInputs, kDecoder, kY };
  static constexpr Traits kTraits{.name = "projected_gate_grad", .reuses_input = kY};
  ReluGateGrad grad;
  int heads = 1;
};

/// LinearAttentionGrad's inputs without a state, ProjectedRotate's active and positions → ReluRotateGrad's du, dvalues
struct ProjectedAttentionGrad {
  static constexpr Traits kTraits{.name = "projected_attention_grad", .addable_outputs = 0b1};
  enum Input : uint8_t { kActive = LinearAttentionGrad::kDo + 1, kRotatedPositions };
  LinearAttentionGrad grad;
  ReluRotate rotation;
};

/// codes [tokens, m], scales [tokens], b [tokens, n] → dequantize(codes)ᵀ · b in f32: a low-bit matrix's gradient
struct DequantizedMatmul {
  static constexpr Traits kTraits{.name = "dequantized_matmul", .addable_outputs = 0b1};
  enum Input : uint8_t { kCodes, kScales, kB };
  Dequantize dequantize;
};

}  // namespace whelp::op
