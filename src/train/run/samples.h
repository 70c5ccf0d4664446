#pragma once

#include "data/batches/examples.h"
#include "train/config/settings.h"
#include "train/run/training_data.h"
#include "whelp/generation.h"

namespace whelp {

/// What a run's samples continue: `sample_prompt`, which on chats is a user's message, or else on rows all that comes
/// before the first answer of the validation. Refuses a prompt that the tokenizer cannot take.
GenerateOptions sample_options(const Settings& settings, const TrainingData& data, const Examples& validation);

}  // namespace whelp
