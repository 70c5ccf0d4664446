#include "models/fp8_weights.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/small_floats.h"
#include "core/tasks.h"
#include "graph/frozen_weights.h"

namespace whelp {
namespace {

/// Their floats stay in a core's cache.
constexpr int64_t kBlockElements = int64_t{1} << 16;

int64_t blocks_of(const TensorView& matrix) { return ceil_div(matrix.type.elements(), kBlockElements); }

/// Calls visit(the block's index, its elements in f32), on every core.
template <typename Visit>
void for_each_block(const TensorView& matrix, Visit visit) {
  run_tasks(blocks_of(matrix), 0, [&](size_t index) {
    const int64_t first = static_cast<int64_t>(index) * kBlockElements;
    const int64_t count = std::min(kBlockElements, matrix.type.elements() - first);
    visit(index, matrix.elements(first, count).to(DType::f32).template as<float>());
  });
}

/// Infinite if a weight is, which then spoils the loss as it would in any precision.
float largest_magnitude(const TensorView& matrix) {
  std::vector<float> of_blocks(blocks_of(matrix));
  for_each_block(matrix, [&](size_t index, std::span<const float> weights) {
    float largest = 0;
    for (const float weight : weights) largest = std::max(largest, std::abs(weight));
    of_blocks[index] = largest;
  });
  return std::ranges::max(of_blocks);
}

HostTensor codes_of(const TensorView& matrix, float scale) {
  HostTensor codes = HostTensor::zeros({DType::e4m3, matrix.type.shape});
  for_each_block(matrix, [&](size_t index, std::span<const float> weights) {
    std::ranges::transform(weights, &codes.as<E4m3>()[index * kBlockElements],
                           [factor = 1 / scale](float weight) { return E4m3::from(weight * factor); });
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
