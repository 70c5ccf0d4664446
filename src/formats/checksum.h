#pragma once

#include <cstdint>
#include <string_view>

namespace whelp {

/// The CRC-32 of gzip and zip. `before` is that of the bytes that came earlier.
uint32_t crc32_of(std::string_view bytes, uint32_t before = 0);

}  // namespace whelp
