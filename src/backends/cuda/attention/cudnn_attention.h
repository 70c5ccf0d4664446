#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backends/cuda/runtime/resources.h"

namespace whelp::cuda {

/// cuDNN's fused attention, for Attention and AttentionGrad instructions. Its header is very slow to compile, so it
/// stays behind this one.
class CudnnAttention {
 public:
  /// What it reads on the device besides the operands.
  struct Extras {
    /// Of its generator, if there is dropout.
    int64_t* seed;
    int64_t* offset;
    /// The length again for each sequence, if needs_lengths.
    int32_t* lengths;
    std::byte* workspace;
  };

  /// A partial last tile needs a padding mask. Left to itself, the front end makes one and uploads it from a
  /// temporary, which a captured graph would read long after it is gone.
  static bool needs_lengths(int64_t length) { return length % 128 != 0; }

  explicit CudnnAttention(bool deterministic);
  CudnnAttention(const CudnnAttention&) = delete;
  CudnnAttention& operator=(const CudnnAttention&) = delete;
  ~CudnnAttention();

  static std::string version();

  /// Nothing if cuDNN does not take the instruction. With dropout it takes both directions or neither.
  std::optional<int64_t> workspace_bytes(const op::Attention& attention, const Instruction& call);

  Launch compile(const op::Attention& attention, const Instruction& call, const Extras& extras);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace whelp::cuda
