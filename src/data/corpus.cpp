#include "data/corpus.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/system.h"
#include "data/folder_listing.h"
#include "formats/files.h"
#include "formats/gzip.h"
#include "formats/messages.h"
#include "formats/signatures.h"
#include "text/decoding.h"
#include "text/utf8.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// How much of a file in a folder decides whether it is text.
constexpr int64_t kSniffedBytes = 8192;
/// The text may take this share of the free memory. The rest is for its growth, its tokens and the model.
constexpr int64_t kMemoryShare = 4;

class CorpusReader {
 public:
  CorpusReader(const CorpusOptions& options, const NoticeCallback& on_notice)
      : options_(options), on_notice_(on_notice), decoder_(options.text, options.any_bytes) {}

  void add(const fs::path& path) {
    std::error_code ignored;
    if (path == "-") {
      add_file("standard input", read_standard_input(room()));
    } else if (fs::is_directory(path, ignored)) {
      add_folder(path);
    } else {
      add_file(quote_path(path), read_file(path, room()));
    }
  }

  Corpus finish() && {
    for (const auto& [change, files] : changes_) {
      const std::string others = files.count > 1 ? " and " + counted(files.count - 1, "other file") : "";
      notify(on_notice_, "{}{}: {}", files.first, others, change);
    }
    return std::move(corpus_);
  }

 private:
  /// A folder of a thousand files gives one notice for each kind of change.
  struct Tally {
    std::string first;
    int64_t count = 0;
  };

  [[nodiscard]] int64_t room() const { return std::max<int64_t>(max_bytes_ - std::ssize(corpus_.text), 0); }

  void note(const std::string& name, const std::string& change) {
    Tally& tally = changes_[change];
    if (tally.count++ == 0) tally.first = name;
  }

  void unpack(std::string& bytes, const std::string& name) const {
    if (is_gzip(bytes)) bytes = gunzip(bytes, room(), name);
  }

  void add_file(const std::string& name, std::string bytes) {
    unpack(bytes, name);
    if (const auto format = options_.text.raw ? std::nullopt : recognize_format(bytes)) {
      refuse("{} is {}, not text; {}", name, format->name, format->remedy);
    }
    add_text(name, std::move(bytes));
  }

  /// Whether a file in a folder is passed over, given its first bytes.
  bool skips(const std::string& name, std::string_view start) {
    if (const auto format = recognize_format(start)) {
      note(name, fmt::format("skipped as {}; {}", format->name, format->remedy));
      return true;
    }
    if (!decoder_.looks_binary(start)) return false;
    note(name, "skipped as binary");
    return true;
  }

  void add_folder(const fs::path& folder) {
    const FolderListing listing = list_folder(folder, options_.excluded);
    int64_t binary = 0;
    for (const fs::path& path : listing.files) {
      if (!add_if_text(path)) ++binary;
    }
    std::vector<std::string> skipped;
    if (listing.hidden > 0) skipped.push_back(fmt::format("{} hidden", listing.hidden));
    if (binary > 0) skipped.push_back(fmt::format("{} binary", binary));
    if (listing.runs > 0) skipped.push_back(counted(listing.runs, "training run"));
    if (listing.others > 0) skipped.push_back(fmt::format("{} repeated, broken or special", listing.others));
    notify(on_notice_, "{}: read {}{}{}", quote_path(folder), counted(std::ssize(listing.files) - binary, "file"),
           skipped.empty() ? "" : "; skipped ", fmt::join(skipped, ", "));
  }

  bool add_if_text(const fs::path& path) {
    const std::string name = quote_path(path);
    const std::string start = read_file_start(path, kSniffedBytes);
    if (!is_gzip(start) && skips(name, start)) return false;
    std::string bytes = read_file(path, room());
    unpack(bytes, name);
    if (is_gzip(start) && skips(name, std::string_view(bytes).substr(0, kSniffedBytes))) return false;
    add_text(name, std::move(bytes));
    return true;
  }

  void add_text(const std::string& name, std::string bytes) {
    const TextChanges changes = decoder_.decode(bytes, name);
    if (!changes.converted_from.empty()) note(name, fmt::format("converted from {}", changes.converted_from));
    if (changes.byte_order_mark) note(name, "dropped the byte-order mark");
    if (changes.line_ends) note(name, "changed CRLF or CR line ends to LF (--raw keeps them)");
    if (changes.kept_as_bytes) note(name, "not UTF-8 text, so taken as bytes (--encoding would convert it)");
    if (bytes.empty()) return;

    std::string& text = corpus_.text;
    if (!options_.text.raw && !text.empty() && text.back() != '\n') text += '\n';
    corpus_.sources.push_back({name, text.size()});
    if (text.empty()) {
      text = std::move(bytes);
    } else {
      text += bytes;
    }
  }

  const CorpusOptions& options_;
  const NoticeCallback& on_notice_;
  TextDecoder decoder_;
  int64_t max_bytes_ = available_host_memory() / kMemoryShare;
  std::map<std::string, Tally> changes_;
  Corpus corpus_;
};

}  // namespace

Corpus read_corpus(std::span<const fs::path> paths, const CorpusOptions& options, const NoticeCallback& on_notice) {
  if (paths.empty()) refuse("no data was given: name a text file, a folder, or - for standard input");
  if (std::ranges::count(paths, fs::path("-")) > 1) refuse("standard input (-) can be read only once");
  CorpusReader reader(options, on_notice);
  for (const fs::path& path : paths) reader.add(path);
  Corpus corpus = std::move(reader).finish();
  if (corpus.text.empty()) {
    refuse("there is no text in {}{}: it has 0 tokens", paths[0] == "-" ? "standard input" : quote_path(paths[0]),
           paths.size() > 1 ? " or the rest of the data" : "");
  }
  return corpus;
}

TokenArray tokenize(const Corpus& corpus, const Tokenizer& tokenizer) {
  try {
    return tokenizer.encode(corpus.text);
  } catch (const UnknownText& unknown) {
    const auto after = std::ranges::upper_bound(corpus.sources, unknown.offset(), {}, &Corpus::Source::offset);
    if (after == corpus.sources.begin()) throw;
    const Corpus::Source& source = *std::prev(after);
    refuse("{}, {}: {}; remove it, or use a model that was trained on bytes", source.name,
           line_and_column(std::string_view(corpus.text).substr(source.offset), unknown.offset() - source.offset),
           unknown.cause());
  }
}

}  // namespace whelp
