#pragma once

#include "commands.h"
#include "whelp/model.h"

// The flags that the commands which generate have in common.

namespace whelp::app {

/// Adds --quant, --state and --dense.
std::vector<Flag> with_model_flags(std::vector<Flag> flags);
/// It leaves the batch size and the context to the command.
ModelOptions model_options(const Arguments& arguments);

/// Adds --max-tokens, --temperature and the others that say how to sample and when to stop.
std::vector<Flag> with_sampling_flags(std::vector<Flag> flags);
/// It has no prompt yet.
GenerateOptions sampling_options(const Arguments& arguments);

/// As OpenAI's API says it: "length" for a text that was cut short, and otherwise "stop".
std::string_view finish_reason(Finish finish);

}  // namespace whelp::app
