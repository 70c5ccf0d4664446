#include "data/tokens/token_cache.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "io/checksum.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
static_assert(std::endian::native == std::endian::little);

struct Header {
  std::array<char, 8> magic{'w', 'h', 'e', 'l', 'p', 't', 'o', 'k'};
  uint32_t version = kTokenCacheVersion;
  uint32_t width = 0;
};

struct Footer {
  int64_t tokens = 0;
  int64_t rows = 0;
  int64_t answers = 0;
  int64_t json_bytes = 0;
  uint32_t has_chats = 0;
  /// Of all bytes before it.
  uint32_t crc = 0;
};

constexpr int64_t kWord = sizeof(int64_t);
constexpr int64_t kFrameBytes = sizeof(Header) + sizeof(Footer);

template <typename Plain>
std::string_view bytes_of(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// A cache file, on disk or in memory.
class Stored {
 public:
  explicit Stored(const fs::path& path) {
    const auto file = std::make_shared<const RandomAccessFile>(path);
    read_ = [file](int64_t offset, std::span<std::byte> bytes) { file->read(offset, bytes); };
    size_ = file->stamp().bytes;
  }

  explicit Stored(std::string contents) : size_(std::ssize(contents)) {
    read_ = [all = std::make_shared<const std::string>(std::move(contents))](int64_t offset,
                                                                             std::span<std::byte> bytes) {
      all->copy(reinterpret_cast<char*>(bytes.data()), bytes.size(), offset);
    };
  }

  [[nodiscard]] bool has_right_frame() const {
    if (size_ < kFrameBytes) return false;
    const Header head = header();
    const Footer foot = footer();
    if (head.magic != Header{}.magic || head.version != kTokenCacheVersion) return false;
    if (head.width != 1 && head.width != 2 && head.width != 4) return false;
    for (const int64_t count : {foot.tokens, foot.rows, foot.answers, foot.json_bytes}) {
      if (count < 0 || count > size_) return false;
    }
    return kFrameBytes + foot.tokens * head.width + (2 * foot.rows + foot.answers) * kWord + foot.json_bytes == size_;
  }

  [[nodiscard]] bool has_right_checksum(const DataOptions& options) const {
    constexpr int64_t kBlockBytes = 1 << 20;
    uint32_t crc = 0;
    for (int64_t offset = 0, end = size_ - int64_t{sizeof crc}; offset < end;) {
      options.stop_if_cancelled();
      const std::vector<char> block = take<char>(offset, std::min(kBlockBytes, end - offset));
      crc = crc32_of({block.data(), block.size()}, crc);
    }
    return crc == footer().crc;
  }

  /// All but the ids is loaded.
  [[nodiscard]] Prepared prepared() const {
    struct Tables {
      std::vector<int64_t> row_ends;
      std::vector<uint64_t> row_hashes;
      std::vector<int64_t> answers;
    };
    const auto width = static_cast<int>(header().width);
    const Footer foot = footer();
    int64_t offset = int64_t{sizeof(Header)} + foot.tokens * width;
    const auto tables = std::make_shared<const Tables>(Tables{
        take<int64_t>(offset, foot.rows), take<uint64_t>(offset, foot.rows), take<int64_t>(offset, foot.answers)});
    const auto about = nlohmann::json::parse(take<char>(offset, foot.json_bytes));
    Prepared result{.row_ends = tables->row_ends,
                    .row_hashes = tables->row_hashes,
                    .answers = tables->answers,
                    .has_chats = foot.has_chats != 0,
                    .has_bare_prompts = about.value("has_bare_prompts", false),
                    .source_rows = about.at("source_rows"),
                    .skips = about.at("skips"),
                    .owner = tables};
    for (const auto& notice : about.at("notices"))
      result.notices.push_back(deserialize_phrase(notice.get<std::string>()));
    for (const auto& [cause, count] : result.skips) result.skipped_rows += count;
    result.tokens.append(read_, sizeof(Header), foot.tokens, width);
    return result;
  }

 private:
  /// Moves `offset` past what it reads.
  template <typename Plain>
  std::vector<Plain> take(int64_t& offset, int64_t count) const {
    std::vector<Plain> values(count);
    read_(offset, std::as_writable_bytes(std::span(values)));
    offset += count * int64_t{sizeof(Plain)};
    return values;
  }

  [[nodiscard]] Header header() const {
    int64_t offset = 0;
    return take<Header>(offset, 1).front();
  }

  [[nodiscard]] Footer footer() const {
    int64_t offset = size_ - int64_t{sizeof(Footer)};
    return take<Footer>(offset, 1).front();
  }

  TokenChain::Reader read_;
  int64_t size_ = 0;
};

template <typename Call>
auto storing(const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    throw CannotStore(error.message());
  }
}

}  // namespace

