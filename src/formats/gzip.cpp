#include "formats/gzip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "core/error.h"

namespace whelp {

std::string gunzip(std::string_view packed, int64_t max_bytes, std::string_view source) {
  constexpr int kGzipWindowBits = 16 + MAX_WBITS;
  constexpr size_t kBlockBytes = 1 << 16;
  z_stream stream{};
  if (inflateInit2(&stream, kGzipWindowBits) != Z_OK) fail("zlib cannot start");
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> end_stream(&stream, inflateEnd);

  std::string contents;
  std::vector<char> block(kBlockBytes);
  for (size_t offset = 0;;) {
    const size_t offered = std::min(packed.size() - offset, kBlockBytes);
    stream.next_in = reinterpret_cast<const Bytef*>(packed.data() + offset);
    stream.avail_in = static_cast<uInt>(offered);
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = kBlockBytes;
    const int status = inflate(&stream, Z_NO_FLUSH);
    offset += offered - stream.avail_in;
    contents.append(block.data(), kBlockBytes - stream.avail_out);

    if (std::ssize(contents) > max_bytes) {
      refuse("{} is too large when unpacked: at most {} bytes can be read here", source, max_bytes);
    }
    if (status == Z_STREAM_END) {
      // Zeros may pad the last member.
      if (packed.find_first_not_of('\0', offset) == std::string_view::npos) return contents;
      inflateReset(&stream);
    } else if (status == Z_BUF_ERROR) {
      refuse("{} is a truncated gzip file: it ends at byte {}; copy or download it again", source, offset);
    } else if (status != Z_OK) {
      refuse("{} is a damaged gzip file: {} near byte {}; copy or download it again", source,
             stream.msg != nullptr ? stream.msg : zError(status), offset);
    }
  }
}

}  // namespace whelp
