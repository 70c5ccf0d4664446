#pragma once

#include "backends/trial.h"

namespace whelp::testing {

struct RopeInputs {
  op::Rotary rope;
  Value positions, lengths;
};

/// With padding and a far position. An odd number of tokens gets every option too.
inline RopeInputs rope_inputs(Trial& t, int64_t tokens, int64_t head_size, int64_t pairs) {
  std::vector<double> positions = t.random_integers(tokens, -1, 40000);
  positions.back() = 1'000'003;
  RopeInputs inputs{{head_size, geometric_frequencies(pairs, 1e6)}};
  if (tokens % 2 == 1) {
    inputs.rope.scale = 1.25F;
    inputs.rope.original_context = 20000;
    inputs.rope.long_frequencies = geometric_frequencies(pairs, 50);
    inputs.rope.query_growth = 0.1F;
    // Each side of the limit, by the position and by the length.
    positions[0] = 19999;
    positions[1] = 20000;
    inputs.lengths = t.integers(t.random_integers(tokens, 19999, 20002));
  }
  inputs.positions = t.integers(positions);
  return inputs;
}

}  // namespace whelp::testing
