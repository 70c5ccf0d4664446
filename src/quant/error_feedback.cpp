#include "quant/error_feedback.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/tasks.h"
#include "quant/round_to_blocks.h"
#include "quant/rounding.h"

namespace whelp {
namespace {

// A Gram matrix of few tokens for its size shows correlations that other text lacks. So its diagonal grows by a share,
// columns ÷ tokens, of itself and of some medians. A mean would not do: a few channels are thousands of times the rest.
constexpr float kDampingMedians = 3;
constexpr float kLeastDamping = 0.01F;
/// With more, a run's few rows would not be kept, and other text would gain next to nothing.
constexpr float kMostDamping = 0.25F;

/// Of the channels that are ever used. It is 1 if none is.
float median_of_positive(std::vector<float> values) {
  std::erase_if(values, [](float value) { return !std::isnormal(value); });
  if (values.empty()) return 1;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

ErrorFeedback::ErrorFeedback(const HostTensor& gram, int64_t tokens, int64_t block) : block_(block) {
  const int64_t columns = gram.type.columns();
  const std::span elements = gram.as<float>();
  std::vector<float> diagonal(columns);
  for (int64_t i = 0; i < columns; ++i) diagonal[i] = elements[i * columns + i];
  choose_order(diagonal);

  const float unit = 1 / median_of_positive(diagonal);
  const float share = std::clamp(static_cast<float>(columns) / static_cast<float>(tokens), kLeastDamping, kMostDamping);
  std::vector<float> damping(columns);
  for (int64_t j = 0; j < columns; ++j) damping[j] = share * (diagonal[order_[j]] * unit + kDampingMedians);

  panels_.resize(ceil_div(columns, kPanelColumns));
  run_tasks(panels_.size(), 0, [&](size_t index) {
    const int64_t first = static_cast<int64_t>(index) * kPanelColumns;
    std::vector<PanelRow>& panel = panels_[index];
    panel.resize(std::min(first + kPanelColumns, columns));
    for (int64_t j = first; j < std::ssize(panel); ++j) {
      const float* row = &elements[order_[j] * columns];
      for (int64_t i = 0; i < std::ssize(panel); ++i) panel[i][j - first] = row[order_[i]] * unit;
      panel[j][j - first] += damping[j];
    }
  });
  factor(damping);
}

/// The blocks that matter most are rounded first, while many weights are left to make up for them. So within a block.
void ErrorFeedback::choose_order(std::span<const float> diagonal) {
  std::vector<double> of_block(diagonal.size() / block_);
  for (size_t i = 0; i < diagonal.size(); ++i) of_block[i / block_] += diagonal[i];
  order_.resize(diagonal.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {},
                    [&](int64_t i) { return std::tuple(of_block[i / block_], i / block_, diagonal[i], i); });
}

/// Cholesky's, in place, a strip of rows at a time.
void ErrorFeedback::factor(std::span<const float> damping) {
  for (size_t strip = 0; strip < panels_.size(); ++strip) {
    const int64_t first = static_cast<int64_t>(strip) * kPanelColumns;
    const std::span<const PanelRow> own = panels_[strip];
    const int64_t count = std::ssize(own) - first;
    const std::span panels = std::span(panels_).subspan(strip);
    run_tasks(panels.size(), 0, [&](size_t index) {
      const std::span panel = panels[index];
      for (int64_t above = 0; above < first; above += kPanelColumns) {
        subtract_product(panel.subspan(first, count), {own[above].data(), 1, kPanelColumns},
                         panel.subspan(above, kPanelColumns));
      }
    });

    const auto solve = [&](size_t index) {
      const std::span rows = std::span(panels[index]).subspan(first, count);
      for (int64_t j = 0; j < count; ++j) {
        subtract_product(rows.subspan(j, 1), {&own[first][j], 1, kPanelColumns}, rows.first(j));
        // Only rounding errors could take a pivot's square below its damping.
        if (index == 0) rows[j][j] = std::max(rows[j][j], damping[first + j]);
        const float inverse = 1 / (index == 0 ? std::sqrt(rows[j][j]) : pivot(first + j));
        for (float& element : rows[j]) element *= inverse;
      }
    };
    solve(0);
    run_tasks(panels.size() - 1, 0, [&](size_t index) { solve(index + 1); });
  }
}

/// Rounds as many rows as a panel has columns. They lie transposed, so that each is a lane of the arithmetic.
class ErrorFeedback::Rows {
 public:
  Rows(const ErrorFeedback& feedback, const HostTensor& floats, DType type)
      : feedback_(feedback),
        weights_(floats.as<float>()),
        rows_(floats.type.rows()),
        columns_(floats.type.columns()),
        type_(type),
        format_(format_of(type)),
        errors_(columns_),
        carried_(format_.block),
        codes_(rows_ * format_.block) {}

  void round_into(std::byte* target) {
    for (int64_t first = columns_ - format_.block; first >= 0; first -= format_.block) {
      std::ranges::fill(carried_, PanelRow{});
      carry(carried_, first, first + format_.block, columns_);
      const std::vector<BlockScales> scales = scales_of_block(first);
      round_block(first, scales);
      for (int64_t r = 0; r < rows_; ++r) {
        const int64_t index = (r * columns_ + feedback_.order_[first]) / format_.block;
        pack_block(type_, scales[r], std::span(codes_).subspan(r * format_.block, format_.block),
                   target + index * format_.block_bytes);
      }
    }
  }

 private:
  /// For the columns from `first` on, takes away what the errors from `begin` to `end` add to their terms.
  void carry(std::span<PanelRow> sums, int64_t first, int64_t begin, int64_t end) const {
    while (begin < end) {
      const int64_t lane = begin % kPanelColumns;
      const int64_t count = std::min(kPanelColumns - lane, end - begin);
      const float* factors = &feedback_.panels_[begin / kPanelColumns][first][lane];
      subtract_product(sums, {factors, kPanelColumns, 1}, std::span(errors_).subspan(begin, count));
      begin += count;
    }
  }

  /// Goes back through a block. `settle` gets a row, a place in its block and the weight that would leave no error in
  /// that term, and gives the one that it takes.
  template <typename Settle>
  void walk_block(int64_t first, Settle settle) {
    for (int64_t j = first + format_.block - 1; j >= first; --j) {
      PanelRow sums = carried_[j - first];
      carry({&sums, 1}, j, j + 1, first + format_.block);
      const float inverse = 1 / feedback_.pivot(j);
      const int64_t column = feedback_.order_[j];
      const int64_t place = column % format_.block;
      for (int64_t r = 0; r < rows_; ++r) {
        const float weight = weights_[r * columns_ + column];
        errors_[j][r] = settle(r, place, weight + sums[r] * inverse) - weight;
      }
    }
  }

  /// They suit the block as the errors so far would have it. A column's importance is its weight in its own term.
  std::vector<BlockScales> scales_of_block(int64_t first) {
    std::vector<float> ideal(rows_ * format_.block);
    walk_block(first,
               [&](int64_t r, int64_t place, float weight) { return ideal[r * format_.block + place] = weight; });
    std::vector<float> importance(format_.block);
    for (int64_t j = first; j < first + format_.block; ++j) {
      importance[feedback_.order_[j] % format_.block] = feedback_.pivot(j) * feedback_.pivot(j);
    }
    return choose_scales(type_, ideal, importance);
  }

  void round_block(int64_t first, std::span<const BlockScales> scales) {
    std::vector<Levels> levels;
    for (int place = 0; place < format_.block; place += format_.group) {
      for (const BlockScales& own : scales) levels.push_back(levels_of(type_, own, place));
    }
    walk_block(first, [&](int64_t r, int64_t place, float weight) {
      const Levels& own = levels[place / format_.group * rows_ + r];
      const int code = own.code(weight);
      codes_[r * format_.block + place] = static_cast<int8_t>(code);
      return own.value(code);
    });
  }

  const ErrorFeedback& feedback_;
  std::span<const float> weights_;
  int64_t rows_, columns_;
  DType type_;
  LowBitLayout format_;
  /// In R's order: each rounded weight less the true one.
  std::vector<PanelRow> errors_;
  /// From the blocks that are done, for the columns of this one.
  std::vector<PanelRow> carried_;
  std::vector<int8_t> codes_;
};

HostTensor ErrorFeedback::round(const TensorView& matrix, DType type, std::string_view name) const {
  if (block_of(type) != block_ || matrix.type.columns() != std::ssize(order_)) {
    fail("the error feedback is not for '{}' in {}", name, type);
  }
  const int64_t rows = matrix.type.rows();
  HostTensor result = HostTensor::zeros({type, matrix.type.shape});
  run_tasks(ceil_div(rows, kPanelColumns), 0, [&](size_t task) {
    const int64_t first = static_cast<int64_t>(task) * kPanelColumns;
    const HostTensor floats = matrix.rows(first, std::min(kPanelColumns, rows - first)).to(DType::f32);
    check_weights(floats.as<float>(), type, name);
    Rows(*this, floats, type).round_into(&result.bytes[first * result.type.row_bytes()]);
  });
  return result;
}

}  // namespace whelp
