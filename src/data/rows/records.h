#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "data/files/input.h"
#include "data/files/notes.h"

// Cutting a file's text into rows, as it comes.

namespace whelp {

constexpr size_t kMaxRowBytes = 64 << 20;

/// A row, whatever its file's format, as a JSON object that has not been parsed.
struct Record {
  const Input* input = nullptr;
  /// Where it starts; in a Parquet file, its number.
  int64_t line = 0;
  std::string json;

  [[nodiscard]] std::string place() const {
    return fmt::format("{}, {} {}", input->name, input->format == DataFormat::kParquet ? "row" : "line", line);
  }
};

using RecordCallback = std::function<void(Record)>;

class RecordSplitter {
 public:
  RecordSplitter() = default;
  RecordSplitter(const RecordSplitter&) = delete;
  RecordSplitter& operator=(const RecordSplitter&) = delete;
  virtual ~RecordSplitter() = default;

  /// The text may be cut anywhere. Its lines end in "\n".
  virtual void push(std::string_view text) = 0;
  virtual void finish() = 0;
};

/// Objects one after another, on any number of lines each, or in an array.
std::unique_ptr<RecordSplitter> json_splitter(const Input& input, RecordCallback on_record);
/// CSV and TSV. The header tells the delimiter.
std::unique_ptr<RecordSplitter> table_splitter(const Input& input, RecordCallback on_record, Notes& notes,
                                               const DataOptions& options = {});

// For files with no extension. Neither takes prose for rows.
bool starts_like_json(std::string_view start);
bool starts_like_table(std::string_view start, const RowOptions& options);

}  // namespace whelp
