#pragma once

#include <memory>

#include "data/batches/examples.h"
#include "data/tokens/token_chain.h"

namespace whelp {

/// A text, whose training batches are windows sampled at random, and whose evaluation batches are consecutive windows.
/// To train, it needs more than `length` tokens.
std::unique_ptr<Examples> windows_of(TokenChain tokens, int64_t length);

}  // namespace whelp
