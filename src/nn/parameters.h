#pragma once

#include "nn/scope.h"

// Parameters that several layers declare alike.

namespace whelp {

/// It has the scope's own name, and stays in f32: near 1, bf16 moves in steps of 0.4%.
Value learned_vector(const Scope& scope, int64_t width, Parameter::Init init);

/// What a norm of `x` scales by: factor · (offset + weight), where the sum starts at 1 and is taken in f32.
Value norm_gain(const Scope& scope, Value x, int64_t width, float offset, double factor = 1);

/// Rows of zeros pad it to a size that suits tensor cores.
Value padded_table(const Scope& scope, const Parameter& table);

}  // namespace whelp
