#include "quant/round_to_blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <mutex>
#include <numeric>
#include <vector>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/tasks.h"
#include "quant/rounding.h"

namespace whelp {
namespace {

/// About so many weights make a task, whose floats stay in the L2 cache.
constexpr int64_t kTaskWeights = 1 << 16;
/// More would add much error, and only a block that rounding has ruined needs it.
constexpr float kMostStretch = 0.05F;
/// The columns of fewer rows differ by chance.
constexpr int64_t kLeastTellingRows = 32;

/// The least squared error shrinks weights, by 0.6% in q4_k, and that adds up over the layers as noise does not. This
/// stretches a block's units until its error is at right angles to its weights.
void undo_shrinking(BlockScales& scales, std::span<const float> weights, const float* rounded,
                    const float* importance) {
  // Sums in lanes vectorize, and have one order on every chip.
  std::array<float, 16> squares{};
  std::array<float, 16> products{};
  for (size_t first = 0; first < weights.size(); first += squares.size()) {
    for (size_t lane = 0; lane < squares.size(); ++lane) {
      const size_t i = first + lane;
      squares[lane] += importance[i] * weights[i] * weights[i];
      products[lane] += importance[i] * weights[i] * rounded[i];
    }
  }
  const float gain =
      std::accumulate(squares.begin(), squares.end(), 0.0F) / std::accumulate(products.begin(), products.end(), 0.0F);
  if (!(std::abs(gain - 1) < kMostStretch)) return;
  for (F16* unit : {&scales.step_unit, &scales.offset_unit}) {
    *unit = F16::from(std::clamp(unit->value() * gain, -F16::largest(), F16::largest()));
  }
}

void round_weights(std::span<const float> weights, DType type, std::span<const float> importance, std::byte* target) {
  const LowBitLayout format = format_of(type);
  std::array<int8_t, 256> codes{};
  std::array<float, 256> rounded{};
  size_t done = 0;
  for (BlockScales& scales : choose_scales(type, weights, importance)) {
    const std::span<const float> block = weights.subspan(done, format.block);
    for (int first = 0; first < format.block; first += format.group) {
      const Levels levels = levels_of(type, scales, first);
      for (int i = first; i < first + format.group; ++i) {
        const int code = levels.code(block[i]);
        codes[i] = static_cast<int8_t>(code);
        rounded[i] = levels.value(code);
      }
    }
    if (!importance.empty()) undo_shrinking(scales, block, rounded.data(), &importance[done % importance.size()]);
    pack_block(type, scales, codes, target);
    done += format.block;
    target += format.block_bytes;
  }
}

/// Calls visit(its first row, its floats) for each run of rows, on all cores.
void visit_rows(const TensorView& matrix, const std::function<void(int64_t, std::span<const float>)>& visit) {
  const int64_t rows = matrix.type.rows();
  const int64_t task_rows = ceil_div(kTaskWeights, matrix.type.columns());
  run_tasks(ceil_div(rows, task_rows), 0, [&](size_t task) {
    const int64_t first = static_cast<int64_t>(task) * task_rows;
    const HostTensor floats = matrix.rows(first, std::min(task_rows, rows - first)).to(DType::f32);
    visit(first, floats.as<float>());
  });
}

/// Of the magnitudes in each column.
struct ColumnSizes {
  explicit ColumnSizes(const TensorView& matrix) : largest(matrix.type.columns()), sums(largest.size()) {
    std::mutex mutex;
    visit_rows(matrix, [&](int64_t /*first*/, std::span<const float> weights) {
      std::vector<float> own_largest(largest.size());
      std::vector<float> own_sums(largest.size());
      for (size_t row = 0; row < weights.size(); row += largest.size()) {
        for (size_t i = 0; i < largest.size(); ++i) {
          own_largest[i] = std::max(own_largest[i], std::abs(weights[row + i]));
          own_sums[i] += std::abs(weights[row + i]);
        }
      }
      const std::scoped_lock lock(mutex);
      for (size_t i = 0; i < largest.size(); ++i) {
        largest[i] = std::max(largest[i], own_largest[i]);
        sums[i] += static_cast<int64_t>(std::min(0x1p12F, own_sums[i]) * 0x1p24F);
      }
    });
  }

  std::vector<float> largest;
  /// In fixed point, where the order of the threads leaves no trace.
  std::vector<int64_t> sums;
};

double mean_of(const auto& values) { return std::accumulate(values.begin(), values.end(), 0.0) / std::ssize(values); }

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

std::vector<float> guess_importance(const TensorView& matrix, DType type) {
  if (!is_blocks(type) || type == DType::q8_0) return {};
  std::vector<float> importance(matrix.type.columns(), 1);
  if (matrix.type.rows() < kLeastTellingRows) return importance;
  const ColumnSizes sizes(matrix);
  const double usual_largest = mean_of(sizes.largest);
  const double usual_sum = mean_of(sizes.sums);
  const auto fourth_power = [](double x) { return x * x * x * x; };
  for (size_t i = 0; i < importance.size(); ++i) {
    const double outlying = usual_largest > 0 ? sizes.largest[i] / (2 * usual_largest) : 0;
    const double small = std::min(usual_sum / static_cast<double>(sizes.sums[i] + 1), 2.0);
    importance[i] = static_cast<float>(1 + fourth_power(outlying) + fourth_power(small));
  }
  return importance;
}

HostTensor round_to_blocks(const TensorView& matrix, DType type, std::string_view name,
                           std::span<const float> importance) {
  if (matrix.type.columns() % block_of(type) != 0) fail("the rows of '{}' are not whole blocks of {}", name, type);
  const std::vector<float> guessed = importance.empty() ? guess_importance(matrix, type) : std::vector<float>{};
  HostTensor result = HostTensor::zeros({type, matrix.type.shape});
  visit_rows(matrix, [&](int64_t first, std::span<const float> weights) {
    std::byte* target = &result.bytes[first * result.type.row_bytes()];
    check_weights(weights, type, name);
    if (is_blocks(type)) return round_weights(weights, type, importance.empty() ? guessed : importance, target);
    convert(weights.data(), DType::f32, target, type, std::ssize(weights));
  });
  return result;
}

}  // namespace whelp
