#pragma once

#include <algorithm>
#include <cstdint>

#include "graph/ops/traits.h"

// The layers that remember a fixed amount, however long the text: a short convolution, and Gated DeltaNet's delta rule.
//
// As in Attention, the rows are sequences of `length` tokens, and positions say where packed documents start. Without
// them, token t of a sequence has position t.
//
// The cached forms are for decoding. They take positions, slots i32 [sequences, 2], and a variable: the pool, with a
// row for each slot. A sequence reads its first slot, unless it starts at position 0, and writes its second, which is
// mostly the same and which no other sequence reads or writes. Its positions are consecutive, and any after those are
// negative: padding, which gives 0. A sequence that is all padding, as is one with a slot outside the pool, writes
// nothing.

namespace whelp::op {

/// What a sequence does in a cached form.
struct SlotUse {
  constexpr SlotUse(const int32_t* positions, const int32_t* slots, int64_t sequence, int64_t length, int64_t pool_rows)
      : read(slots[2 * sequence]), written(slots[2 * sequence + 1]), continues(positions[sequence * length] > 0) {
    if (read < 0 || read >= pool_rows || written < 0 || written >= pool_rows) return;
    for (int64_t end = length; tokens < end;) {
      const int64_t middle = (tokens + end) / 2;
      if (positions[sequence * length + middle] < 0) {
        end = middle;
      } else {
        tokens = middle + 1;
      }
    }
  }

  int64_t read;
  int64_t written;
  /// If not, it starts from zeros.
  bool continues;
  /// Those before the padding.
  int64_t tokens = 0;
};

/// x [tokens, channels], weight f32 [channels, taps], bias? f32 [channels], positions? i32 [tokens] → y like x
///
/// y[t] = bias + Σ weight[taps - 1 - back] · x[t - back], for each channel alone and `back` from 0 to `reach`. The
/// weight may also be [channels, 1, taps].
struct Convolution {
  static constexpr Traits kTraits{.name = "convolution"};
  /// Kernels keep as many rows in registers.
  static constexpr int kMaxTaps = 4;
  enum Input : uint8_t { kX, kWeight, kBias, kPositions };
  /// At least 2.
  int taps = kMaxTaps;
  int64_t length = 1;
  /// y then goes through SiLU.
  bool silu = false;

  /// How many earlier tokens token t sees.
  [[nodiscard]] constexpr int32_t reach(int32_t t, int32_t position) const {
    return std::min(std::clamp(position, 0, t), taps - 1);
  }
};

/// Convolution's inputs, dy → dx, dweight? f32, dbias? f32
struct ConvolutionGrad {
  static constexpr Traits kTraits{.name = "convolution_grad", .addable_outputs = 0b110};
  enum Input : uint8_t { kX, kWeight, kBias, kPositions, kDy };
  enum Output : uint8_t { kDx, kDweight, kDbias };
  Convolution convolution;
};

/// Convolution's inputs, slots, pool [slots, (taps - 1) · channels] in x's type → y
///
/// A slot holds the last rows of x, oldest first, and zeros for those before position 0.
struct CachedConvolution {
  static constexpr Traits kTraits{.name = "cached_convolution", .mutates = true};
  enum Input : uint8_t { kX, kWeight, kBias, kPositions, kSlots, kPool };
  Convolution convolution;
};

/// qkv [tokens, 2 · key width + value width], log_decay and beta f32 [tokens, value heads], positions? i32 [tokens] →
/// y [tokens, value width]
///
/// A row of qkv is all heads' queries, then keys, then values; `group` neighbouring value heads share a head of queries
/// and keys. Each head's q and k are first divided by √(Σ x² + kEpsilon), and q also by √(key size). Then, with a state
/// S [key size, value size] for each value head that is 0 where a document starts, each token does
///
///     S ← exp(log_decay) · S        S ← S + k · beta · (v - Sᵀ k)ᵀ        y = Sᵀ q
///
/// No log_decay is above 0.
struct DeltaRule {
  static constexpr Traits kTraits{.name = "delta_rule"};
  /// Of keys and of values: what every back end must take.
  static constexpr int kMaxHeadSize = 128;
  static constexpr float kEpsilon = 1e-6F;
  enum Input : uint8_t { kQkv, kLogDecay, kBeta, kPositions };
  int key_heads = 1;
  int value_heads = 1;
  int key_size = 1;
  int value_size = 1;
  int64_t length = 1;

  [[nodiscard]] constexpr int group() const { return value_heads / key_heads; }
  [[nodiscard]] constexpr int key_width() const { return key_heads * key_size; }
  [[nodiscard]] constexpr int value_width() const { return value_heads * value_size; }
  [[nodiscard]] constexpr int qkv_width() const { return 2 * key_width() + value_width(); }
  /// The elements of all heads' states.
  [[nodiscard]] constexpr int64_t state_width() const { return int64_t{key_size} * value_width(); }

  [[nodiscard]] static constexpr bool starts_document(int64_t t, int32_t position) { return t == 0 || position <= 0; }
};

/// DeltaRule's inputs, dy → dqkv, dlog_decay f32, dbeta f32
///
/// No state need be kept. Let S be a token's state after the decay, and G the gradient of its state from later tokens.
/// A walk forward finds error = v - Sᵀ k, and a walk back finds dchange = Gᵀ k + (q · k) dy. Two more, with both
/// transposed, find a = S dy, b = S dchange and c = G error. Then, for the normalized q and k,
///
///     dv = beta · dchange     dbeta = dchange · error     dq = a + beta (error · dy) k
///     dk = beta · (c - b + (error · dy) q)                dlog_decay = the next token's + q · a - beta k · (b + c)
struct DeltaRuleGrad {
  static constexpr Traits kTraits{.name = "delta_rule_grad"};
  enum Input : uint8_t { kQkv, kLogDecay, kBeta, kPositions, kDy };
  enum Output : uint8_t { kDqkv, kDlogDecay, kDbeta };
  DeltaRule rule;
};

/// DeltaRule's inputs, slots, pool f32 [slots, state width] → y
///
/// A slot holds each value head's S in turn, row by row.
struct CachedDeltaRule {
  static constexpr Traits kTraits{.name = "cached_delta_rule", .mutates = true};
  enum Input : uint8_t { kQkv, kLogDecay, kBeta, kPositions, kSlots, kPool };
  DeltaRule rule;
};

/// x and gate [tokens, heads · size], weight f32 [size] → silu_gate(gate, the RMSNorm of each head of x)
///
/// Only a device with DeviceInfo::stacks_matmuls has it.
struct GatedNorm {
  static constexpr Traits kTraits{.name = "gated_norm"};
  enum Input : uint8_t { kX, kGate, kWeight };
  float epsilon = 1e-5F;

  /// A head is read by 16 threads, in vectors of 8.
  [[nodiscard]] static constexpr bool takes(int64_t size) { return size % 8 == 0 && size <= 128; }
};

/// GatedNorm's inputs, dy → dx, dgate, dweight? f32
struct GatedNormGrad {
  static constexpr Traits kTraits{.name = "gated_norm_grad", .reuses_input = 3, .addable_outputs = 0b100};
  enum Input : uint8_t { kX, kGate, kWeight, kDy };
  enum Output : uint8_t { kDx, kDgate, kDweight };
  GatedNorm norm;
};

}  // namespace whelp::op
