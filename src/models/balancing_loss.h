#pragma once

#include <span>

#include "device/runtime.h"

// The load-balancing loss of a mixture of experts (Fedus et al., 2021), as transformers has it: the number of experts,
// times the sum over them of the share of tokens that choose one and its mean probability. Both means are over a
// micro-batch's tokens in all layers at once, without padding. When tokens spread evenly, it is top_k.

namespace whelp {

namespace port {
/// f32 [1, 1]: a micro-batch's loss, weighted by its share of the step's tokens.
constexpr const char* kBalancingLoss = "balancing_loss";
}  // namespace port

/// Adds it to a forward pass, with its inputs and as an output. It is absent if the pass has no router.
Value add_balancing_loss(Graph& graph);

/// `is_text` is 1 for each of the micro-batch's tokens, or 0 for padding. The whole step has `step_tokens` of text.
void write_balancing_inputs(Executable& executable, std::span<const float> is_text, int64_t step_tokens);

}  // namespace whelp
