#pragma once

#include <string>

#include "models/architecture.h"

namespace whelp {

/// `shape` is one of finetune_shapes(), a config.json, or a folder that holds one.
Architecture architecture_of_shape(const std::string& shape);

}  // namespace whelp
