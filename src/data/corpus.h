#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer.h"
#include "whelp/options.h"

namespace whelp {

struct CorpusOptions {
  TextOptions text;
  /// See Tokenizer::takes_any_bytes.
  bool any_bytes = false;
  /// Left out wherever a folder holds them: a run's own output, say. They need not exist.
  std::vector<std::filesystem::path> excluded;
};

/// The text of some files, one after another.
struct Corpus {
  struct Source {
    /// Quoted, for messages.
    std::string name;
    size_t offset = 0;
  };

  std::string text;
  std::vector<Source> sources;
};

/// Reads files, folders and "-" (standard input) in the order given. Refuses if they hold no text at all.
Corpus read_corpus(std::span<const std::filesystem::path> paths, const CorpusOptions& options,
                   const NoticeCallback& on_notice);

/// A character outside the vocabulary is refused with its file and line.
TokenArray tokenize(const Corpus& corpus, const Tokenizer& tokenizer);

}  // namespace whelp
