#pragma once

#include <vector>

#include "data/tokens/prepared.h"
#include "text/tokenizer.h"
#include "whelp/example.h"

// Showing people what a model will see.

namespace whelp {

/// The first `count` rows, cut as the context cuts them; of a text, its first windows.
std::vector<Example> first_examples(const Prepared& data, const Tokenizer& tokenizer, int64_t context, int64_t count);

/// Short enough for a glance. It keeps both sides of each place where the loss mask changes, up to a few of them.
std::vector<ExampleLine> abridged(const std::vector<ExampleLine>& lines);

}  // namespace whelp
