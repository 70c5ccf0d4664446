#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/batches/data_set.h"
#include "data/batches/examples.h"
#include "data/corpus/corpus.h"
#include "data/data_options.h"
#include "data/tokens/prepared.h"
#include "text/tokenizer.h"
#include "train/config/settings.h"

namespace whelp {

class TrainingData;

/// The files of a run's data, which are open only while it is read.
struct ReadCorpora {
  const Corpus& training;
  /// Null unless Settings::val is a path.
  const Corpus* validation;
  /// What is held out otherwise.
  double share;
};

/// Where a run's data comes from, beyond what its settings say.
struct DataSource {
  std::vector<std::filesystem::path> paths;
  /// Left out of any folder that holds it.
  std::filesystem::path out;
  /// Null to make one for the data. It takes on the run's chat template, and outlives what is read.
  Tokenizer* tokenizer = nullptr;
  /// Settings::val was chosen, so it wins over a data set's own validation split.
  bool val_is_chosen = false;
  /// That of a run that began with version 1. If the rows still give it, they keep their split.
  std::string v1_fingerprint;
  /// It may be empty.
  std::function<void(const TrainingData&, const ReadCorpora&)> on_read;
};

/// A run's data as tokens, with a model's vocabulary or one that was made for it.
class TrainingData {
 public:
  /// Uses the settings about data alone.
  TrainingData(const DataSource& source, const Settings& settings, const NoticeCallback& on_notice,
               const std::function<bool()>& cancelled);

  /// With what is held out of it.
  [[nodiscard]] const Prepared& prepared() const { return data_; }
  /// Null if a share of the data is held out.
  [[nodiscard]] const Prepared* separate() const { return separate_ ? &*separate_ : nullptr; }
  /// That is the data set's own validation split.
  [[nodiscard]] bool uses_own_split() const { return uses_own_split_; }
  [[nodiscard]] RowSplit row_split() const { return row_split_; }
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
  void take_fingerprint(const DataOptions& options, const std::string& v1_fingerprint);

  std::unique_ptr<Tokenizer> own_tokenizer_;
  Tokenizer* tokenizer_;
  Prepared data_;
  /// Without it, `share_` of the data is held out.
  std::optional<Prepared> separate_;
  double share_ = 0;
  bool uses_own_split_ = false;
  RowSplit row_split_ = RowSplit::by_content;
  std::string fingerprint_;
};

/// For a tokenizer from a run's folder, whose template the run gave it: rows are then read as they were at its start.
void forget_chat_template(Tokenizer& tokenizer);

}  // namespace whelp
