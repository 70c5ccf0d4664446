#include "data/tokens/preparation.h"

#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/mentions.h"
#include "core/system.h"
#include "core/tasks.h"
#include "data/rows/row_encoder.h"
#include "data/tokens/fingerprint.h"
#include "data/tokens/token_cache.h"
#include "io/checksum.h"
#include "io/signatures.h"
#include "io/token_file.h"
#include "text/streams.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// How much text the cores share at a time.
constexpr size_t kRoundBytes = 4 << 20;
/// Rows may each have keys of their own.
constexpr size_t kMaxUnreadColumns = 100;
/// Of the 1,024 files that a process may usually hold, on macOS 256.
constexpr size_t kMaxOpenTokenFiles = 64;
constexpr std::string_view kUnknownTextRemedy = "remove it, or use a model that was trained on bytes";

/// Reads the text again to say where a byte of it is, so that the first reading need not keep track.
[[noreturn]] void refuse_unknown(const Corpus& corpus, size_t offset, const std::string& cause) {
  const Input* current = nullptr;
  TextPosition position;
  Notes unheard;
  const auto seek = [&](const Input& input, std::string_view text) {
    if (std::exchange(current, &input) != &input) position = {};
    position.advance(text.substr(0, offset));
    if (offset < text.size()) {
      refuse("{}, {}: {}; {}", input.name, position, cause, kUnknownTextRemedy);
    }
    offset -= text.size();
  };
  corpus.read_text(seek, unheard);
  refuse("{}: {}", corpus.name(), cause);
}

void write_text(const Corpus& corpus, const Tokenizer& tokenizer, TokenWriter& writer, Notes& notes) {
  StreamEncoder encoder(tokenizer, {.special_tokens = corpus.options().special_tokens});
  // One small file would not keep the cores busy.
  std::string gathered;
  int64_t lost_bytes = 0;
  const auto take = [&](const Input& /*input*/, std::string_view text) {
    lost_bytes += tokenizer.lost_bytes(text);
    gathered.append(text);
    if (gathered.size() < kRoundBytes / 2) return;
    writer.append(encoder.push(gathered));
    gathered.clear();
  };
  try {
    corpus.read_text(take, notes);
    writer.append(encoder.push(gathered));
    writer.append(encoder.finish());
  } catch (const UnknownText& unknown) {
    refuse_unknown(corpus, encoder.encoded_bytes() + unknown.offset(), unknown.cause());
  }
  if (lost_bytes > 0) notes.add(corpus.name(), lost_bytes_notice(lost_bytes));
}

/// Records, and what has become of each.
struct Round {
  std::vector<Record> records;
  std::vector<RowReading> rows;
};

/// If several records are bad, it refuses the first.
Round encode_round(std::vector<Record> records, const RowEncoder& encoder) {
  std::vector<RowReading> rows(records.size());
  run_tasks(records.size(), 0, [&](size_t i) {
    try {
      rows[i] = encoder.read(records[i].json);
    } catch (const UnknownText& unknown) {
      refuse("{}: {}; {}", records[i].place(), unknown.cause(), kUnknownTextRemedy);
    } catch (const InputError& error) {
      refuse("{}: {}", records[i].place(), error);
    }
  });
  return {std::move(records), std::move(rows)};
}

/// Writes rows as they are encoded, and keeps account of what was left out.
class RowWriter {
 public:
  RowWriter(const Tokenizer& tokenizer, TokenWriter& writer, Notes& notes)
      : vocabulary_(tokenizer.size()), writer_(writer), notes_(notes) {}

  void add(const Round& round) {
    TokenArray tokens(vocabulary_);
    for (size_t i = 0; i < round.rows.size(); ++i) {
      const RowReading& row = round.rows[i];
      for (const EncodedRow& example : row.examples) {
        tokens.append(example.ids);
        writer_.add_row(std::ssize(example.ids), example.answers, example.is_chat, row.hash);
      }
      take_note(round.records[i], row);
    }
    writer_.append(tokens);
  }

  void finish(const std::string& corpus) {
    if (source_rows_ == 0) refuse("there are no rows in {}; {}", corpus, accepted_rows());
    if (writer_.rows() == 0) {
      refuse("there is nothing to learn in {}: none of its {} has a text, a completion or an assistant's message",
             corpus, counted(source_rows_, "row"));
    }
    if (!unread_columns_.empty()) notes_.add(corpus, unread_columns_notice(unread_columns_));
    if (lost_bytes_ > 0) notes_.add(corpus, lost_bytes_notice(lost_bytes_));
  }

 private:
  void take_note(const Record& record, const RowReading& row) {
    ++source_rows_;
    writer_.count_source_row(row.skipped);
    if (row.examples.empty()) notes_.add(record.place(), "skipped: " + row.skipped, "row");
    for (const Phrase& notice : row.notices) notes_.add(record.place(), notice, "row");
    if (unread_columns_.size() < kMaxUnreadColumns) {
      unread_columns_.insert(row.unread_columns.begin(), row.unread_columns.end());
    }
    lost_bytes_ += row.lost_bytes;
  }

  int64_t vocabulary_;
  TokenWriter& writer_;
  Notes& notes_;
  int64_t source_rows_ = 0;
  int64_t lost_bytes_ = 0;
  std::set<std::string> unread_columns_;
};

RowEncoder encoder_for(const Corpus& corpus, const Tokenizer& tokenizer) {
  return {tokenizer, corpus.options().special_tokens, corpus.options().rows};
}