std::optional<Prepared> open_cached(const fs::path& path, const DataOptions& options) {
  std::optional<Stored> file;
  try {
    file.emplace(path);
  } catch (const InputError&) {
    return std::nullopt;
  }
  if (!file->has_right_frame() || !file->has_right_checksum(options)) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return file->prepared();
}

void make_private(const fs::path& folder) {
  storing([&] { create_folder(folder); });
  std::error_code error;
  fs::permissions(folder, fs::perms::owner_all, error);
  if (error) throw CannotStore(fmt::format("cannot make {} private: {}", quote_path(folder), error.message()));
}

void trim_cache(const fs::path& folder, int64_t max_bytes) {
  using namespace std::chrono_literals;
  const fs::file_time_type now = fs::file_time_type::clock::now();
  std::vector<std::tuple<fs::file_time_type, int64_t, fs::path>> files;
  int64_t total = 0;
  // Other runs add and remove files meanwhile, and what cannot be removed does no harm but take room.
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const auto size = static_cast<int64_t>(entry->file_size(error));
    const fs::file_time_type used = error ? now : entry->last_write_time(error);
    if (error) continue;
    if (entry->path().extension() == ".tokens") {
      files.emplace_back(used, size, entry->path());
      total += size;
    } else if (entry->path().extension() == ".whelp-partial" && now - used > 1h) {
      fs::remove(entry->path(), error);
    }
  }
  std::ranges::sort(files);
  for (const auto& [used, size, path] : files) {
    if (total > max_bytes && now - used > 1min && fs::remove(path, error)) total -= size;
  }
}

TokenWriter::TokenWriter(fs::path path, int64_t vocabulary, int64_t memory_bytes)
    : path_(std::move(path)),
      memory_bytes_(memory_bytes),
      buffer_(bytes_of(Header{.width = static_cast<uint32_t>(TokenArray(vocabulary).span().width())})) {}

void TokenWriter::append(const TokenArray& tokens) {
  const std::span<const uint8_t> bytes = tokens.span().bytes();
  write({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  tokens_ += tokens.size();
}

void TokenWriter::add_row(int64_t length, std::span<const int64_t> answers, bool is_chat, uint64_t hash) {
  const int64_t start = row_ends_.empty() ? 0 : row_ends_.back();
  row_ends_.push_back(start + length);
  row_hashes_.push_back(hash);
  for (const int64_t bound : answers) answers_.push_back(start + bound);
  has_chats_ = has_chats_ || is_chat;
  has_bare_prompts_ = has_bare_prompts_ || (!is_chat && answers.front() > 0);
}

void TokenWriter::count_source_row(const std::string& skipped) {
  ++source_rows_;
  if (!skipped.empty()) ++skips_[skipped];
}

void TokenWriter::write(std::string_view bytes) {
  buffer_.append(bytes);
  if (std::ssize(buffer_) > memory_bytes_) flush();
}

void TokenWriter::flush() {
  storing([&] {
    if (!file_) {
      if (path_.empty()) path_ = temporary_.emplace().path() / "tokens";
      file_.emplace(path_, Readers::kOwnerAlone);
    }
    file_->write(buffer_);
  });
  flushed_crc_ = crc32_of(buffer_, flushed_crc_);
  buffer_.clear();
}

Prepared TokenWriter::finish(const std::vector<Phrase>& notices) && {
  std::vector<std::string> stored(notices.size());
  std::ranges::transform(notices, stored.begin(), [](const Phrase& notice) { return serialize(notice); });
  const nlohmann::json about{
      {"notices", stored}, {"skips", skips_}, {"source_rows", source_rows_}, {"has_bare_prompts", has_bare_prompts_}};
  const std::string json = about.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  Footer footer{tokens_, rows(), std::ssize(answers_), std::ssize(json), has_chats_ ? 1U : 0U};
  for (const int64_t end : std::exchange(row_ends_, {})) write(bytes_of(end));
  for (const uint64_t hash : std::exchange(row_hashes_, {})) write(bytes_of(hash));
  for (const int64_t bound : std::exchange(answers_, {})) write(bytes_of(bound));
  write(json);
  buffer_.append(bytes_of(footer).substr(0, sizeof footer - sizeof footer.crc));
  footer.crc = crc32_of(buffer_, flushed_crc_);
  buffer_.append(bytes_of(footer.crc));

  if (!file_) return Stored(std::move(buffer_)).prepared();
  return storing([&] {
    file_->write(buffer_);
    file_->commit();
    const Stored file(path_);
    if (!file.has_right_frame()) fail("{} changed as it was written", quote_path(path_));
    return file.prepared();
  });
}

}  // namespace whelp
