#include "data/corpus.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "data/folder_listing.h"
#include "data/rows.h"
#include "data/text_reader.h"
#include "formats/signatures.h"
#include "formats/token_file.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBlockBytes = 4 << 20;
/// How much of a file decides whether it is text.
constexpr size_t kSniffedBytes = 8192;

Corpus::Kind kind_of(const Input& input) {
  if (input.format == DataFormat::kText) return Corpus::Kind::kText;
  return input.format == DataFormat::kTokens ? Corpus::Kind::kTokens : Corpus::Kind::kRows;
}

std::string_view described(const Input& input) {
  constexpr std::array<std::string_view, 3> kNames{"plain text", "rows", "tokens"};
  return kNames[static_cast<size_t>(kind_of(input))];
}

/// A value of --format, or an extension.
std::optional<DataFormat> format_named(std::string_view name) {
  if (name == "text") return DataFormat::kText;
  if (name == "json" || name == "jsonl" || name == "ndjson" || name == "jsonlines") return DataFormat::kJson;
  if (name == "csv") return DataFormat::kCsv;
  if (name == "tsv") return DataFormat::kTsv;
  if (name == "tokens") return DataFormat::kTokens;
  return std::nullopt;
}

/// In lower case, with no dot, and under any ".gz".
std::string extension_of(const fs::path& path) {
  fs::path name = plain_key(path.filename().string());
  if (name.extension() == ".gz") name = name.stem();
  return name.has_extension() ? name.extension().string().substr(1) : "";
}

/// The papers that come with a data set.
bool is_about_data(const Input& input) {
  const std::string stem = plain_key(input.path.stem().string());
  return stem == "readme" || stem == "license" || stem == "dataset_info" || stem == "dataset_infos";
}

class InputLister {
 public:
  InputLister(const DataOptions& options, const NoticeCallback& on_notice)
      : options_(options), on_notice_(on_notice), decoder_(options.text), forced_(format_named(options.format)) {
    if (std::ranges::count(kDataFormats, options.format) == 0) {
      refuse("unknown format {}: --format takes {}", quote(options.format), fmt::join(kDataFormats, ", "));
    }
  }

  void add(const fs::path& path) {
    std::error_code ignored;
    if (path != "-" && fs::is_directory(path, ignored)) return add_folder(path);
    Input input = Input::open(path, options_);
    const std::string start = start_of(input);
    if (const auto format = options_.text.raw ? std::nullopt : recognize_format(start)) {
      refuse("{} is {}, not text; {}", input.name, format->name, format->remedy);
    }
    input.format = format_of(input, extension_of(path), start);
    inputs_.push_back(std::move(input));
  }

  std::vector<Input> finish() && {
    for (const std::string& line : notes_.lines()) notify(on_notice_, "{}", line);
    for (const Input& input : inputs_) {
      if (kind_of(input) == kind_of(inputs_[0])) continue;
      refuse(
          "{} holds {}, but {} holds {}; name the files of one kind, or give --format text to read all as plain text",
          inputs_[0].name, described(inputs_[0]), input.name, described(input));
    }
    return std::move(inputs_);
  }

 private:
  static std::string start_of(const Input& input) {
    std::string start;
    ByteReader(input).append_to(start, kSniffedBytes);
    return start;
  }

  [[nodiscard]] DataFormat format_of(const Input& input, std::string_view extension, std::string_view start) const {
    if (forced_) return *forced_;
    if (options_.text.raw) return DataFormat::kText;
    if (has_token_header(start) || extension == "bin") return DataFormat::kTokens;
    if (!extension.empty()) return format_named(extension).value_or(DataFormat::kText);
    std::string text;
    try {
      TextReader(input, options_.text, kSniffedBytes).next(text);
    } catch (const InputError&) {
      // Reading it will say what is wrong, or take it as bytes.
      text = start;
    }
    if (starts_like_json(text)) return DataFormat::kJson;
    return starts_like_table(text) ? DataFormat::kCsv : DataFormat::kText;
  }

  /// Whether a file in a folder is passed over. Bare tokens cannot be told from other binary files.
  bool skips(const Input& input, std::string_view start) {
    if (const auto format = recognize_format(start)) {
      notes_.add(input.name, fmt::format("skipped as {}; {}", format->name, format->remedy));
      return true;
    }
    const bool is_bin = extension_of(input.path) == "bin";
    bool is_data = !decoder_.looks_binary(start);
    if (forced_ == DataFormat::kTokens) {
      is_data = is_bin || has_token_header(start);
    } else if (!forced_ && !options_.text.raw) {
      is_data = has_token_header(start) || (is_data && !is_bin);
    }
    if (!is_data)
      notes_.add(input.name, forced_ == DataFormat::kTokens ? "skipped as no token file" : "skipped as binary");
    return !is_data;
  }

