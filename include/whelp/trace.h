#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace whelp {

/// What one layer of a model does with a text.
struct Trace {
  static constexpr int64_t kMostTokens = 256;

  /// The bytes of each token, which may be only part of a character.
  std::vector<std::string> tokens;
  int heads = 0;
  /// [heads, tokens, tokens]: how much the token of a row attends to that of a column. In a transformer each row adds
  /// up to 1. BDH has no softmax, so its scores have any size and sign, and its diagonal is 0.
  std::vector<float> attention;
  /// In each head; 0 if the model is not BDH.
  int64_t neurons = 0;
  /// [tokens, heads, neurons]: how strongly each neuron fires, which is 0 if it does not.
  std::vector<float> firing;
};

}  // namespace whelp
