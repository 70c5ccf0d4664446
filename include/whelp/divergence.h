#pragma once

#include <cstdint>

namespace whelp {

/// How far a model's predictions are from those of a reference, over the tokens that have a label.
struct Divergence {
  /// The mean of KL(reference ‖ model), in nats a token, and the standard error of that mean.
  double kl = 0;
  double kl_stderr = 0;
  /// The share of the tokens at which both have the same top token.
  double top_agreement = 0;
  /// In nats a token.
  double loss = 0;
  double reference_loss = 0;
  int64_t tokens = 0;
};

}  // namespace whelp
