#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

/// The values of DataOptions::format. "json" is JSON Lines too.
constexpr std::array<std::string_view, 9> kDataFormats{"auto",   "text",     "json",    "csv",   "tsv",
                                                       "quoted", "unquoted", "parquet", "tokens"};

/// In place of a chat template's file.
constexpr std::string_view kNoChatTemplate = "none";

/// What preparation throws once DataOptions::cancelled says yes. It leaves no file behind.
class Cancelled : public Error {
 public:
  Cancelled() : Error("stopped while the data was being prepared") {}
};

/// How rows are read.
struct RowOptions {
  /// By the key that a row's shape has, in lower case, the column that holds it: {"prompt", "question"}. With no
  /// column, the key is left unread.
  std::map<std::string, std::string> columns;
  /// The system message of each row that has none. It may be empty.
  std::string system;
  /// Jinja, in place of the tokenizer's template.
  std::optional<std::string> chat_template;
  /// From kNoChatTemplate: prompts and completions go through no template.
  bool bare = false;
  /// The day that a template prints, as in "2025-07-26". Empty for today.
  std::string date;
};

/// From the values of the three options, each of which may be empty. It reads the template's file.
RowOptions row_options(std::string_view columns, std::string_view system, std::string_view chat_template);

/// How files become tokens.
struct DataOptions {
  TextOptions text;
  /// One of kDataFormats, for every file. "auto" goes by a file's extension or, if it has none, by its start.
  std::string format = "auto";
  /// Text that spells a special token is that token, except in a chat's messages.
  bool special_tokens = true;
  RowOptions rows;
  /// Left out wherever a folder holds them: a run's own output, say. They need not exist.
  std::vector<std::filesystem::path> excluded;
  /// Asked every few megabytes, on the caller's thread. It may be empty.
  std::function<bool()> cancelled;

  void stop_if_cancelled() const {
    if (cancelled && cancelled()) throw Cancelled();
  }
};

}  // namespace whelp
