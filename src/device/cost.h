#pragma once

#include <span>

#include "device/device.h"

namespace whelp {

/// The least work that an instruction can be done with.
struct Cost {
  /// With the `positions` of some packed sequences, attention counts only the keys that their tokens see.
  explicit Cost(const Instruction& instruction, std::span<const int32_t> positions = {});

  /// Those of matmuls alone. One in 8 bits counts half.
  double flops = 0;
  /// Each operand read or written once.
  double bytes = 0;
};

/// The rates that a device reaches on one large matmul and on one large sum.
struct Ceilings {
  Ceilings(Device& device, DType precision);

  /// Nothing can be much faster, unless its operands stay in a cache.
  [[nodiscard]] double floor_seconds(const Cost& cost) const;

  double flops_per_second = 0;
  double bytes_per_second = 0;
};

}  // namespace whelp
