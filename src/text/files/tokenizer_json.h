#pragma once

#include "text/tokenizer.h"

namespace whelp {

/// From the contents of a tokenizer.json alone, so it has no EOS token and no chat template. `source` names it in a
/// refusal, and comes quoted.
std::unique_ptr<Tokenizer> read_tokenizer(const nlohmann::json& file, const std::string& source);

}  // namespace whelp
