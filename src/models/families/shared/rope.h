#pragma once

#include <optional>
#include <vector>

#include "models/config_reader.h"

namespace whelp {

/// Rotary position embeddings (RoPE).
struct Rope {
  /// Llama 3.1 reaches a longer context by rotating its slow pairs `factor` times slower still.
  struct Llama3Scaling {
    double factor = 8;
    /// Pairs that make fewer turns than the first in the original context are slowed, and those above the second are
    /// not.
    double low_frequency_factor = 1;
    double high_frequency_factor = 4;
    int64_t original_context = 8192;
  };

  /// Radians for each position, for each pair of a head.
  [[nodiscard]] std::vector<double> frequencies(int64_t head_size) const;

  double theta = 10000;
  std::optional<Llama3Scaling> scaling;
};

/// Refuses a kind of scaling that whelp lacks.
Rope read_rope(ConfigReader& file, int64_t context, double default_theta);

}  // namespace whelp
