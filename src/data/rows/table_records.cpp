#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/mentions.h"
#include "data/rows/records.h"
#include "data/rows/rows.h"
#include "io/json_text.h"

namespace whelp {
namespace {

using Fields = std::vector<std::string>;

/// How far down the header may be.
constexpr int64_t kMaxTitleLines = 20;
constexpr size_t kMaxHeaderBytes = 1 << 16;
constexpr size_t kMaxColumns = 1 << 14;
constexpr size_t kNowhere = std::string_view::npos;

struct Dialect {
  /// A line end if there is one column, so that a comma is text.
  char delimiter = ',';
  /// A space follows each delimiter.
  bool spaced = false;
  /// Otherwise a quote is text, and each line is a row.
  bool quotes = true;
};

struct Cut {
  Fields fields;
  /// With the line end; 0 if the text ends inside quotes.
  size_t bytes = 0;
  /// Text follows a closing quote, lines below the opening one.
  bool stray_quote = false;
  /// A field on one line is quoted because it has to be, so the file's writer knows quoting.
  bool needs_quotes = false;
  /// A field has a comma or a quote but is not quoted, as a writer of CSV would not leave it.
  bool lacks_quotes = false;
};

/// Reads the quoted field at `at`, and gives the offset after its closing quote.
size_t unquote(std::string_view text, size_t at, std::string& field) {
  while (true) {
    const size_t close = text.find('"', at + 1);
    if (close == kNowhere) return kNowhere;
    field.append(text.substr(at + 1, close - at - 1));
    at = close + 1;
    if (text[at] != '"') return at;
    field += '"';
  }
}

/// The first record of a text that ends in a line end.
Cut cut_record(std::string_view text, Dialect dialect) {
  const auto ends_field = [&](char byte) { return byte == dialect.delimiter || byte == '\n'; };
  Cut cut;
  for (size_t at = 0;; ++at) {
    if (dialect.spaced && at > 0 && text[at] == ' ') ++at;
    std::string field;
    size_t end = dialect.quotes && text[at] == '"' ? unquote(text, at, field) : at;
    if (end == kNowhere) return {};
    if (end > at && ends_field(text[text.find_first_not_of(' ', end)])) {
      end = text.find_first_not_of(' ', end);
      const bool is_special = field.find(dialect.delimiter) != kNowhere || field.find('"') != kNowhere;
      cut.needs_quotes = cut.needs_quotes || (is_special && field.find('\n') == kNowhere);
    } else {
      // Files that never quote have fields such as: "Go," she said.
      cut.stray_quote = cut.stray_quote || field.find('\n') != kNowhere;
      end = std::find_if(text.begin() + at, text.end(), ends_field) - text.begin();
      field = text.substr(at, end - at);
      cut.lacks_quotes = cut.lacks_quotes || field.find_first_of(",\"") != kNowhere;
    }
    cut.fields.push_back(std::move(field));
    at = end;
    if (text[at] == '\n' || cut.stray_quote || cut.fields.size() > kMaxColumns) {
      cut.bytes = at + 1;
      return cut;
    }
  }
}

struct Header {
  Dialect dialect;
  /// As they are written.
  Fields names;
  /// For each column, its key in a row; empty if it has no name.
  Fields keys;
};

/// Nothing unless the line, which has its line end, names the columns of an accepted shape.
std::optional<Header> read_header(std::string_view line, const RowOptions& options) {
  if (line.size() > kMaxHeaderBytes) return std::nullopt;
  for (const char delimiter : {'\t', ',', ';', '|'}) {
    Header header{{delimiter, line.find(std::string{delimiter, ' '}) != kNowhere}};
    header.names = cut_record(line, header.dialect).fields;
    for (const std::string& name : header.names) header.keys.push_back(plain_key(name));
    if (!has_row_shape(header.keys, options)) continue;
    if (header.names.size() == 1) header.dialect.delimiter = '\n';
    return header;
  }
  return std::nullopt;
}

bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\n") == kNowhere; }

/// Whether a record's text has several lines, each of which would be a whole row if quotes were text.
bool reads_as_several_rows(std::string_view record, const Header& header) {
  // In prose a space follows a comma or a semicolon.
  if (header.dialect.delimiter != '\t' && !header.dialect.spaced &&
      record.find(std::string{header.dialect.delimiter, ' '}) != kNowhere) {
    return false;
  }
  int64_t rows = 0;
  for (std::string_view line; !record.empty(); record.remove_prefix(line.size())) {
    line = record.substr(0, record.find('\n') + 1);
    if (is_blank(line)) continue;
    if (std::ranges::count(line.substr(0, line.size() - 1), header.dialect.delimiter) + 1 != std::ssize(header.keys))
      return false;
    ++rows;
  }
  return rows > 1;
}

class TableSplitter : public RecordSplitter {
 public:
  TableSplitter(const Input& input, RecordCallback on_record, Notes& notes, const DataOptions& options)
      : input_(input),
        on_record_(std::move(on_record)),
        notes_(notes),
        rows_(options.rows),
        quotes_(options.format != "unquoted"),
        quoting_is_given_(options.format == "quoted"),
        seems_quoted_(input.format != DataFormat::kTsv) {}

