#pragma once

#include <span>

#include "infer/inspector.h"
#include "whelp/trace.h"

namespace whelp {

/// Takes no more than Trace::kMostTokens, and a layer that exists. It leaves Trace::tokens empty.
Trace trace_layer(Inspector& inspector, std::span<const int32_t> tokens, int layer);

}  // namespace whelp
