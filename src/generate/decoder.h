#pragma once

#include <span>
#include <vector>

#include "device/runtime.h"
#include "models/architecture.h"

namespace whelp {

/// Two plans that share a key-value cache: one takes a chunk of tokens, the other one token.
std::vector<Plan> plan_generation(Device& device, const Architecture& model, DType precision);

/// Runs a model over one sequence, remembering the keys and values of the tokens so far.
class CachedDecoder {
 public:
  /// `plans` are plan_generation's. The runtime already holds the weights.
  CachedDecoder(Runtime& runtime, std::span<const Plan> plans, const Architecture& model);

  /// Tokens that can still be fed.
  [[nodiscard]] int64_t room() const { return context_ - position_; }
  void reset() { position_ = 0; }

  /// Takes from 1 to room() tokens, and gives the f32 logits of the next, with their padding.
  HostTensor feed(std::span<const int32_t> tokens);

 private:
  void run(Executable& executable, int64_t length, std::span<const int32_t> tokens);

  int64_t context_;
  int64_t position_ = 0;
  Executable prefill_;
  Executable step_;
};

}  // namespace whelp
