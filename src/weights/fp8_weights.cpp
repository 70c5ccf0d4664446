#include "weights/fp8_weights.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/small_floats.h"
#include "core/tasks.h"
#include "quant/frozen_weights.h"

namespace whelp {
namespace {

/// They stay in a core's cache.
constexpr int64_t kBlockElements = int64_t{1} << 16;
constexpr uint16_t kSignBit = 0x8000;

int64_t blocks_of(const TensorView& matrix) { return ceil_div(matrix.type.elements(), kBlockElements); }

/// Weights are read in 16 bits, which are few enough to look each code up in a table.
DType half_of(const TensorView& matrix) { return matrix.type.dtype == DType::f16 ? DType::f16 : DType::bf16; }

float value_of(uint16_t bits, DType half) { return half == DType::f16 ? F16{bits}.value() : Bf16{bits}.value(); }

/// Calls visit(the block's index, the bits of its elements), on every core.
template <typename Visit>
void for_each_block(const TensorView& matrix, Visit visit) {
  run_tasks(blocks_of(matrix), 0, [&](size_t index) {
    const int64_t first = static_cast<int64_t>(index) * kBlockElements;
    const int64_t count = std::min(kBlockElements, matrix.type.elements() - first);
    visit(index, matrix.elements(first, count).to(half_of(matrix)).template as<uint16_t>());
  });
}

/// Not finite if a weight is not, which then spoils the loss as it would in any precision.
float largest_magnitude(const TensorView& matrix) {
  std::vector<uint16_t> of_blocks(blocks_of(matrix));
  for_each_block(matrix, [&](size_t index, std::span<const uint16_t> weights) {
    // Magnitudes are in the order of their bits.
    uint16_t largest = 0;
    for (const uint16_t bits : weights) largest = std::max<uint16_t>(largest, bits & ~kSignBit);
    of_blocks[index] = largest;
  });
  return value_of(std::ranges::max(of_blocks), half_of(matrix));
}

HostTensor codes_of(const TensorView& matrix, float scale) {
  std::vector<E4m3> table(size_t{1} << 16);
  for (size_t bits = 0; bits < table.size(); ++bits) {
    table[bits] = E4m3::from(value_of(static_cast<uint16_t>(bits), half_of(matrix)) / scale);
  }
  HostTensor codes = HostTensor::zeros({DType::e4m3, matrix.type.shape});
  for_each_block(matrix, [&](size_t index, std::span<const uint16_t> weights) {
    std::ranges::transform(weights, &codes.as<E4m3>()[index * kBlockElements],
                           [code_of = table.data()](uint16_t bits) { return code_of[bits]; });
  });
  return codes;
}

}  // namespace

void write_in_fp8(Runtime& runtime, const std::map<VariableName, TensorView>& matrices) {
  std::map<VariableName, float> peaks;
  for (const auto& [name, matrix] : matrices) peaks[name] = largest_magnitude(matrix);
  for (const auto& [name, matrix] : matrices) {
    float peak = 0;
    for (const VariableName& part : runtime.stacked_with(name)) peak = std::max(peak, peaks.at(part));
    const float scale =
        std::max(std::exp2(std::ceil(std::log2(peak / E4m3::largest()))), op::AdvanceFp8Scalings::kLeastScale);
    runtime.write(name, codes_of(matrix, scale));
    runtime.write(frozen_scale_name(name.name), TensorView{{DType::f32, {1}}, std::as_bytes(std::span(&scale, 1))});
  }
}

}  // namespace whelp
