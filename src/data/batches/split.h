#pragma once

#include <span>
#include <vector>

#include "data/tokens/token_chain.h"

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

/// Their hashes, each once and in rising order.
std::vector<uint64_t> distinct_rows(std::span<const uint64_t> hashes);
/// Which rows are held out, by the hashes of their content: about that fraction of them, each with all its copies, and
/// the same ones in any order and as the data grows. None if the fraction comes to less than one distinct row.
std::vector<bool> held_out_rows(std::span<const uint64_t> hashes, double validation_fraction);
/// Which of the `validation` rows are among the `training` rows.
std::vector<bool> copied_rows(std::span<const uint64_t> validation, std::span<const uint64_t> training);

// These refuse a text that cannot fill one window and its last target: context + 1 tokens.
void check_training_text(const TokenChain& tokens, int64_t context);
void check_validation_text(const TokenChain& tokens, int64_t context);

}  // namespace whelp
