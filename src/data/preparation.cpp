#include "data/preparation.h"

#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/system.h"
#include "core/tasks.h"
#include "data/row_encoder.h"
#include "data/text_reader.h"
#include "data/token_cache.h"
#include "formats/sha256.h"
#include "formats/signatures.h"
#include "formats/token_file.h"
#include "text/streams.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// How much text the cores share at a time.
constexpr size_t kRoundBytes = 4 << 20;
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
      refuse("{}, line {}, column {}: {}; {}", input.name, position.line, position.column, cause, kUnknownTextRemedy);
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
  const auto take = [&](const Input& /*input*/, std::string_view text) {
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
}

/// Records, and what has become of each.
struct Round {
  std::vector<Record> records;
  std::vector<EncodedRow> rows;
};

/// If several records are bad, it refuses the first.
Round encode_round(std::vector<Record> records, const RowEncoder& encoder) {
  std::vector<EncodedRow> rows(records.size());
  run_tasks(records.size(), 0, [&](size_t i) {
    try {
      rows[i] = encoder.encode(parse_row(records[i].json));
    } catch (const UnknownText& unknown) {
      refuse("{}: {}; {}", records[i].place(), unknown.cause(), kUnknownTextRemedy);
    } catch (const InputError& error) {
      refuse("{}: {}", records[i].place(), error.what());
    }
  });
  return {std::move(records), std::move(rows)};
}

void write_rows(const Corpus& corpus, const Tokenizer& tokenizer, TokenWriter& writer, Notes& notes) {
  const RowEncoder encoder(tokenizer, corpus.options().special_tokens);
  int64_t skipped = 0;
  // One round is encoded while the next is read.
  std::future<Round> running;
  const auto collect = [&] {
    if (!running.valid()) return;
    const Round round = running.get();
    TokenArray tokens(tokenizer.size());
    for (size_t i = 0; i < round.rows.size(); ++i) {
      const EncodedRow& row = round.rows[i];
      if (row.answers.empty()) {
        notes.add(round.records[i].place(), "skipped, with no text or no answer to learn", "row");
        ++skipped;
      } else {
        tokens.append(row.ids);
        writer.add_row(std::ssize(row.ids), row.answers, row.is_chat);
      }
    }
    writer.append(tokens);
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

  if (writer.rows() > 0) return;
  if (skipped == 0) refuse("there are no rows in {}; {}", corpus.name(), kAcceptedRows);
  refuse("there is nothing to learn in {}: none of its {} has a text, a completion or an assistant's message",
         corpus.name(), counted(skipped, "row"));
}

Prepared map_token_files(const Corpus& corpus, const Tokenizer& tokenizer) {
  const auto files = std::make_shared<std::vector<TokenFile>>();
  Prepared prepared{.owner = files};
  for (const Input& input : corpus.inputs()) {
    corpus.options().stop_if_cancelled();
    if (input.path.empty() || input.copy || is_gzip(read_file_start(input.path, 3))) {
      refuse("{} holds tokens, which are mapped and so cannot be piped or compressed; save them as a plain file",
             input.name);
    }
    const TokenFile& file = files->emplace_back(input.path);
    file.check_ids(tokenizer.size());
    prepared.tokens.append(
        {file.bytes(), file.width()},
        [path = input.path] { return std::make_shared<std::ifstream>(path, std::ios::binary); },
        static_cast<int64_t>(fs::file_size(input.path) - file.bytes().size()));
  }
  if (prepared.tokens.size() == 0) refuse("there are 0 tokens in {}", corpus.name());
  return prepared;
}

/// Named after all that decides the tokens and the notices. Empty for a pipe, and for data too small to be worth it.
fs::path cache_path(const Corpus& corpus, const Tokenizer& tokenizer, const CacheOptions& cache) {
  if (cache.folder.empty()) return {};
  Sha256 key;
  const auto add = [&](const auto&... parts) { (key.add(fmt::format("{}{}", parts, '\0')), ...); };
  int64_t bytes = 0;
  for (const Input& input : corpus.inputs()) {
    if (input.path.empty() || input.copy) return {};
    const auto size = static_cast<int64_t>(fs::file_size(input.path));
    add(input.name, fs::canonical(input.path).string(), size, static_cast<int>(input.format),
        static_cast<int64_t>(fs::last_write_time(input.path).time_since_epoch().count()));
    bytes += size;
  }
  // Unpacked and in wide ids, a file may grow this much.
  constexpr int64_t kGrowth = 4;
  if (bytes * kGrowth <= cache.memory_bytes) return {};

  const DataOptions& options = corpus.options();
  const TokenRoles& roles = tokenizer.roles();
  add(kTokenCacheVersion, options.text.encoding, options.text.raw, options.special_tokens);
  add(tokenizer.tokenizer_json().dump(), tokenizer.chat_template().value_or(std::string(default_chat_template())));
  add(roles.begin.value_or(-1), roles.padding.value_or(-1), roles.unknown.value_or(-1),
      nlohmann::json{roles.ends, roles.first}.dump());
  return cache.folder / (std::move(key).finish() + ".tokens");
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
    if (std::optional<Prepared> cached = open_cached(path, corpus.options())) return *std::move(cached);
    try {
      Prepared prepared = tokenize_into(path, corpus, tokenizer, cache);
      trim_cache(cache.folder, cache.max_bytes);
      return prepared;
    } catch (const CannotStore& error) {
      notify(on_notice, "the tokens are not cached, and go to a temporary file: {}", error.what());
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
  if (corpus.kind() == Corpus::Kind::kTokens) return map_token_files(corpus, tokenizer);
  Prepared prepared = tokenize_once(corpus, tokenizer, cache, on_notice);
  for (const std::string& line : prepared.notices) notify(on_notice, "{}", line);
  return prepared;
}

}  // namespace whelp
