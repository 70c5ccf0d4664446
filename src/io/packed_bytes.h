#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "core/error.h"

// What the readers of compressed files share.

namespace whelp {

/// Fills a buffer as far as it can, and says how far. Less than all of it means that there is no more.
using ByteSource = std::function<size_t(std::span<char>)>;

/// Refuses a decompression bomb. Text packs 3 to 10 times, and rows that all repeat a long prompt about 100 times.
inline void check_expansion(std::string_view name, int64_t packed, int64_t unpacked) {
  constexpr int64_t kHarmlessBytes = 64 << 20;
  constexpr int64_t kMaxExpansion = 500;
  if (unpacked <= kHarmlessBytes || unpacked / kMaxExpansion <= packed) return;
  refuse(
      "{} unpacks to over {} MiB and {} times its size, as a decompression bomb does; if it is data, save it unpacked",
      name, kHarmlessBytes >> 20, kMaxExpansion);
}

}  // namespace whelp