void write_rows(const Corpus& corpus, const Tokenizer& tokenizer, TokenWriter& writer, Notes& notes) {
  const RowEncoder encoder = encoder_for(corpus, tokenizer);
  RowWriter rows(tokenizer, writer, notes);
  // One round is encoded while the next is read.
  std::future<Round> running;
  const auto collect = [&] {
    if (running.valid()) rows.add(running.get());
  };

  std::vector<Record> records;
  size_t bytes = 0;
  const auto launch = [&] {
    collect();
    running = std::async(std::launch::async, encode_round, std::exchange(records, {}), std::cref(encoder));
    bytes = 0;
  };
  const auto take = [&](Record record) {
    bytes += record.json.size() + sizeof record;
    records.push_back(std::move(record));
    if (bytes >= kRoundBytes) launch();
  };
  corpus.read_records(take, notes);
  launch();
  collect();
  rows.finish(corpus.name());
}

Prepared open_token_files(const Corpus& corpus, const Tokenizer& tokenizer) {
  Prepared prepared;
  size_t opened = 0;
  // Making one reads the whole vocabulary, and shards all have the same.
  std::optional<TokenizerMark> accepted;
  for (const Input& input : corpus.inputs()) {
    corpus.options().stop_if_cancelled();
    if (input.path.empty() || input.copy || is_compressed(read_file_start(input.path, 4))) {
      refuse(
          "{} holds tokens, which are read at random and so cannot be piped or compressed; save them as a plain file",
          input.name);
    }
    const auto file = std::make_shared<const TokenFile>(input.path, ++opened <= kMaxOpenTokenFiles);
    if (const auto& mark = file->mark(); mark && mark != accepted && *mark != mark_of(tokenizer, mark->vocabulary)) {
      refuse(
          "{} was written by another tokenizer, of {} tokens, than the model's, of {}; make it anew with {} and this "
          "model",
          input.name, mark->vocabulary, tokenizer.size(), command("tokenize"));
    }
    accepted = file->mark();
    file->check_ids(tokenizer.size());
    const auto read = [file](int64_t offset, std::span<std::byte> bytes) { file->read(offset, bytes); };
    prepared.tokens.append(read, 0, file->size(), file->width());
  }
  if (prepared.tokens.size() == 0) refuse("there are 0 tokens in {}", corpus.name());
  return prepared;
}

/// Named after all that decides the tokens and the notices. Empty for a pipe, and for data too small to be worth it.
fs::path cache_path(const Corpus& corpus, const Tokenizer& tokenizer, const CacheOptions& cache) {
  if (cache.folder.empty()) return {};
  std::string key;
  const auto add = [&](const auto&... parts) { ((key += fmt::format("{}{}", parts, '\0')), ...); };
  int64_t bytes = 0;
  for (const Input& input : corpus.inputs()) {
    if (input.path.empty() || input.copy) return {};
    const FileStamp file = stamp_of(input.path);
    add(input.name, static_cast<int>(input.format), file.device, file.inode, file.bytes, file.modified, file.changed);
    bytes += file.bytes;
  }
  // Unpacked and in 32-bit ids, a file may grow this much.
  constexpr int64_t kGrowth = 4;
  if (bytes * kGrowth <= cache.memory_bytes) return {};

  const DataOptions& options = corpus.options();
  const TokenRoles& roles = tokenizer.roles();
  add(kTokenCacheVersion, options.text.encoding, options.text.raw, options.special_tokens, options.format,
      corpus.name());
  add(tokenizer.tokenizer_json().dump());
  if (corpus.kind() == Corpus::Kind::kRows) add(encoder_for(corpus, tokenizer).cache_key());
  add(roles.begin.value_or(-1), roles.padding.value_or(-1), roles.unknown.value_or(-1),
      nlohmann::json{roles.ends, roles.first}.dump());
  return cache.folder / (cache_name(key) + ".tokens");
}

Prepared tokenize_into(const fs::path& path, const Corpus& corpus, const Tokenizer& tokenizer,
                       const CacheOptions& cache) {
  TokenWriter writer(path, tokenizer.size(), cache.memory_bytes);
  Notes notes;
  (corpus.kind() == Corpus::Kind::kRows ? write_rows : write_text)(corpus, tokenizer, writer, notes);
  return std::move(writer).finish(notes.lines());
}

Prepared tokenize_once(const Corpus& corpus, const Tokenizer& tokenizer, const CacheOptions& cache,
                       const NoticeCallback& on_notice) {
  if (const fs::path path = cache_path(corpus, tokenizer, cache); !path.empty()) {
    try {
      make_private(cache.folder);
      if (std::optional<Prepared> cached = open_cached(path, corpus.options())) return *std::move(cached);
      Prepared prepared = tokenize_into(path, corpus, tokenizer, cache);
      trim_cache(cache.folder, cache.max_bytes);
      return prepared;
    } catch (const CannotStore& error) {
      notify(on_notice, "the tokens are not cached, and go to a temporary file: {}", error);
    }
  }
  return tokenize_into({}, corpus, tokenizer, cache);
}

}  // namespace

fs::path token_cache_folder() {
  const fs::path folder = cache_folder();
  return folder.empty() ? folder : folder / "whelp" / "tokens";
}

Prepared prepare(const Corpus& corpus, const Tokenizer& tokenizer, const NoticeCallback& on_notice,
                 const CacheOptions& cache) {
  if (corpus.kind() == Corpus::Kind::kTokens) return open_token_files(corpus, tokenizer);
  Prepared prepared = tokenize_once(corpus, tokenizer, cache, on_notice);
  for (const Phrase& line : prepared.notices) notify(on_notice, "{}", line);
  return prepared;
}

}  // namespace whelp
