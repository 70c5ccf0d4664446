#pragma once

#include <string_view>

#include "text/bpe/spec.h"

// Scanners that match what the commonest pre-tokenizers' regular expressions do, and on English and code over twice as
// fast as PCRE2. They take valid UTF-8 that is not empty, and give the length in bytes of its first piece.

namespace whelp::bpe {

/// For kGpt2, kLlama3 and kQwen2.
size_t first_word(std::string_view text, Pattern pattern);

/// A digit, a run of them, or all up to the next one.
size_t first_digit_piece(std::string_view text, Digits digits);

/// Whether each of those patterns ends a word between these characters, whatever lies around them.
bool always_splits(char32_t before, char32_t after);

}  // namespace whelp::bpe
