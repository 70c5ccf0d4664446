#pragma once

#include <string_view>

namespace whelp::op {

/// What the passes need to know of an operation.
struct Traits {
  std::string_view name;
  /// The first output may be written over this input, when nothing reads it later.
  int reuses_input = -1;
  /// A bit for each output that kernels can add to instead of writing.
  unsigned addable_outputs = 0;
  /// It changes variables among its inputs, so it is never dropped, moved or run twice.
  bool mutates = false;
  /// All its outputs carry gradients, and not only the first.
  bool gradient_outputs = false;
};

}  // namespace whelp::op
