#pragma once

#include <optional>

#include "data/corpus/corpus.h"
#include "text/tokenizer.h"

namespace whelp {

/// The tokens that rows gave in a run of version 1, by which such a run is told that they are its own. Nothing is
/// trained on them. Nothing if that version refused the rows.
std::optional<TokenArray> former_tokens(const Corpus& corpus, const Tokenizer& tokenizer,
                                        const std::string& chat_template);

}  // namespace whelp
