#include "io/gzip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace whelp {
namespace {

constexpr int kGzipWindowBits = 16 + MAX_WBITS;
constexpr size_t kBlockBytes = 1 << 16;

}  // namespace

Gunzip::Gunzip(ByteSource packed, std::string name)
    : packed_(std::move(packed)),
      name_(std::move(name)),
      stream_(std::make_unique<z_stream>()),
      block_(kBlockBytes, '\0') {
  if (inflateInit2(stream_.get(), kGzipWindowBits) != Z_OK) fail("zlib cannot start");
}

Gunzip::~Gunzip() { inflateEnd(stream_.get()); }

bool Gunzip::refill() {
  if (stream_->avail_in > 0) return true;
  stream_->next_in = reinterpret_cast<const Bytef*>(block_.data());
  stream_->avail_in = static_cast<uInt>(packed_(block_));
  packed_bytes_ += stream_->avail_in;
  return stream_->avail_in > 0;
}

bool Gunzip::start_member() {
  // Zeros may pad the last member.
  for (; refill() && *stream_->next_in == 0; --stream_->avail_in) ++stream_->next_in;
  in_member_ = stream_->avail_in > 0;
  if (in_member_) inflateReset(stream_.get());
  return in_member_;
}

size_t Gunzip::read(std::span<char> buffer) {
  size_t filled = 0;
  while (filled < buffer.size() && (in_member_ || start_member())) {
    refill();
    const size_t room = std::min(buffer.size() - filled, kBlockBytes);
    stream_->next_out = reinterpret_cast<Bytef*>(buffer.data() + filled);
    stream_->avail_out = static_cast<uInt>(room);
    const int status = inflate(stream_.get(), Z_NO_FLUSH);
    filled += room - stream_->avail_out;

    const int64_t offset = packed_bytes_ - stream_->avail_in;
    if (status == Z_STREAM_END) {
      in_member_ = false;
    } else if (status == Z_BUF_ERROR) {
      refuse("{} is a truncated gzip file: it ends at byte {}; copy or download it again", name_, offset);
    } else if (status != Z_OK) {
      refuse("{} is a damaged gzip file: {} near byte {}; copy or download it again", name_,
             stream_->msg != nullptr ? stream_->msg : zError(status), offset);
    }
  }
  return filled;
}

}  // namespace whelp
