#pragma once

#include <span>
#include <vector>

#include "core/host_tensor.h"
#include "data/batches/examples.h"
#include "text/tokenizer.h"

// A base model's vocabulary often reserves the tokens of chats, which its pretraining text never had. All such rows
// got the same gradients, so they are all but equal, and no change to the blocks can make the model choose among them.

namespace whelp {

/// The special and added tokens that the examples' first few million tokens have, in order.
std::vector<int32_t> added_tokens_in(const Examples& examples, const Tokenizer& tokenizer);

/// Those of the tokens whose row is all but equal to another, to the table's mean, or to zero.
std::vector<int32_t> indistinct_rows(const TensorView& table, std::span<const int32_t> tokens);

}  // namespace whelp
