#pragma once

#include <array>
#include <cmath>
#include <numeric>

#include "core/blocks.h"
#include "core/host_tensor.h"
#include "core/random.h"

namespace whelp::testing {

/// Every bit is random but those of the f16 factors, which give weights of about this size.
inline HostTensor random_blocks(const TensorType& type, double magnitude, Random random) {
  HostTensor tensor = HostTensor::zeros(type);
  for (std::byte& byte : tensor.bytes) byte = static_cast<std::byte>(random.bits());
  visit_blocks(type.dtype, [&]<typename Block>(Block) {
    for (Block& block : tensor.as<Block>()) {
      const auto scale_by = [&](double factor) {
        block.d = F16::from(static_cast<float>(factor));
        if constexpr (kFormatOf<Block>.has_offsets) block.m = F16::from(static_cast<float>(factor * 3));
      };
      scale_by(1);
      std::array<float, kFormatOf<Block>.block> weights{};
      convert(&block, type.dtype, weights.data(), DType::f32, std::ssize(weights));
      const double squares = std::inner_product(weights.begin(), weights.end(), weights.begin(), 1.0);
      scale_by((random.below(2) == 0 ? magnitude : -magnitude) / std::sqrt(squares / weights.size()));
    }
  });
  return tensor;
}

}  // namespace whelp::testing