  void push(std::string_view text) override {
    unread_.append(text);
    // A long record is not cut again until its text has doubled, which keeps the time linear.
    if (unread_.size() >= retry_at_) take_lines();
    if (unread_.size() > 2 * kMaxRowBytes) refuse_here("a quote is not closed, or the row is far too long");
  }

  void finish() override {
    if (!unread_.empty() && unread_.back() != '\n') unread_ += '\n';
    take_lines();
    if (!unread_.empty()) refuse_here("a quote is not closed when the file ends");
    if (!header_ && !title_.empty()) refuse_header();
  }

 private:
  [[noreturn]] void refuse_here(std::string_view cause) const {
    refuse(
        "{}, line {}: {}; put quotes around a field that holds a delimiter, a line end or a quote, and double the "
        "quotes inside it; or if the file's quotes are all text, give {}",
        input_.name, line_, cause, option("format", "unquoted"));
  }

  [[noreturn]] void refuse_header() const {
    refuse("{}, line {}: no header names the columns of a row, and the file starts with {}; {}. For plain text give {}",
           input_.name, title_line_, title_, accepted_rows(), option("format", "text"));
  }

  void take_lines() {
    const std::string_view lines(unread_.data(), unread_.rfind('\n') + 1);
    size_t done = 0;
    while (done < lines.size()) {
      const size_t taken = header_ ? take_record(lines.substr(done)) : seek_header(lines.substr(done));
      if (taken == 0) break;
      line_ += std::ranges::count(lines.substr(done, taken), '\n');
      done += taken;
    }
    unread_.erase(0, done);
    retry_at_ = 2 * unread_.size();
  }

  size_t seek_header(std::string_view text) {
    const std::string_view line = text.substr(0, text.find('\n') + 1);
    if (is_blank(line)) return line.size();
    header_ = read_header(line, rows_);
    if (header_) header_->dialect.quotes = quotes_;
    if (header_ && line.find('"') != kNowhere) seems_quoted_ = true;
    if (header_ && !title_.empty()) notes_.add(input_.name, "skipped the lines above the header");
    if (header_) return line.size();
    if (title_.empty()) {
      title_ = quote(line.substr(0, line.size() - 1));
      title_line_ = line_;
    }
    if (line_ - title_line_ >= kMaxTitleLines) refuse_header();
    return line.size();
  }

  size_t take_record(std::string_view text) {
    const Cut cut = cut_record(text, header_->dialect);
    if (cut.stray_quote) refuse_here("a quote is not closed at the end of its field");
    if (cut.fields.size() > kMaxColumns) refuse_here(fmt::format("the row has over {} fields", kMaxColumns));
    if (quotes_ && !quoting_is_given_) check_quoting(text.substr(0, cut.bytes), cut);
    if (cut.fields == header_->names) {
      notes_.add(fmt::format("{}, line {}", input_.name, line_), "skipped as a repeat of the header", "row");
    } else if (!std::ranges::all_of(cut.fields, is_blank)) {
      on_record_({&input_, line_, as_json(cut.fields)});
    }
    return cut.bytes;
  }

