#pragma once

#include "nn/scope.h"

namespace whelp {

/// An input that only some models have: for each token, the length of its whole text.
constexpr const char* kTextLengthsInput = "text lengths";

/// That input, if a pass needs it to tell whether a text is longer than `tokens`. A step of decoding never does, since
/// its token is its text's last.
inline Value text_lengths(const Pass& pass, int64_t tokens) {
  if (pass.length <= (pass.cache ? 1 : tokens)) return {};
  Graph& graph = pass.positions.graph();
  const auto known = graph.inputs.find(kTextLengthsInput);
  return known != graph.inputs.end() ? graph[known->second] : graph.input(kTextLengthsInput, pass.positions.type());
}

}  // namespace whelp
