#pragma once

#include <cstdint>

#include "core/dropout_mask.h"
#include "graph/ops/traits.h"

// The operations of BDH. With H heads of N neurons and a hidden size of D:
//
//     a neuron tensor   [tokens, H · N]
//     head vectors      [tokens · H, D], a token's heads one after another
//     a neuron matrix   [H · N, D], a row for each neuron
//     a state           [sequences · H · N, D]

namespace whelp::op {

/// For each head, the matmul of two of head vectors, a neuron matrix and a neuron tensor, which gives the third.
struct HeadMatmul {
  static constexpr Traits kTraits{.name = "head_matmul", .addable_outputs = 0b1};
  enum class Result : uint8_t {
    neurons,  // vectors, matrix → a neuron tensor
    vectors,  // neuron tensor, matrix → head vectors
    matrix,   // neuron tensor, vectors → a neuron matrix, summed over the tokens, in the inputs' type or f32
  };
  int heads = 1;
  Result result = Result::neurons;
};

/// u (a neuron tensor), positions i32 [tokens] → relu(u) rotated, fired? f32 [tokens, 1]: the share of u above 0
///
/// A head's pair (2j, 2j + 1) rotates by position · base^(−2j / N) radians: see core/rotation.h. A token whose position
/// is negative is padding, and gives zeros.
struct ReluRotate {
  static constexpr Traits kTraits{.name = "relu_rotate"};
  enum Input : uint8_t { kU, kPositions };
  enum Output : uint8_t { kKeys, kFired };
  int heads = 1;
  double base = 65536;
};

/// dkeys, u, positions → du
struct ReluRotateGrad {
  static constexpr Traits kTraits{.name = "relu_rotate_grad", .reuses_input = 0, .addable_outputs = 0b1};
  enum Input : uint8_t { kDkeys, kU, kPositions };
  ReluRotate rotation;
};

/// v, u, key? → y = dropout(relu(u) · relu(v)), with the mask of core/paired_mask.h
struct ReluGate {
  static constexpr Traits kTraits{.name = "relu_gate", .reuses_input = 0};
  enum Input : uint8_t { kV, kU, kKey };
  DropoutSite dropout;
};

/// dy, u, y → du, dv. It needs neither v nor the mask: where y > 0, du = dy · y / u and dv = dy · u · dropout_scale,
/// and elsewhere both are 0.
struct ReluGateGrad {
  static constexpr Traits kTraits{.name = "relu_gate_grad", .reuses_input = 0};
  enum Input : uint8_t { kDy, kU, kY };
  enum Output : uint8_t { kDu, kDv };
  float dropout_scale = 1;
};

/// keys q (a neuron tensor), values x [tokens, D], positions? i32 [tokens], state? ρ → o (head vectors), scores
/// [sequences · H · length, length], all of one type, which is never f16
///
/// For each sequence and head, o_t = Σ (q_t · q_s) x_s + q_t ρ over s < t, or with positions over
/// t − clamp(positions[t], 0, t) ≤ s < t. What `scores` holds is between a back end and its own LinearAttentionGrad.
struct LinearAttention {
  static constexpr Traits kTraits{.name = "linear_attention"};
  enum Input : uint8_t { kKeys, kValues, kPositions, kState };
  enum Output : uint8_t { kO, kScores };
  int heads = 1;
  int64_t length = 1;
};

/// LinearAttention's inputs, scores, do → dkeys, dvalues. The state gets no gradient.
struct LinearAttentionGrad {
  static constexpr Traits kTraits{.name = "linear_attention_grad"};
  enum Input : uint8_t { kKeys, kValues, kPositions, kState, kScores, kDo };
  enum Output : uint8_t { kDkeys, kDvalues };
  LinearAttention attention;
};

/// keys, values → an f32 state: Qᵀ X for each sequence and head
struct KeyValueSums {
  static constexpr Traits kTraits{.name = "key_value_sums", .addable_outputs = 0b1};
  int heads = 1;
  int64_t length = 1;
};

/// an f32 state, positions i32 [sequences · length] → the same, with zeros for each sequence whose first position is 0
struct ForgetState {
  static constexpr Traits kTraits{.name = "forget_state", .reuses_input = 0};
  int64_t length = 1;
};

/// f32 values → codes i8 of the same shape, scales f32 [⌈elements / block⌉]
///
/// Blocks run over the elements in order, and the last may be short. In f32: scale = max(max|value| / 127, 1e-8), and
/// code = value / scale, with halves rounded away from zero.
struct PackState {
  static constexpr Traits kTraits{.name = "pack_state"};
  enum Output : uint8_t { kCodes, kScales };
  int64_t block = 32;
};

/// codes, scales → f32 values
struct UnpackState {
  static constexpr Traits kTraits{.name = "unpack_state"};
  int64_t block = 32;
};

/// One token of each sequence: keys q, values x, state, and for a packed state its scales, recent_keys
/// [sequences · window, H · N], recent_values [sequences · window, D], recent_count i32 [sequences] → o (head vectors)
///
/// It reads only the rows of the state whose key is not 0. With an f32 state, o = q ρ and then ρ ← ρ + qᵀ x. A packed
/// one stays as it is: o = q ρ + Σ (q · q_s) x_s over the sequence's first recent_count recent rows, and then q and x
/// become the next of those. A count outside [0, window) is taken as the nearest one inside.
struct RecurrentStep {
  static constexpr Traits kTraits{.name = "recurrent_step", .mutates = true};
  enum Input : uint8_t { kKeys, kValues, kState, kScales, kRecentKeys, kRecentValues, kRecentCount };
  int heads = 1;
  int64_t block = 32;
};

/// x [tokens, D] or, with `where`, head vectors; a neuron matrix, x_scales?, matrix_scales?, where? → a neuron tensor:
/// each neuron's row · its head's x. Where `where` is not above 0 it is 0, and the row is not read. For a few tokens.
///
/// With scales, x is Quantize's signed codes and the matrix is packed in `bits`, with one scale or one for each head;
/// see graph/ops/low_bit.h.
struct NeuronDots {
  static constexpr Traits kTraits{.name = "neuron_dots"};
  enum Input : uint8_t { kX, kMatrix, kXScales, kMatrixScales, kWhere };
  int heads = 1;
  int bits = 0;
};

/// y (a neuron tensor), a neuron matrix, y_scales?, matrix_scale? f32 [1] → y · matrix [tokens, D]. Rows whose y is 0
/// are not read. For a few tokens. Scales are as for NeuronDots, and y's codes are stored less `offset`.
struct NeuronSum {
  static constexpr Traits kTraits{.name = "neuron_sum"};
  enum Input : uint8_t { kY, kMatrix, kYScales, kMatrixScale };
  int bits = 0;
  int offset = 0;
};

}  // namespace whelp::op
