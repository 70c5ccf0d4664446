#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "data/data_options.h"
#include "data/examples.h"
#include "data/split.h"
#include "text/tokenizer.h"
#include "train/settings.h"

namespace whelp {

/// A run's data as tokens, with a model's vocabulary or one that was made for it.
class TrainingData {
 public:
  /// Uses the settings about data alone. Leaves `out` out of any folder that holds it. A `given` tokenizer outlives
  /// this. `options` brings the format, the switch for special tokens and the way to cancel; the rest of it is taken
  /// from the settings.
  TrainingData(std::span<const std::filesystem::path> paths, const Settings& settings, const std::filesystem::path& out,
               const Tokenizer* given, const NoticeCallback& on_notice, DataOptions options = {});

  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  /// Rows, as against one text.
  [[nodiscard]] bool has_rows() const { return false; }
  /// Some rows went through the tokenizer's chat template or, if it has none, through default_chat_template().
  [[nodiscard]] bool has_chats() const { return false; }
  /// The tokens of the longest row: a longer context cuts nothing. 0 for a text.
  [[nodiscard]] int64_t longest_row() const { return 0; }
  /// How many there are to train on, whatever the context; for rows, roughly.
  [[nodiscard]] int64_t training_tokens() const { return split_.training.size(); }
  /// Refuses data that is too short for the context, and tells of rows that are cut or skipped. The result refers to
  /// this, and survives a move of it.
  [[nodiscard]] DataSet arrange(const Layout& layout, const NoticeCallback& on_notice) const;
  /// For a text alone: prefer training_tokens() and arrange(), which replace it.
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
