#pragma once

#include <filesystem>

#include "data/corpus/corpus.h"
#include "data/tokens/prepared.h"
#include "text/tokenizer.h"

namespace whelp {

/// whelp's folder for tokens, in the user's cache. It is empty if there is none.
std::filesystem::path token_cache_folder();

struct CacheOptions {
  /// If it is empty or cannot be written, a temporary file serves.
  std::filesystem::path folder = token_cache_folder();
  int64_t max_bytes = int64_t{20} << 30;
  /// Tokens that take no more need no file.
  int64_t memory_bytes = 4 << 20;
};

/// Tokenizes on all cores, with memory that grows by a few words a row and not with the text; or finds the result in
/// the cache. Token files are read where they are. Refuses a corpus that has no tokens.
Prepared prepare(const Corpus& corpus, const Tokenizer& tokenizer, const NoticeCallback& on_notice,
                 const CacheOptions& cache = {});

}  // namespace whelp
