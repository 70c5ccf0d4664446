#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <vector>

#include "graph/ops.h"

// What layers remember of earlier tokens while decoding. Code outside a model asks this, and never which model it is.

namespace whelp {

constexpr int32_t kNoWindow = op::Attention{}.window;

struct LayerMemory {
  enum class Kind : uint8_t {
    /// Keys and values for each token, in blocks of a pool. It can go back to any token that it still holds.
    kv_cache,
    /// BDH's recurrent state: of a fixed size however long the text, and with no way back. Each slot has variables of
    /// its own, which may be packed, or handed from one chunk of training to the next.
    state,
    /// A recurrent state that only decoding keeps, in a row of a pool. So sequences step together, and one can go back
    /// to a snapshot.
    pooled_state,
  };
  Kind kind = Kind::kv_cache;
  /// Of a KV cache: see op::Attention::window. Tokens that have left it are not kept.
  int32_t window = kNoWindow;
  /// In a longer text all the keys are others, those of its first tokens too; see op::Rotary::long_frequencies.
  std::optional<int64_t> longest_short_text;
};

struct ModelMemory {
  std::vector<LayerMemory> layers;

  [[nodiscard]] bool has_kv_cache() const { return has(LayerMemory::Kind::kv_cache); }
  [[nodiscard]] bool has_state() const { return has(LayerMemory::Kind::state); }
  [[nodiscard]] bool has_pooled_state() const { return has(LayerMemory::Kind::pooled_state); }
  /// A state is all that it keeps, so a text can go on past the context, or be cut into chunks that hand it on.
  [[nodiscard]] bool is_all_state() const { return has_state() && !has_kv_cache() && !has_pooled_state(); }

  /// The most tokens to which a text of so many can grow while what is remembered of it stays valid.
  [[nodiscard]] int64_t valid_until(int64_t tokens) const {
    int64_t most = std::numeric_limits<int64_t>::max();
    for (const LayerMemory& layer : layers) {
      if (layer.longest_short_text >= tokens) most = std::min(most, layer.longest_short_text.value_or(most));
    }
    return most;
  }

  /// Of the KV caches. Layers with the same window share a block table.
  [[nodiscard]] std::set<int32_t> windows() const {
    std::set<int32_t> windows;
    for (const LayerMemory& layer : layers) {
      if (layer.kind == LayerMemory::Kind::kv_cache) windows.insert(layer.window);
    }
    return windows;
  }

 private:
  [[nodiscard]] bool has(LayerMemory::Kind kind) const {
    return std::ranges::find(layers, kind, &LayerMemory::kind) != layers.end();
  }
};

}  // namespace whelp