  void add_folder(const fs::path& folder) {
    const FolderListing listing = list_folder(folder, options_.excluded);
    std::vector<Input> found;
    for (const fs::path& path : listing.files) {
      options_.stop_if_cancelled();
      Input input{quote_path(path), path};
      const std::string start = start_of(input);
      if (skips(input, start)) continue;
      input.format = format_of(input, extension_of(path), start);
      found.push_back(std::move(input));
    }
    const int64_t binary = std::ssize(listing.files) - std::ssize(found);
    const bool is_data_set =
        std::ranges::any_of(found, [](const Input& each) { return each.format != DataFormat::kText; });
    const size_t papers = is_data_set ? std::erase_if(found, is_about_data) : 0;

    std::vector<std::string> skipped;
    if (listing.hidden > 0) skipped.push_back(fmt::format("{} hidden", listing.hidden));
    if (binary > 0) skipped.push_back(fmt::format("{} binary", binary));
    if (papers > 0) skipped.push_back(fmt::format("{} about the data (a README or the like)", papers));
    if (listing.runs > 0) skipped.push_back(counted(listing.runs, "training run"));
    if (listing.others > 0) skipped.push_back(fmt::format("{} repeated, broken or special", listing.others));
    notify(on_notice_, "{}: read {}{}{}", quote_path(folder), counted(std::ssize(found), "file"),
           skipped.empty() ? "" : "; skipped ", fmt::join(skipped, ", "));
    std::ranges::move(found, std::back_inserter(inputs_));
  }

  const DataOptions& options_;
  const NoticeCallback& on_notice_;
  TextDecoder decoder_;
  std::optional<DataFormat> forced_;
  Notes notes_;
  std::vector<Input> inputs_;
};

}  // namespace

Corpus::Corpus(std::span<const fs::path> paths, DataOptions options, bool any_bytes, const NoticeCallback& on_notice)
    : options_(std::move(options)), any_bytes_(any_bytes) {
  if (paths.empty()) refuse("no data was given: name a file, a folder, or - for standard input");
  if (std::ranges::count(paths, fs::path("-")) > 1) refuse("standard input (-) can be read only once");
  name_ = paths[0] == "-" ? "standard input" : quote_path(paths[0]);
  if (paths.size() > 1) name_ += " or the rest of the data";
  InputLister lister(options_, on_notice);
  for (const fs::path& path : paths) lister.add(path);
  inputs_ = std::move(lister).finish();
}

Corpus::Kind Corpus::kind() const { return inputs_.empty() ? Kind::kText : kind_of(inputs_[0]); }

bool Corpus::is_taken_as_bytes(const Input& input) const {
  if (!any_bytes_ || !options_.text.encoding.empty()) return false;
  if (options_.text.raw) return true;
  try {
    TextReader reader(input, options_.text, kBlockBytes);
    for (std::string text; reader.next(text);) options_.stop_if_cancelled();
    return false;
  } catch (const InputError&) {
    return true;
  }
}

void Corpus::read_text(const TextCallback& on_text, Notes& notes) const {
  const Input* last = nullptr;
  bool needs_line_end = false;
  const auto pass_on = [&](const Input& input, std::string_view block) {
    options_.stop_if_cancelled();
    if (block.empty()) return;
    if (needs_line_end && last != &input) on_text(*last, "\n");
    on_text(input, block);
    last = &input;
    needs_line_end = !options_.text.raw && block.back() != '\n';
  };

  std::string block;
  for (const Input& input : inputs_) {
    if (!is_taken_as_bytes(input)) {
      TextReader reader(input, options_.text, kBlockBytes);
      while (reader.next(block)) pass_on(input, block);
      reader.report(notes);
      continue;
    }
    ByteReader reader(input);
    for (bool more = true; more; pass_on(input, block)) {
      block.clear();
      more = reader.append_to(block, kBlockBytes);
    }
    if (!options_.text.raw) notes.add(input.name, "not UTF-8 text, so taken as bytes (--encoding would convert it)");
  }
  if (last == nullptr) refuse("there is no text in {}: it has 0 tokens", name_);
}

void Corpus::read_records(const RecordCallback& on_record, Notes& notes) const {
  std::string text;
  for (const Input& input : inputs_) {
    const auto splitter =
        input.format == DataFormat::kJson ? json_splitter(input, on_record) : table_splitter(input, on_record, notes);
    TextReader reader(input, {options_.text.encoding}, kBlockBytes);
    while (reader.next(text)) {
      options_.stop_if_cancelled();
      splitter->push(text);
    }
    splitter->finish();
    reader.report(notes);
  }
}

}  // namespace whelp
