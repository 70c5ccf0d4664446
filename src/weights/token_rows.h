#pragma once

#include <span>

#include "device/runtime.h"
#include "models/trainable_tokens.h"

namespace whelp {

/// In f32, with the trainable rows of these tokens added.
HostTensor read_token_table(const Runtime& runtime, const Parameter& table, std::span<const int32_t> tokens);

/// In f32.
HostTensor gather_rows(const TensorView& table, std::span<const int32_t> tokens);
/// Of floats or blocks, with zeros in these rows.
HostTensor without_rows(const TensorView& table, std::span<const int32_t> tokens);
void replace_rows(HostTensor& table, std::span<const int32_t> tokens, const TensorView& rows);

}  // namespace whelp
