#pragma once

#include <cstdint>
#include <vector>

namespace whelp {

/// A dense, row-major array in the host's memory. It is a copy, so it outlives the model or the trainer that gave it.
struct Array {
  std::vector<int64_t> shape;
  std::vector<float> values;
};

}  // namespace whelp
