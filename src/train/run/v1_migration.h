#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

#include "data/corpus/corpus.h"
#include "text/tokenizer.h"

namespace whelp {

/// A run whose run.toml has version 1. It knows its data only by the tokens that the rules of that version gave.
struct FormerRun {
  /// See TrainingData::fingerprint.
  std::string fingerprint;
  /// When it last read the paths that it is given now. Nothing if it read others.
  std::optional<std::chrono::system_clock::time_point> read_at;
  /// The one that it had, although it may be given another now.
  std::string chat_template;

  /// Whether this is its data: those rules give its tokens, or no file has changed since it read them. Without
  /// `validation` it held out a `share`.
  [[nodiscard]] bool began_with(const Corpus& training, const Corpus* validation, double share,
                                const Tokenizer& tokenizer) const;
};

/// When the run in this folder last started, if its records say so. Copying them does not make that later.
std::optional<std::chrono::system_clock::time_point> last_start_of(const std::filesystem::path& folder);

}  // namespace whelp
