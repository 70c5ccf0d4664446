#pragma once

#include <string>

#include "text/tokens.h"

namespace whelp {

struct Split {
  TokenSpan training;
  TokenSpan validation;
};

constexpr double kValidationFraction = 0.1;

/// Holds out the end of a text. The fraction counts to a millionth, so by default the cut is at n · 9 / 10 exactly.
Split split_tokens(TokenSpan tokens, double validation_fraction = kValidationFraction);

/// Refuses a split either side of which cannot fill one window and its last target: context + 1 tokens.
void check_split(const Split& split, int64_t context);

/// Sixteen hexadecimal digits that depend on the ids alone. They tell whether a resumed run has the same data.
std::string fingerprint(TokenSpan tokens);

}  // namespace whelp
