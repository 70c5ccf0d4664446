#include "io/unzstd.h"

#include <zstd.h>
#include <zstd_errors.h>

#include <utility>

#include "core/error.h"

namespace whelp {

Unzstd::Unzstd(ByteSource packed, std::string name)
    : packed_(std::move(packed)),
      name_(std::move(name)),
      context_(ZSTD_createDCtx(), ZSTD_freeDCtx),
      block_(ZSTD_DStreamInSize(), '\0') {
  if (!context_) fail("zstd cannot start");
}

size_t Unzstd::read(std::span<char> buffer) {
  ZSTD_outBuffer out{buffer.data(), buffer.size(), 0};
  while (out.pos < out.size) {
    if (unread_.empty()) unread_ = {block_.data(), packed_(block_)};
    if (unread_.empty() && !in_frame_) break;
    ZSTD_inBuffer in{unread_.data(), unread_.size(), 0};
    const size_t filled = out.pos;
    const size_t status = ZSTD_decompressStream(context_.get(), &out, &in);
    if (ZSTD_getErrorCode(status) == ZSTD_error_frameParameter_windowTooLarge) {
      refuse("{} was packed with a window of over 128 MiB; unpack it with: zstd -d --long=31 FILE", name_);
    }
    if (ZSTD_isError(status) != 0) {
      refuse("{} is a damaged zstd file: {} after byte {}; copy or download it again", name_, ZSTD_getErrorName(status),
             offset_);
    }
    in_frame_ = status != 0;
    if (in_frame_ && unread_.empty() && out.pos == filled) {
      refuse("{} is a truncated zstd file: it ends at byte {}; copy or download it again", name_, offset_);
    }
    unread_ = unread_.subspan(in.pos);
    offset_ += in.pos;
  }
  return out.pos;
}

}  // namespace whelp