  void check_quoting(std::string_view record, const Cut& cut) {
    // A stray quote and the one that happens to close it are alone in their record.
    const bool is_doubtful = std::ranges::count(record, '"') == 2 && reads_as_several_rows(record, *header_);
    if (is_doubtful && doubtful_lines_.empty()) {
      doubtful_lines_ = fmt::format("lines {} to {}", line_, line_ + std::ranges::count(record, '\n') - 1);
    }
    seems_quoted_ = seems_quoted_ || cut.needs_quotes;
    lacks_quotes_ =
        lacks_quotes_ || (cut.lacks_quotes && (input_.format != DataFormat::kTsv || record.find('"') != kNowhere));
    if (doubtful_lines_.empty()) return;
    // With one column any line would be a row, so a file that keeps to the rules of quoting is believed.
    if (header_->keys.size() > 1 || !seems_quoted_ || lacks_quotes_) {
      refuse(
          "{}, {}: a quote makes these lines one row, but each would be a whole row too; give {} if "
          "quotes are text in this file, or {} if they enclose fields",
          input_.name, doubtful_lines_, option("format", "unquoted"), option("format", "quoted"));
    }
    if (!is_doubtful) return;
    notes_.add(fmt::format("{}, line {}", input_.name, line_),
               phrase("a quote joins several lines; {} reads each line as a row", option("format", "unquoted")), "row");
  }

  [[nodiscard]] std::string as_json(const Fields& fields) const {
    const Fields& keys = header_->keys;
    const size_t columns = std::min(fields.size(), keys.size());
    // Spreadsheets leave out empty cells at the end of a row, or add some.
    const bool fits = columns < keys.size() ? has_row_shape(std::span(keys).first(columns), rows_)
                                            : std::all_of(fields.begin() + columns, fields.end(), is_blank);
    if (!fits)
      refuse_here(fmt::format("the row has {}, and the header {}", counted(std::ssize(fields), "field"), keys.size()));
    std::string json = "{";
    for (size_t i = 0; i < columns; ++i) {
      if (keys[i].empty()) continue;
      if (json.size() > 1) json += ',';
      append_json_string(json, keys[i]);
      json += ':';
      append_json_string(json, fields[i]);
    }
    return json + '}';
  }

  const Input& input_;
  RecordCallback on_record_;
  Notes& notes_;
  RowOptions rows_;
  bool quotes_;
  bool quoting_is_given_;
  /// It is CSV, which is quoted by its standard, or it has shown that it quotes.
  bool seems_quoted_;
  bool lacks_quotes_ = false;
  /// The first that a quote joins although each could be a row.
  std::string doubtful_lines_;
  std::string unread_;
  size_t retry_at_ = 0;
  int64_t line_ = 1;
  std::optional<Header> header_;
  /// The first line above the header, quoted.
  std::string title_;
  int64_t title_line_ = 0;
};

}  // namespace

std::unique_ptr<RecordSplitter> table_splitter(const Input& input, RecordCallback on_record, Notes& notes,
                                               const DataOptions& options) {
  return std::make_unique<TableSplitter>(input, std::move(on_record), notes, options);
}

bool starts_like_table(std::string_view start, const RowOptions& options) {
  const std::string_view line = start.substr(0, start.find('\n') + 1);
  const std::optional<Header> header = line.empty() ? std::nullopt : read_header(line, options);
  const auto is_word = [](const std::string& name) { return plain_key(name).find_first_of(" .!?") == kNowhere; };
  return header && header->names.size() > 1 && std::ranges::all_of(header->names, is_word);
}

}  // namespace whelp
