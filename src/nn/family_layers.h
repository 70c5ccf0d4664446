#pragma once

#include "whelp/nn.h"

// Layers that built-in families need beyond those of whelp/nn.h.

namespace whelp::nn {

/// Each token's row of a second table, `scope / "weight"`. See Parameter::is_extra_embedding.
Value extra_embedding(const Scope& scope, int64_t width);

/// A number that a model's files hold under the scope's own name, and that is never trained.
Value scalar_buffer(const Scope& scope, float initial);

}  // namespace whelp::nn
