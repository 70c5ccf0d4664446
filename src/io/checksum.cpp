#include "io/checksum.h"

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>
#include <zlib.h>

#include <algorithm>
#include <vector>

#include "core/tasks.h"

namespace whelp {

uint32_t crc32_of(std::string_view bytes, uint32_t before) {
  if (bytes.empty()) return before;  // zlib starts afresh at a null pointer
  return static_cast<uint32_t>(crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

uint32_t crc32_of_all(std::span<const std::span<const std::byte>> parts) {
  constexpr size_t kTaskBytes = size_t{8} << 20;
  std::vector<std::string_view> pieces;
  for (const std::span<const std::byte> part : parts) {
    const std::string_view bytes(reinterpret_cast<const char*>(part.data()), part.size());
    for (size_t first = 0; first < bytes.size(); first += kTaskBytes) pieces.push_back(bytes.substr(first, kTaskBytes));
  }
  std::vector<uint32_t> sums(pieces.size());
  run_tasks(pieces.size(), 0, [&](size_t index) { sums[index] = crc32_of(pieces[index]); });
  uLong sum = 0;
  for (size_t i = 0; i < sums.size(); ++i) sum = crc32_combine(sum, sums[i], static_cast<z_off_t>(pieces[i].size()));
  return static_cast<uint32_t>(sum);
}

uint64_t hash_of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string cache_name(std::string_view key) {
  const XXH128_hash_t hash = XXH3_128bits(key.data(), key.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace whelp
