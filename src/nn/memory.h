#pragma once

#include <algorithm>
#include <cstdint>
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
    /// A recurrent state: of a fixed size however long the text, and with no way back.
    state,
  };
  Kind kind = Kind::kv_cache;
  /// Of a KV cache: see op::Attention::window. Tokens that have left it are not kept.
  int32_t window = kNoWindow;
};

struct ModelMemory {
  std::vector<LayerMemory> layers;

  [[nodiscard]] bool has_kv_cache() const { return has(LayerMemory::Kind::kv_cache); }
  [[nodiscard]] bool has_state() const { return has(LayerMemory::Kind::state); }
  /// A state is all that it keeps, so a text can go on past the context, or be cut into chunks that hand it on.
  [[nodiscard]] bool is_all_state() const { return has_state() && !has_kv_cache(); }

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
