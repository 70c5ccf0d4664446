#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "data/split.h"
#include "text/tokenizer.h"
#include "train/settings.h"

namespace whelp {

/// A run's text as tokens, with a model's vocabulary or one that was made for it.
class TrainingData {
 public:
  /// Uses the settings about data alone. Leaves `out` out of any folder that holds it. A `given` tokenizer outlives
  /// this.
  TrainingData(std::span<const std::filesystem::path> paths, const Settings& settings, const std::filesystem::path& out,
               const Tokenizer* given, const NoticeCallback& on_notice);

  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  [[nodiscard]] const Split& split() const { return split_; }
  /// Differs if the training text, the validation text or the vocabulary does, wherever the files are.
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }

 private:
  std::unique_ptr<Tokenizer> own_tokenizer_;
  const Tokenizer* tokenizer_;
  TokenArray tokens_;
  /// Empty if the validation text is the end of `tokens_`.
  TokenArray separate_tokens_;
  Split split_;
  std::string fingerprint_;
};

}  // namespace whelp
