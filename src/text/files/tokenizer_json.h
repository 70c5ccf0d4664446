#pragma once

#include "text/bpe/spec.h"
#include "text/tokenizer.h"

namespace whelp {

/// From the contents of a tokenizer.json alone, so it has no EOS token and no chat template. `source` names it in a
/// refusal, and comes quoted.
std::unique_ptr<Tokenizer> read_tokenizer(const nlohmann::json& file, const std::string& source);

/// Of a file that has been read.
std::unique_ptr<Tokenizer> make_tokenizer(bpe::Spec spec, const nlohmann::json& file);

/// A post-processor that puts a token before a text, and one after it. One of the two may be null.
nlohmann::json framing_json(const bpe::AddedToken* first, const bpe::AddedToken* last);

}  // namespace whelp
