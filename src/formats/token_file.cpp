#include "formats/token_file.h"

#include <algorithm>
#include <fstream>
#include <random>
#include <vector>

#include "core/error.h"
#include "formats/messages.h"
#include "formats/signatures.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// Of 32-bit words: the magic number, the version, the number of ids, and zeros.
constexpr size_t kHeaderBytes = 1024;
constexpr size_t kVersionOffset = 4;
constexpr size_t kCountOffset = 8;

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
int check_header(std::string_view bytes, std::string_view name) {
  const Layout layout = read_number(bytes.data()) == kWide.magic ? kWide : kNarrow;
  if (bytes.size() < kHeaderBytes)
    refuse("{} is cut short at byte {}, in its header; get it again", name, bytes.size());
  if (const uint32_t version = read_number(&bytes[kVersionOffset]); version != layout.version) {
    refuse("{} is a token file of version {}, and whelp reads version {}", name, version, layout.version);
  }
  // The count wraps around in the largest files.
  const size_t held = (bytes.size() - kHeaderBytes) / layout.width;
  if (const uint32_t count = read_number(&bytes[kCountOffset]); count != static_cast<uint32_t>(held)) {
    refuse("{} is cut short or damaged: its header counts {} tokens, but it holds {}; get it again", name, count, held);
  }
  return layout.width;
}

void check_bare(std::string_view bytes, std::string_view name) {
  if (const auto format = recognize_format(bytes.substr(0, 4096))) {
    refuse("{} is {}, not a token file; {}", name, format->name, format->remedy);
  }
  if (bytes.starts_with("\x93NUMPY")) {
    refuse("{} is a NumPy file, not a token file; convert it with numpy.load(name).astype('uint16').tofile(out)", name);
  }
}

}  // namespace

bool has_token_header(std::string_view start) {
  return start.size() >= 4 && (read_number(start.data()) == kNarrow.magic || read_number(start.data()) == kWide.magic);
}

TokenFile::TokenFile(fs::path path) : path_(std::move(path)), file_(path_) {
  const std::string name = quote_path(path_);
  std::string_view bytes = file_.bytes();
  if (has_token_header(bytes)) {
    width_ = check_header(bytes, name);
    bytes.remove_prefix(kHeaderBytes);
  } else {
    check_bare(bytes, name);
  }
  if (bytes.size() % width_ != 0) {
    refuse("{} is cut short or is no token file: it ends at byte {}, inside an id of {} bytes", name,
           file_.bytes().size(), width_);
  }
  ids_ = {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

void TokenFile::check_ids(int64_t vocabulary) const {
  if (vocabulary >= int64_t{1} << (8 * width_)) return;
  // Through the mapping, every page would stay with the process.
  std::ifstream file(path_, std::ios::binary);
  const size_t header = file_.bytes().size() - ids_.size();
  file.seekg(static_cast<std::streamoff>(header));
  std::vector<char> block(1 << 20);
  for (size_t done = 0; done < ids_.size(); done += block.size()) {
    block.resize(std::min(block.size(), ids_.size() - done));
    if (!file.read(block.data(), std::ssize(block)))
      refuse("cannot read {} after byte {}", quote_path(path_), header + done);
    for (size_t at = 0; at < block.size(); at += width_) {
      const uint32_t id = width_ == 2 ? read_number(&block[at], 2) : read_number(&block[at], 4);
      if (id < vocabulary) continue;
      refuse("{}, byte {}: the id {} is outside the vocabulary of {} tokens; use the tokenizer that wrote the file",
             quote_path(path_), header + done + at, id, vocabulary);
    }
  }
}

TokenFileWriter::TokenFileWriter(fs::path path, int64_t vocabulary)
    : path_(std::move(path)),
      draft_(path_.parent_path() / fmt::format(".{}.{:08x}", path_.filename().string(), std::random_device()())),
      file_(draft_),
      width_(vocabulary <= 0x10000 ? kNarrow.width : kWide.width) {
  const Layout layout = width_ == kWide.width ? kWide : kNarrow;
  std::string header;
  append_number(header, layout.magic);
  append_number(header, layout.version);
  header.resize(kHeaderBytes);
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
