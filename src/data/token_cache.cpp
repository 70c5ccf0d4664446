#include "data/token_cache.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <fstream>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "formats/checksum.h"
#include "formats/messages.h"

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
  int64_t notice_bytes = 0;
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

template <typename Plain>
Plain read_plain(std::string_view bytes) {
  Plain value;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

Footer footer_of(std::string_view bytes) { return read_plain<Footer>(bytes.substr(bytes.size() - sizeof(Footer))); }

int64_t whole_words(int64_t bytes) { return ceil_div(bytes, kWord) * kWord; }

bool has_right_frame(std::string_view bytes) {
  if (std::ssize(bytes) < kFrameBytes) return false;
  const auto header = read_plain<Header>(bytes);
  const Footer footer = footer_of(bytes);
  if (header.magic != Header{}.magic || header.version != kTokenCacheVersion) return false;
  if (header.width != 1 && header.width != 2 && header.width != 4) return false;
  for (const int64_t count : {footer.tokens, footer.rows, footer.answers, footer.notice_bytes}) {
    if (count < 0 || count > std::ssize(bytes)) return false;
  }
  const int64_t tables = (footer.rows + footer.answers) * kWord;
  return kFrameBytes + whole_words(footer.tokens * header.width) + tables + footer.notice_bytes == std::ssize(bytes);
}

bool has_right_checksum(std::string_view bytes, std::istream& file, const DataOptions& options) {
  uint32_t crc = 0;
  std::string block(1 << 20, '\0');
  for (size_t left = bytes.size() - sizeof crc; left > 0; left -= block.size()) {
    options.stop_if_cancelled();
    block.resize(std::min(block.size(), left));
    if (!file.read(block.data(), std::ssize(block))) return false;
    crc = crc32_of(block, crc);
  }
  return crc == footer_of(bytes).crc;
}

Prepared view_of(std::string_view bytes, std::shared_ptr<const void> owner, TokenChain::Opener open) {
  const auto width = static_cast<int>(read_plain<Header>(bytes).width);
  const Footer footer = footer_of(bytes);
  const auto* ids = reinterpret_cast<const uint8_t*>(bytes.data() + sizeof(Header));
  const auto* tables = reinterpret_cast<const int64_t*>(ids + whole_words(footer.tokens * width));
  Prepared prepared{.row_ends = {tables, tables + footer.rows},
                    .answers = {tables + footer.rows, tables + footer.rows + footer.answers},
                    .has_chats = footer.has_chats != 0,
                    .owner = std::move(owner)};
  prepared.tokens.append({{ids, ids + footer.tokens * width}, width}, std::move(open), sizeof(Header));
  std::string_view lines = bytes.substr(bytes.size() - sizeof(Footer) - footer.notice_bytes, footer.notice_bytes);
  for (size_t end = lines.find('\n'); end != std::string_view::npos; end = lines.find('\n')) {
    prepared.notices.emplace_back(lines.substr(0, end));
    lines.remove_prefix(end + 1);
  }
  return prepared;
}

/// Stays readable if it is removed.
struct OpenFile {
  explicit OpenFile(const fs::path& path) : mapping(path), stream(path, std::ios::binary) {}

  MappedFile mapping;
  std::ifstream stream;
};

Prepared view_of(const std::shared_ptr<OpenFile>& file) {
  return view_of(file->mapping.bytes(), file, [file] { return std::shared_ptr<std::istream>(file, &file->stream); });
}

template <typename Call>
auto storing(const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    throw CannotStore(error.what());
  }
}

}  // namespace

std::optional<Prepared> open_cached(const fs::path& path, const DataOptions& options) {
  std::shared_ptr<OpenFile> file;
  try {
    file = std::make_shared<OpenFile>(path);
  } catch (const InputError&) {
    return std::nullopt;
  }
  const std::string_view bytes = file->mapping.bytes();
  if (!has_right_frame(bytes) || !has_right_checksum(bytes, file->stream, options)) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return view_of(file);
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
  token_bytes_ += std::ssize(bytes);
}

void TokenWriter::add_row(int64_t length, std::span<const int64_t> answers, bool is_chat) {
  const int64_t start = row_ends_.empty() ? 0 : row_ends_.back();
  row_ends_.push_back(start + length);
  for (const int64_t bound : answers) answers_.push_back(start + bound);
  has_chats_ = has_chats_ || is_chat;
}

void TokenWriter::write(std::string_view bytes) {
  buffer_.append(bytes);
  if (std::ssize(buffer_) > memory_bytes_) flush();
}

void TokenWriter::flush() {
  storing([&] {
    if (!file_) {
      if (path_.empty()) path_ = temporary_.emplace().path() / "tokens";
      create_folder(path_.parent_path());
      file_.emplace(path_);
    }
    file_->write(buffer_);
  });
  flushed_crc_ = crc32_of(buffer_, flushed_crc_);
  buffer_.clear();
}

Prepared TokenWriter::finish(const std::vector<std::string>& notices) && {
  Footer footer{tokens_, rows(), std::ssize(answers_), 0, has_chats_ ? 1U : 0U};
  write(std::string(whole_words(token_bytes_) - token_bytes_, '\0'));
  for (const int64_t end : std::exchange(row_ends_, {})) write(bytes_of(end));
  for (const int64_t bound : std::exchange(answers_, {})) write(bytes_of(bound));
  for (const std::string& line : notices) {
    write(line + '\n');
    footer.notice_bytes += std::ssize(line) + 1;
  }
  buffer_.append(bytes_of(footer).substr(0, sizeof footer - sizeof footer.crc));
  footer.crc = crc32_of(buffer_, flushed_crc_);
  buffer_.append(bytes_of(footer.crc));

  if (!file_) {
    const auto bytes = std::make_shared<const std::string>(std::move(buffer_));
    return view_of(*bytes, bytes, {});
  }
  return storing([&] {
    file_->write(buffer_);
    file_->commit();
    const auto file = std::make_shared<OpenFile>(path_);
    if (!has_right_frame(file->mapping.bytes())) fail("{} changed as it was written", quote_path(path_));
    return view_of(file);
  });
}

}  // namespace whelp
