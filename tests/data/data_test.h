#pragma once

#include <zlib.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "data/tokens/preparation.h"
#include "io/files.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"

namespace whelp {

using Paths = std::vector<std::filesystem::path>;

inline std::string gzipped(std::string_view text) {
  const TempFolder folder;
  gzFile file = gzopen((folder / "gz").c_str(), "wb");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return read_file(folder / "gz");
}

/// Little-endian, with a byte-order mark.
inline std::string utf16(std::u16string_view text) {
  return "\xff\xfe" + std::string(reinterpret_cast<const char*>(text.data()), 2 * text.size());
}

inline std::vector<int32_t> ids_of(const TokenChain& tokens) {
  std::vector<int32_t> ids(tokens.size());
  tokens.copy(0, ids);
  return ids;
}

/// The bytes and "<|endoftext|>", which also pads.
inline std::unique_ptr<Tokenizer> tokenizer_with_end() {
  auto tokenizer = learn_tokenizer(std::array<std::string_view, 1>{"a"}, kMinLearnedTokens);
  TokenizerInfo info = tokenizer->info();
  info.roles.padding = info.roles.ends.at(0);
  tokenizer->set_info(info);
  return tokenizer;
}

class DataTest : public ::testing::Test {
 protected:
  Prepared prepared(const Paths& paths, const DataOptions& options = {}) {
    notices.clear();
    return prepare(Corpus(paths, options, tokenizer->takes_any_bytes(), listener), *tokenizer, listener, cache);
  }

  /// A line for each row, with what is scored in ‹› and the end token as ¶.
  std::string shown(const Paths& paths, const DataOptions& options = {}) {
    const Prepared rows = prepared(paths, options);
    std::string text;
    int64_t place = 0;
    for (const int32_t id : ids_of(rows.tokens)) {
      const auto bound = std::ranges::upper_bound(rows.answers, place);
      if ((bound - rows.answers.begin()) % 2 == 1 && bound[-1] == place) text += "‹";
      text += tokenizer->is_special(id) ? "¶" : tokenizer->bytes(id);
      ++place;
      if ((bound - rows.answers.begin()) % 2 == 1 && *bound == place) text += "›";
      if (std::ranges::binary_search(rows.row_ends, place)) text += '\n';
    }
    return text;
  }

  std::string shown(const char* name, std::string_view contents, const DataOptions& options = {}) {
    return shown({folder.write(name, contents)}, options);
  }

  TempFolder folder;
  TempFolder cache_home;
  CacheOptions cache{.folder = cache_home / "tokens"};
  std::unique_ptr<Tokenizer> tokenizer = tokenizer_with_end();
  std::string notices;
  NoticeCallback listener = [this](std::string_view line) { notices.append(line) += '\n'; };
};

}  // namespace whelp
