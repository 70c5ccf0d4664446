#pragma once

#include <cstdint>
#include <vector>

#include "core/tensor_type.h"
#include "graph/ops/rotary.h"
#include "graph/ops/traits.h"

// What follows a matmul with a stack of weights (see Graph::stack), whose result has several layers' outputs side by
// side. Only a device with DeviceInfo::stacks_matmuls has these.

namespace whelp::op {

/// gate_up [tokens, 2 n] → silu_gate(its first n columns, its last n)
struct SwiGlu {
  static constexpr Traits kTraits{.name = "swiglu"};
  /// Gelu takes the place of SiLU, which makes it GeGLU.
  bool gelu = false;
};

/// dy, gate_up → dgate_up
struct SwiGluGrad {
  static constexpr Traits kTraits{.name = "swiglu_grad", .reuses_input = 1};
  enum Input : uint8_t { kDy, kGateUp };
  SwiGlu glu;
};

/// qkv as Attention takes it, positions i32 [tokens], query_weight? and key_weight? f32 [head size], lengths? → qkv
///
/// With the weights, each head of queries and of keys first gets an RMSNorm. Then it gets RoPE, as in Rotary.
struct QkRotary {
  static constexpr Traits kTraits{.name = "qk_rotary", .reuses_input = 0};
  enum Input : uint8_t { kQkv, kPositions, kQueryWeight, kKeyWeight, kLengths };
  Rotary rope;
  int heads = 1;
  int kv_heads = 1;
  float epsilon = 1e-5F;
};

/// QkRotary's inputs with dy in the place of qkv, qkv? if there are weights → dqkv, dquery_weight? and dkey_weight?
/// f32
struct QkRotaryGrad {
  static constexpr Traits kTraits{.name = "qk_rotary_grad", .reuses_input = 0, .addable_outputs = 0b110};
  enum Input : uint8_t { kDy, kPositions, kQueryWeight, kKeyWeight, kLengths, kQkv };
  enum Output : uint8_t { kDqkv, kDqueryWeight, kDkeyWeight };
  QkRotary rotary;
};

/// low_rank [tokens, bands · rank], b [the bands' columns, rank] → [tokens, columns]
///
/// LoRA's up projection, for several layers at once; low_rank is its down projection. Band i of the result is scale ·
/// (part i of low_rank) · (the band's rows of b)ᵀ, and columns in no band are 0.
struct LoraUp {
  static constexpr Traits kTraits{.name = "lora_up", .addable_outputs = 0b1};
  enum Input : uint8_t { kLowRank, kB };
  struct Band {
    int64_t first_column = 0;
    int64_t columns = 0;
  };
  /// From left to right.
  std::vector<Band> bands;
  float scale = 1;
};

/// LoraUp's inputs, dy → dlow_rank, db f32
struct LoraUpGrad {
  static constexpr Traits kTraits{.name = "lora_up_grad", .addable_outputs = 0b10};
  enum Input : uint8_t { kLowRank, kB, kDy };
  enum Output : uint8_t { kDlowRank, kDb };
  LoraUp up;
};

// Fused.

/// gate_up, low_rank, b, a [rank, n] → y = swiglu(gate_up + lora_up(low_rank, b)), next_low_rank = y · aᵀ
///
/// The gate and up are a band each.
struct LoraSwiGlu {
  static constexpr Traits kTraits{.name = "lora_swiglu"};
  enum Input : uint8_t { kGateUp, kLowRank, kB, kA };
  enum Output : uint8_t { kY, kNextLowRank };
  float scale = 1;
  SwiGlu glu;

  /// A warp keeps the weights of 32 columns in its registers.
  [[nodiscard]] static bool takes(const TensorType& a) {
    return size_of(a.dtype) == 2 && (a.rows() == 8 || a.rows() == 16) && a.columns() % 32 == 0;
  }
};

/// LoraSwiGlu's inputs, dy, dnext_low_rank → the gradient of each of those inputs; db and da are f32
struct LoraSwiGluGrad {
  static constexpr Traits kTraits{.name = "lora_swiglu_grad", .reuses_input = 0, .addable_outputs = 0b1100};
  enum Input : uint8_t { kGateUp, kLowRank, kB, kA, kDy, kDnextLowRank };
  enum Output : uint8_t { kDgateUp, kDlowRank, kDb, kDa };
  LoraSwiGlu forward;
};

/// a [tokens, k], b [2 n, k] → swiglu(a · bᵀ), a · bᵀ. It and its gradient have only SiLU.
struct MatmulSwiGlu {
  static constexpr Traits kTraits{.name = "matmul_swiglu"};
  enum Output : uint8_t { kY, kGateUp };
};

/// a [tokens, k], b [k, n], gate_up → swiglu_grad(a · b, gate_up)
struct MatmulSwiGluGrad {
  static constexpr Traits kTraits{.name = "matmul_swiglu_grad", .reuses_input = 2};
  enum Input : uint8_t { kA, kB, kGateUp };
};

}  // namespace whelp::op
