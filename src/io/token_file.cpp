#include "io/token_file.h"

#include <algorithm>
#include <bitset>
#include <fstream>
#include <random>
#include <vector>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "io/signatures.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Of 32-bit words: the magic number, the version, the number of ids, and zeros.
constexpr size_t kHeaderBytes = 1024;
constexpr size_t kVersionOffset = 4;
constexpr size_t kCountOffset = 8;
/// The header's last words: this signature, the vocabulary's size, and the two halves of its hash.
constexpr std::string_view kMarkSignature = "whelp-v1";
constexpr size_t kMarkOffset = kHeaderBytes - kMarkSignature.size() - 12;

constexpr int64_t kSniffedBytes = 1 << 16;
constexpr int64_t kNarrowIds = 1 << 16;

Phrase retokenize() { return "use the model whose tokenizer wrote it, or make it anew with " + command("tokenize"); }

struct Layout {
  uint32_t magic;
  uint32_t version;
  int width;
};
constexpr Layout kNarrow{20240520, 1, 2};
constexpr Layout kWide{20240801, 7, 4};

uint32_t read_number(const void* bytes, int width = 4) {
  uint32_t number = 0;
  for (int i = 0; i < width; ++i) number |= uint32_t{static_cast<const uint8_t*>(bytes)[i]} << (8 * i);
  return number;
}

void append_number(std::string& bytes, uint32_t number, int width = 4) {
  for (int i = 0; i < width; ++i) bytes += static_cast<char>(number >> (8 * i));
}

/// The width of the ids.
int check_header(std::string_view bytes, int64_t file_bytes, std::string_view name) {
  const Layout layout = read_number(bytes.data()) == kWide.magic ? kWide : kNarrow;
  if (bytes.size() < kHeaderBytes)
    refuse("{} is cut short at byte {}, in its header; get it again", name, bytes.size());
  if (const uint32_t version = read_number(&bytes[kVersionOffset]); version != layout.version) {
    refuse("{} is a token file of version {}, and whelp reads version {}", name, version, layout.version);
  }
  // The count wraps around in the largest files.
  const size_t held = (file_bytes - kHeaderBytes) / layout.width;
  if (const uint32_t count = read_number(&bytes[kCountOffset]); count != static_cast<uint32_t>(held)) {
    refuse("{} is cut short or damaged: its header counts {} tokens, but it holds {}; get it again", name, count, held);
  }
  return layout.width;
}

std::optional<TokenizerMark> read_mark(std::string_view header) {
  if (!header.substr(kMarkOffset).starts_with(kMarkSignature)) return std::nullopt;
  const char* words = &header[kMarkOffset + kMarkSignature.size()];
  return TokenizerMark{read_number(words), read_number(words + 4) | uint64_t{read_number(words + 8)} << 32};
}

/// Wider ids, if read as 16 bits each, are followed by zeros, or by the few values that a vocabulary reaches up there.
bool seems_wide(std::string_view bytes) {
  constexpr size_t kFewestIds = 8;
  constexpr uint32_t kHighest = 3;
  uint32_t low = 0;
  uint32_t high = 0;
  for (size_t at = 0; at + 4 <= bytes.size(); at += 4) {
    low = std::max(low, read_number(&bytes[at], 2));
    high = std::max(high, read_number(&bytes[at + 2], 2));
  }
  return bytes.size() >= 4 * kFewestIds && (high == 0 ? low > 0 : high <= kHighest && low > 0xff);
}

void check_bare(std::string_view bytes, std::string_view name) {
  if (const auto format = recognize_format(bytes.substr(0, 4096))) {
    refuse("{} is {}, not a token file; {}", name, format->name, format->remedy);
  }
  if (bytes.starts_with("\x93NUMPY")) {
    refuse("{} is a NumPy file, not a token file; convert it with numpy.load(name).astype('uint16').tofile(out)", name,
           command("tokenize"));
  }
  if (seems_wide(bytes)) {
    refuse(
        "{} seems to hold ids of 32 bits or more, but a token file with no header has 16-bit ids; make it anew with "
        "{}, or if no id is above 65535, convert it with numpy.fromfile(name, "
        "'uint32').astype('uint16').tofile(out)",
        name, command("tokenize"));
  }
}

}  // namespace

bool has_token_header(std::string_view start) {
  return start.size() >= 4 && (read_number(start.data()) == kNarrow.magic || read_number(start.data()) == kWide.magic);
}

