#pragma once

#include <set>

#include "graph/graph.h"

namespace whelp {

/// The rewrites that a device can ask for. They are applied in this order.
enum class Fusion : uint8_t {
  gemv,                // [layer_norm →] gemv [→ gelu, add or silu_gate]
  lora_swiglu,         // lora_up → add → swiglu → LoRA's next thin matmul, and the gradients of all four
  expert_matmul,       // expert_matmul [→ add LoRA's term] [→ expert_swiglu or its gradient]
  residual_norm,       // [dropout →] add → layer_norm
  matmul_gelu,         // matmul → gelu
  loss_with_grad,      // cross_entropy and its gradient
  accumulate,          // anything addable → add: the producer adds to the other term in place
  matmul_gelu_grad,    // matmul → gelu_grad [→ sum_rows]
  residual_norm_grad,  // layer_norm_grad → [dropout →] sum_rows
  to_fp8,              // a fused norm, gelu or gelu_grad → to_fp8, with a sum_rows of the same value

  fp8_matmul_to_fp8,    // fp8_matmul → gelu or gelu_grad → to_fp8
  attention_grad_sums,  // attention_grad → sum_rows
  projections,          // a matmul that gives neurons → relu_rotate, relu_gate or the gradient of either
  dequantized_matmul,   // dequantize → matmul
  matmul_swiglu,        // matmul → swiglu or swiglu_grad

  elementwise,  // chains of the primitives that are left; see graph/fusion/elementwise.h
};

std::set<Fusion> all_fusions();
/// All but expert_matmul, and the five from fp8_matmul_to_fp8 on, which pay only where an epilogue runs beside the next
/// matmul.
std::set<Fusion> common_fusions();

void fuse(Graph& graph, const std::set<Fusion>& rules);

}  // namespace whelp
