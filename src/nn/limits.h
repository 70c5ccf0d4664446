#pragma once

#include <cstdint>

// The largest sizes that a model may have.

namespace whelp {

constexpr int64_t kMaxVocabulary = 1 << 21;
constexpr int64_t kMaxContext = 1 << 20;
constexpr int64_t kMaxLayers = 1 << 10;
constexpr int64_t kMaxWidth = 1 << 16;

}  // namespace whelp
