#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "data/data_options.h"
#include "data/examples.h"
#include "data/prepared.h"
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
  [[nodiscard]] bool has_rows() const { return data_.has_rows(); }
  /// Some rows went through the tokenizer's chat template or, if it has none, through default_chat_template().
  [[nodiscard]] bool has_chats() const { return data_.has_chats; }
  /// The tokens of the longest row: a longer context cuts nothing. 0 for a text.
  [[nodiscard]] int64_t longest_row() const;
  /// How many there are to train on, whatever the context; for rows, roughly.
  [[nodiscard]] int64_t training_tokens() const;
  /// Those of the validation data, if it is a text of its own.
  [[nodiscard]] std::optional<int64_t> separate_text_tokens() const;
  /// Refuses data that is too short for the context, and tells of rows that are cut or skipped. This must outlive the
  /// result, but may move.
  [[nodiscard]] DataSet arrange(const SequenceLayout& layout, const NoticeCallback& on_notice) const;
  /// Differs if the training data, the validation data or the vocabulary does, wherever the files are.
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }

 private:
  void take_fingerprint(const DataOptions& options);

  std::unique_ptr<Tokenizer> own_tokenizer_;
  const Tokenizer* tokenizer_;
  Prepared data_;
  /// Without it, `share_` of the data is held out.
  std::optional<Prepared> separate_;
  double share_ = 0;
  std::string fingerprint_;
};

}  // namespace whelp
