#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

struct TokenizeOptions {
  /// Its bytes are taken as they are. "-" is standard input.
  std::filesystem::path file;
  /// Text that spells a special token stays text.
  bool split_special_tokens = false;
  /// Leaves out the tokens that the tokenizer puts before and after a text, such as Llama's BOS token.
  bool bare = false;
  /// Where to write the ids as a token file, in place of returning them.
  std::filesystem::path out;
  /// Replaces a file that is already at `out`.
  bool force = false;
  /// 0 means all cores.
  int threads = 0;
};

struct Tokenized {
  /// Empty if they went to a file.
  std::vector<int32_t> ids;
  int64_t tokens = 0;
};

/// Needs only the tokenizer's files in the model's folder.
Tokenized tokenize_file(const std::filesystem::path& model, const TokenizeOptions& options,
                        const NoticeCallback& on_notice = {});

}  // namespace whelp
