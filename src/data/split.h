#pragma once

#include "data/token_chain.h"

namespace whelp {

struct Split {
  TokenChain training;
  TokenChain validation;
};

constexpr double kValidationFraction = 0.1;
constexpr int64_t kShareParts = 1'000'000;

/// A validation fraction in millionths, so that by default a cut is at n · 9 / 10 exactly.
int64_t share_parts(double validation_fraction);

/// Holds out the end of a text.
Split split_tokens(const TokenChain& tokens, double validation_fraction = kValidationFraction);

// These refuse a text that cannot fill one window and its last target: context + 1 tokens.
void check_training_text(const TokenChain& tokens, int64_t context);
void check_validation_text(const TokenChain& tokens, int64_t context);

}  // namespace whelp