TokenFile::TokenFile(fs::path path, bool stays_open) : path_(std::move(path)), file_(path_), stamp_(file_->stamp()) {
  const std::string name = quote_path(path_);
  std::string start(std::min(stamp_.bytes, kSniffedBytes), '\0');
  read(0, std::as_writable_bytes(std::span(start)));
  if (has_token_header(start)) {
    width_ = check_header(start, stamp_.bytes, name);
    header_bytes_ = kHeaderBytes;
    mark_ = read_mark(start);
  } else {
    check_bare(start, name);
  }
  if (stamp_.bytes % width_ != 0) {
    refuse("{} is cut short or is no token file: it ends at byte {}, inside an id of {} bytes", name, stamp_.bytes,
           width_);
  }
  if (!stays_open) file_.reset();
}

void TokenFile::read(int64_t offset, std::span<std::byte> bytes) const {
  std::optional<RandomAccessFile> reopened;
  const RandomAccessFile& file = file_ ? *file_ : reopened.emplace(path_);
  file.read(header_bytes_ + offset, bytes);
  if (const FileStamp now = file.stamp(); now.bytes != stamp_.bytes || now.modified != stamp_.modified) {
    fail("{} {} while it was in use; leave a token file as it is until the run ends", quote_path(path_),
         now.bytes < stamp_.bytes ? "shrank" : "changed");
  }
}

void TokenFile::check_ids(int64_t vocabulary) const {
  const std::string name = quote_path(path_);
  if (!mark_ && width_ == kNarrow.width && vocabulary > kNarrowIds) {
    refuse("{} holds 16-bit ids, but the model's tokenizer has {} tokens and needs 32; {}", name, vocabulary,
           retokenize());
  }
  uint32_t largest = 0;
  std::bitset<256> small_ids;
  std::vector<std::byte> block(1 << 20);
  for (int64_t done = 0, bytes = size() * width_; done < bytes; done += std::ssize(block)) {
    block.resize(std::min(std::ssize(block), bytes - done));
    read(done, block);
    for (int64_t at = 0; at < std::ssize(block); at += width_) {
      const uint32_t id = width_ == 2 ? read_number(&block[at], 2) : read_number(&block[at], 4);
      largest = std::max(largest, id);
      if (largest < small_ids.size()) small_ids[id] = true;
      if (id < vocabulary) continue;
      refuse("{}, byte {}: the id {} is outside the vocabulary of {} tokens; {}", name, header_bytes_ + done + at, id,
             vocabulary, retokenize());
    }
  }
  // A long text with a whole alphabet, in which a large tokenizer would have merged nothing.
  if (!mark_ && largest < small_ids.size() && small_ids.count() >= 26 && size() >= 10'000 && vocabulary >= 10'000) {
    refuse("{} seems to hold characters or bytes: no id is above {}, and the model's tokenizer has {} tokens; {}", name,
           largest, vocabulary, retokenize());
  }
}

TokenFileWriter::TokenFileWriter(fs::path path, TokenizerMark tokenizer)
    : path_(std::move(path)),
      draft_(path_.parent_path() / fmt::format(".{}.{:08x}", path_.filename().string(), std::random_device()())),
      file_(draft_),
      width_(tokenizer.vocabulary <= kNarrowIds ? kNarrow.width : kWide.width) {
  const Layout layout = width_ == kWide.width ? kWide : kNarrow;
  std::string header;
  append_number(header, layout.magic);
  append_number(header, layout.version);
  header.resize(kMarkOffset);
  header += kMarkSignature;
  append_number(header, tokenizer.vocabulary);
  append_number(header, static_cast<uint32_t>(tokenizer.hash));
  append_number(header, static_cast<uint32_t>(tokenizer.hash >> 32));
  file_.write(header);
}

void TokenFileWriter::append(std::span<const uint8_t> ids, int width) {
  size_ += std::ssize(ids) / width;
  if (width == width_) return file_.write(std::as_bytes(ids));
  std::string converted;
  for (size_t at = 0; at < ids.size(); at += width) append_number(converted, read_number(&ids[at], width), width_);
  file_.write(converted);
}

void TokenFileWriter::commit() {
  file_.commit();
  std::string count;
  append_number(count, static_cast<uint32_t>(size_));
  try {
    std::fstream draft(draft_, std::ios::binary | std::ios::in | std::ios::out);
    if (!(draft.seekp(kCountOffset) << count << std::flush)) fail("cannot write the header of {}", quote_path(path_));
    LogFile(draft_, int64_t{kHeaderBytes} + size_ * width_).sync();
    fs::rename(draft_, path_);
  } catch (...) {
    std::error_code ignored;
    fs::remove(draft_, ignored);
    throw;
  }
}

}  // namespace whelp
