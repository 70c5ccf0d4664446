#pragma once

#include <string>

#include "models/families/llama.h"

namespace whelp {

/// `shape` is one of finetune_shapes(), a config.json, or a folder that holds one.
LlamaConfig config_of_shape(const std::string& shape);

}  // namespace whelp
