#pragma once

#include <functional>
#include <string>

#include "data/tokens/prepared.h"
#include "io/token_file.h"
#include "text/tokenizer.h"

namespace whelp {

/// Sixteen hexadecimal digits that depend on the ids alone. They tell whether a resumed run has the same data.
/// `between_blocks` may throw, to stop it.
std::string fingerprint(const TokenChain& tokens, const std::function<void()>& between_blocks = {});
/// Likewise, of where the rows end and of the loss mask.
std::string rows_fingerprint(const Prepared& rows);

/// Of the first `vocabulary` tokens, so that a tokenizer still fits its files once tokens were added to it.
TokenizerMark mark_of(const Tokenizer& tokenizer, int64_t vocabulary);

}  // namespace whelp
