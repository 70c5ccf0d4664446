#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace whelp {

/// The CRC-32 of gzip and zip. `before` is that of the bytes that came earlier.
uint32_t crc32_of(std::string_view bytes, uint32_t before = 0);

/// Of all the parts in a row, on every core.
uint32_t crc32_of_all(std::span<const std::span<const std::byte>> parts);

/// XXH3's 64 bits, which are the same on every system and in every release.
uint64_t hash_of(std::string_view bytes);

/// A name for what a cache keeps under this key: XXH3's 128 bits, in hexadecimal.
std::string cache_name(std::string_view key);

}  // namespace whelp
