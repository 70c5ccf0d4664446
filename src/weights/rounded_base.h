#pragma once

#include <string>

#include "weights/source.h"

// A model whose matrices are rounded to blocks as they are read. They are the blocks of a plain export.

namespace whelp {

/// Those that have their type already, or have none, stay as they are. `source` outlives the result.
StoredWeights rounded_weights(const TensorSource& source, BlockTypes types);

/// Differs if a weight would get another type, or whelp rounds in another way. It rounds only a sample of each matrix,
/// so it says little of the weights themselves.
std::string rounding_fingerprint(const TensorSource& source, const Architecture& model);

}  // namespace whelp
