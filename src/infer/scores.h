#pragma once

#include <span>

#include "text/tokenizer.h"
#include "whelp/generation.h"

namespace whelp {

/// A token's score under the softmax of some logits, with the top few of the tokenizer's tokens. Among equal logits
/// the lower id comes first.
ScoredToken score_token(int32_t id, std::span<const float> logits, int alternatives, const Tokenizer& tokenizer);

/// For logits that hold a NaN, or have no finite largest one.
[[noreturn]] void fail_on_broken_logits();

}  // namespace whelp
