#pragma once

#include <memory>
#include <span>

#include "data/corpus/corpus.h"
#include "text/tokenizer.h"

// Tokenizers that are made for the data. Rows count with their texts, not with their syntax.

namespace whelp {

/// A token for each character in the corpora.
std::unique_ptr<Tokenizer> characters_of(std::span<const Corpus* const> corpora);

/// A BPE of `size` tokens. Of more than `sample_bytes`, it learns from evenly spaced parts that come to no more.
std::unique_ptr<Tokenizer> learn_from(const Corpus& corpus, int64_t size, size_t sample_bytes = 64 << 20);

}  // namespace whelp
