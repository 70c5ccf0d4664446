#include "quant/round_to_blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/tasks.h"
#include "quant/rounding.h"

namespace whelp {
namespace {

/// About so many weights make a task, whose floats stay in the L2 cache.
constexpr int64_t kTaskWeights = 1 << 15;

void round_weights(std::span<const float> weights, DType type, std::span<const float> importance, std::byte* target) {
  const LowBitLayout format = format_of(type);
  std::array<int8_t, 256> codes{};
  for (const BlockScales& scales : choose_scales(type, weights, importance)) {
    for (int first = 0; first < format.block; first += format.group) {
      const Levels levels = levels_of(type, scales, first);
      for (int i = first; i < first + format.group; ++i) codes[i] = static_cast<int8_t>(levels.code(weights[i]));
    }
    pack_block(type, scales, codes, target);
    weights = weights.subspan(format.block);
    target += format.block_bytes;
  }
}

}  // namespace

void check_weights(std::span<const float> weights, DType type, std::string_view name) {
  const float limit =
      type == DType::f32 ? std::numeric_limits<float>::max() : F16::largest() * (type == DType::q8_0 ? 127.0F : 1.0F);
  const auto fits = [limit](float weight) { return std::abs(weight) <= limit; };
  // A count vectorizes, and a search does not.
  if (std::ranges::count_if(weights, fits) == std::ssize(weights)) return;
  const float weight = *std::ranges::find_if_not(weights, fits);
  if (!std::isfinite(weight)) {
    refuse("the weights of '{}' hold {}; use a model whose training did not diverge", name, weight);
  }
  refuse("the weights of '{}' hold {}, but {} ends at {}; {} keeps them as they are", name, weight, type, limit,
         command("export", {option("format", "hf")}));
}

HostTensor round_to_blocks(const TensorView& matrix, DType type, std::string_view name,
                           std::span<const float> importance) {
  const int64_t rows = matrix.type.rows();
  const int64_t columns = matrix.type.columns();
  if (columns % block_of(type) != 0) fail("the rows of '{}' are not whole blocks of {}", name, type);
  HostTensor result = HostTensor::zeros({type, matrix.type.shape});
  const int64_t task_rows = ceil_div(kTaskWeights, columns);
  run_tasks(ceil_div(rows, task_rows), 0, [&](size_t task) {
    const int64_t first = static_cast<int64_t>(task) * task_rows;
    const HostTensor floats = matrix.rows(first, std::min(task_rows, rows - first)).to(DType::f32);
    std::byte* target = &result.bytes[first * result.type.row_bytes()];
    check_weights(floats.as<float>(), type, name);
    if (is_blocks(type)) return round_weights(floats.as<float>(), type, importance, target);
    convert(floats.bytes.data(), DType::f32, target, type, floats.type.elements());
  });
  return result;
}

}  // namespace whelp
