#pragma once

#include "io/gguf.h"
#include "text/tokenizer.h"
#include "whelp/options.h"

namespace whelp {

/// Adds the "tokenizer." keys, with a token for each of the embedding's `rows`. Refuses a tokenizer that llama.cpp has
/// no way to follow.
void add_gguf_tokenizer(GgufMetadata& metadata, Vocabulary vocabulary, const TokenizerInfo& info, int64_t rows,
                        const NoticeCallback& on_notice);

}  // namespace whelp
