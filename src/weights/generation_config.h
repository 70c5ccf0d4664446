#pragma once

#include <filesystem>

#include "text/tokenizer.h"
#include "whelp/generation.h"
#include "whelp/options.h"

// A model's generation_config.json, which travels with its tokenizer.

namespace whelp {

constexpr double kMostRepetitionPenalty = 100;

/// `"do_sample": false` is a temperature of 0. A setting that whelp cannot follow is named in a notice.
SamplingDefaults sampling_defaults(const Tokenizer& tokenizer, const NoticeCallback& on_notice = {});

/// For an adapter's own tokenizer: if it came without the file, it gets its base's, and the EOS tokens named there.
void inherit_generation_config(Tokenizer& tokenizer, const std::filesystem::path& base);

}  // namespace whelp
