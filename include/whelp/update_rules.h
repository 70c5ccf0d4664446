#pragma once

#include <variant>

// The optimizers' options, with PyTorch's defaults. docs/optimizers.md has the formulas.

namespace whelp {

struct AdamWRule {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  /// Adds ε to the root of the second moment before its bias is corrected.
  bool raw_epsilon = false;
};

struct SgdRule {
  double momentum = 0;
  double dampening = 0;
  /// It needs a momentum, and no dampening.
  bool nesterov = false;
};

struct AdagradRule {
  double epsilon = 1e-10;
};

struct LambRule {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-6;
};

/// For hidden matrices. Every other tensor gets AdamW.
struct MuonRule {
  double momentum = 0.95;
  bool nesterov = true;
  /// Of Newton-Schulz.
  int iterations = 5;
  AdamWRule adamw;
  /// AdamW's learning rate, as a multiple of Muon's.
  double adamw_rate_factor = 1;
};

using UpdateRule = std::variant<AdamWRule, SgdRule, AdagradRule, LambRule, MuonRule>;

/// How a dynamic loss scale moves. It stays within [1, 2^24].
struct LossScaling {
  double initial_scale = 65536;
  /// The scale doubles after this many steps in a row without an overflow.
  int growth_interval = 2000;
  /// What an overflow multiplies it by.
  double backoff = 0.5;
};

}  // namespace whelp
