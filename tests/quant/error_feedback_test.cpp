#include "quant/error_feedback.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>
#include <vector>

#include "core/error.h"
#include "core/random.h"
#include "quant/round_to_blocks.h"

namespace whelp {
namespace {

HostTensor normal(int64_t rows, int64_t columns, uint64_t seed) {
  HostTensor matrix = HostTensor::zeros({DType::f32, {rows, columns}});
  Random(seed).fill_normal(matrix.as<float>(), 0, 1);
  return matrix;
}

HostTensor gram_of(const HostTensor& x) {
  const int64_t columns = x.type.columns();
  HostTensor gram = HostTensor::zeros({DType::f32, {columns, columns}});
  float* sums = gram.as<float>().data();
  for (int64_t token = 0; token < x.type.rows(); ++token) {
    const float* row = &x.as<float>()[token * columns];
    for (int64_t i = 0; i < columns; ++i) {
      for (int64_t j = 0; j < columns; ++j) sums[i * columns + j] += row[i] * row[j];
    }
  }
  return gram;
}

/// The sum of the squared errors of the outputs.
double output_error(const HostTensor& x, const HostTensor& weights, const HostTensor& blocks) {
  const int64_t columns = x.type.columns();
  std::vector<double> errors = blocks.values();
  for (size_t i = 0; i < errors.size(); ++i) errors[i] -= weights.as<float>()[i];
  double total = 0;
  for (int64_t token = 0; token < x.type.rows(); ++token) {
    const float* input = &x.as<float>()[token * columns];
    for (int64_t row = 0; row < weights.type.rows(); ++row) {
      const double error = std::inner_product(input, input + columns, &errors[row * columns], 0.0);
      total += error * error;
    }
  }
  return total;
}

TEST(Panels, MultiplyOnEveryInstructionSet) {
  constexpr int kRows = 7;
  constexpr int kDepth = 5;
  std::vector<float> a(kRows * kDepth);
  std::iota(a.begin(), a.end(), -9.0F);
  std::vector<PanelRow> b(kDepth);
  for (int p = 0; p < kDepth; ++p) std::iota(b[p].begin(), b[p].end(), static_cast<float>(p * p));
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target | HWY_STATIC_TARGET);
    for (const StridedMatrix& left : {StridedMatrix{a.data(), kDepth, 1}, {a.data(), 1, kRows}}) {
      std::vector<PanelRow> c(kRows);
      subtract_product(c, left, b);
      for (int i = 0; i < kRows; ++i) {
        for (int p = 0; p < kDepth; ++p) {
          const float factor = a[i * left.row_stride + p * left.column_stride];
          for (int j = 0; j < kPanelColumns; ++j) c[i][j] += factor * b[p][j];
        }
        EXPECT_EQ(c[i], PanelRow{}) << hwy::TargetName(target);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(ErrorFeedback, KeepsTheOutputsOfInputsThatSpanFewDirections) {
  constexpr int64_t kTokens = 24;
  for (const DType type : {DType::q4_0, DType::q5_0, DType::q5_1, DType::q8_0, DType::q4_k, DType::q5_k, DType::q6_k}) {
    SCOPED_TRACE(format_as(type));
    // Neither the rows nor, with small blocks, the columns fill their last panel.
    const int64_t columns = block_of(type) == 32 ? 288 : 512;
    const HostTensor x = normal(kTokens, columns, 1);
    const HostTensor weights = normal(70, columns, 2);
    const HostTensor blocks = ErrorFeedback(gram_of(x), kTokens, block_of(type)).round(weights, type, "w");
    const HostTensor plain = round_to_blocks(weights, type, "w");
    EXPECT_LT(output_error(x, weights, blocks), 0.3 * output_error(x, weights, plain));

    const HostTensor others = normal(kTokens, columns, 3);
    EXPECT_LT(output_error(others, weights, blocks), 1.6 * output_error(others, weights, plain));
  }
}

TEST(ErrorFeedback, WithoutInputsRoundsPlainly) {
  const HostTensor weights = normal(3, 96, 1);
  const ErrorFeedback feedback(HostTensor::zeros({DType::f32, {96, 96}}), 1, 32);
  EXPECT_EQ(feedback.round(weights, DType::q8_0, "w").bytes, round_to_blocks(weights, DType::q8_0, "w").bytes);
}

TEST(ErrorFeedback, RefusesAWeightThatIsNotFinite) {
  HostTensor weights = normal(2, 32, 1);
  weights.as<float>()[40] = std::numeric_limits<float>::quiet_NaN();
  const ErrorFeedback feedback(gram_of(normal(8, 32, 2)), 8, 32);
  EXPECT_THROW(std::ignore = feedback.round(weights, DType::q4_0, "w"), InputError);
}

}  // namespace
}  // namespace whelp
