#pragma once

#include <span>
#include <vector>

#include "data/corpus/input_lister.h"
#include "data/rows/records.h"

namespace whelp {

/// The files that some paths name, which hold either one text, or rows, or tokens. Nothing is kept of what is read.
class Corpus {
 public:
  enum class Kind : uint8_t { kText, kRows, kTokens };
  /// A line end that joins two files comes with the first of them.
  using TextCallback = std::function<void(const Input&, std::string_view)>;

  /// Takes files, folders, "-" (standard input) and the hub's data sets in the order given. See
  /// Tokenizer::takes_any_bytes.
  Corpus(std::span<const std::filesystem::path> paths, DataOptions options, bool any_bytes,
         const NoticeCallback& on_notice, DataUse use = DataUse::kTraining);

  /// The validation split, or else the test split, of each data set among the paths. Nothing if none has one.
  [[nodiscard]] std::optional<Corpus> held_out() const;
  /// Every file of the paths, whatever its split, as a run of version 1 read them.
  [[nodiscard]] Corpus unsplit() const;
  /// As if RowOptions::chat_template had been this Jinja.
  void use_template(std::string_view jinja) { options_.rows.chat_template = jinja; }

  [[nodiscard]] Kind kind() const;
  [[nodiscard]] const std::vector<Input>& inputs() const { return inputs_; }
  [[nodiscard]] const DataOptions& options() const { return options_; }
  /// As in "'a.txt' or the rest of the data".
  [[nodiscard]] const std::string& name() const { return name_; }

  /// In blocks of whole characters, unless a file is taken as bytes. Refuses if there is no text at all.
  void read_text(const TextCallback& on_text, Notes& notes) const;
  void read_records(const RecordCallback& on_record, Notes& notes) const;

 private:
  Corpus(const Corpus& whole, std::vector<Input> part);

  void read_parquet_records(const Input& input, const RecordCallback& on_record) const;
  [[nodiscard]] bool is_taken_as_bytes(const Input& input) const;

  DataOptions options_;
  bool any_bytes_;
  std::vector<Input> inputs_;
  std::vector<Input> held_out_;
  std::vector<Input> unsplit_;
  std::string name_;
};

}  // namespace whelp
