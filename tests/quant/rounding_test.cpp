#include "quant/rounding.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/random.h"
#include "quant/round_to_blocks.h"
#include "support/bad_input.h"

namespace whelp {
namespace {

constexpr int64_t kColumns = 768;

/// Bell-shaped, in rows of very different sizes. It takes only whole numbers, which no library rounds in its own way.
HostTensor weights_of(int64_t rows) {
  Random random(1);
  HostTensor weights = HostTensor::zeros({DType::f32, {rows, kColumns}});
  for (int64_t i = 0; i < rows * kColumns; ++i) {
    int64_t sum = 0;
    for (int term = 0; term < 6; ++term) sum += random.below(2001) - 1000;
    weights.as<float>()[i] = std::ldexp(static_cast<float>(sum), static_cast<int>(i / kColumns % 12) - 18);
  }
  return weights;
}

HostTensor filled(float value) { return HostTensor::from({DType::f32, {1, 256}}, std::vector<double>(256, value)); }

/// The mean over the rows of the squared error's share of the sum of squares, in every `stride`th column.
double share_lost(const HostTensor& weights, const HostTensor& rounded, int64_t stride = 1) {
  const std::vector<double> exact = weights.values();
  const std::vector<double> near = rounded.values();
  const int64_t columns = weights.type.columns();
  double shares = 0;
  for (int64_t first = 0; first < std::ssize(exact); first += columns) {
    double lost = 0;
    double total = 0;
    for (int64_t i = first; i < first + columns; i += stride) {
      lost += (near[i] - exact[i]) * (near[i] - exact[i]);
      total += exact[i] * exact[i];
    }
    shares += lost / total;
  }
  return shares / static_cast<double>(weights.type.rows());
}

uint64_t digest_of(const HostTensor& tensor) {
  uint64_t digest = 0;
  for (const std::byte byte : tensor.bytes) digest = digest * 1000003 + static_cast<uint8_t>(byte);
  return digest;
}

struct Case {
  DType type;
  /// What llama-quantize loses of weights_of(50).
  double share_lost;
  uint64_t digest;
};

class Rounding : public testing::TestWithParam<Case> {
 protected:
  static HostTensor rounded(const TensorView& weights, std::span<const float> importance = {}) {
    return round_to_blocks(weights, GetParam().type, "w", importance);
  }

  const HostTensor weights = weights_of(50);
};

TEST_P(Rounding, WithEvenImportanceLosesNoMoreThanLlamaQuantize) {
  EXPECT_LE(share_lost(weights, rounded(weights, std::vector<float>(kColumns, 1))), GetParam().share_lost);
}

// Stored adapters were trained on these very blocks, so the digests must never change.
TEST_P(Rounding, GivesTheSameBytesOnEveryChip) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(digest_of(rounded(weights)), GetParam().digest) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_P(Rounding, APackedBlockHasTheValuesOfItsLevels) {
  const DType type = GetParam().type;
  const int64_t size = block_of(type);
  for (int64_t first = 0; first < weights.type.elements(); first += 7 * size) {
    const std::span<const float> block = weights.as<float>().subspan(first, size);
    const BlockScales scales = choose_scales(type, block).at(0);
    std::vector<int8_t> codes;
    std::vector<double> values;
    for (int i = 0; i < size; ++i) {
      const Levels levels = levels_of(type, scales, i);
      codes.push_back(static_cast<int8_t>(levels.code(block[i])));
      values.push_back(levels.value(codes.back()));
    }
    HostTensor packed = HostTensor::zeros({type, {1, size}});
    pack_block(type, scales, codes, packed.bytes.data());
    ASSERT_EQ(packed.values(), values) << first;
  }
}

TEST_P(Rounding, RowsAreTheSameInAnyCompany) {
  const std::vector<float> importance = guess_importance(weights, GetParam().type);
  const HostTensor whole = rounded(weights);
  EXPECT_TRUE(std::ranges::equal(rounded(TensorView(weights).rows(7, 3), importance).bytes,
                                 TensorView(whole).rows(7, 3).bytes));
}

TEST_P(Rounding, SparesImportantColumns) {
  if (GetParam().type == DType::q8_0) GTEST_SKIP() << "it has no search";
  constexpr int64_t kStride = 24;
  std::vector<float> importance(kColumns, 1);
  for (int64_t i = 0; i < kColumns; i += kStride) importance[i] = 100;
  EXPECT_LT(share_lost(weights, rounded(weights, importance), kStride),
            0.99 * share_lost(weights, rounded(weights), kStride));
}

TEST_P(Rounding, KeepsEqualWeightsOfAnySize) {
  for (const float value : {0.0F, 1e-42F, -1e-12F, 1e-4F, -0.3F, 0.3F, 65504.0F, -65504.0F}) {
    const double tolerance = std::abs(value) / 50 + 1e-5;
    for (const double kept : rounded(filled(value)).values()) ASSERT_NEAR(kept, value, tolerance);
  }
}

TEST_P(Rounding, RefusesWhatItCannotHold) {
  EXPECT_TRUE(refuses([] { rounded(filled(std::numeric_limits<float>::quiet_NaN())); }, {"'w'", "nan"}));
  EXPECT_TRUE(refuses([] { rounded(filled(-1e7)); }, {"'w'", "-1e+07", "ends at"}));
}

INSTANTIATE_TEST_SUITE_P(
    Types, Rounding,
    testing::Values(Case{DType::q4_0, 6.910e-03, 0x39e442fb597cd15e}, Case{DType::q5_0, 1.709e-03, 0x03319c8cd74e79b7},
                    Case{DType::q5_1, 1.385e-03, 0x2219597337c41b36}, Case{DType::q8_0, 2.691e-05, 0xfe1675a0b604a5de},
                    Case{DType::q4_k, 4.852e-03, 0x959eb62851d4015e}, Case{DType::q5_k, 1.250e-03, 0x67716490273eaa93},
                    Case{DType::q6_k, 2.997e-04, 0x68a9ed1afa6254bc},
                    Case{DType::tq2_0, 6.181e-01, 0xd8d9980a87640b3b}),
    [](const auto& each) { return std::string(format_as(each.param.type)); });

TEST(RoundingTo, BlocksGuessesThatAColumnWithAHugeWeightIsImportant) {
  HostTensor weights = weights_of(48);
  weights.as<float>()[0] = 300;
  const TensorView view = weights;
  const HostTensor others = view.rows(1, 47).to(DType::f32);
  const HostTensor with = round_to_blocks(weights, DType::q4_k, "w");
  EXPECT_LT(share_lost(others, TensorView(with).rows(1, 47).to(DType::f32), kColumns),
            share_lost(others, round_to_blocks(others, DType::q4_k, "w"), kColumns) / 4);
}

TEST(RoundingTo, BlocksDoesNotShrinkWeights) {
  const std::vector<double> exact = weights_of(50).values();
  const std::vector<double> near = round_to_blocks(weights_of(50), DType::q4_k, "w").values();
  const double squares = std::inner_product(exact.begin(), exact.end(), exact.begin(), 0.0);
  EXPECT_NEAR(std::inner_product(exact.begin(), exact.end(), near.begin(), 0.0) / squares, 1, 0.001);
}

TEST(RoundingTo, TernaryKeepsTernaryWeights) {
  HostTensor weights = weights_of(3);
  Random random(2);
  for (float& weight : weights.as<float>()) weight = 0.375F * static_cast<float>(random.below(3) - 1);
  EXPECT_EQ(round_to_blocks(weights, DType::tq2_0, "w").values(), weights.values());
}

TEST(RoundingTo, FloatsChecksTheirRange) {
  EXPECT_EQ(round_to_blocks(filled(1e30F), DType::f32, "w").values(), filled(1e30F).values());
  EXPECT_EQ(round_to_blocks(filled(127 * 1024), DType::q8_0, "w").values(), filled(127 * 1024).values());
  EXPECT_TRUE(refuses([] { round_to_blocks(filled(-70000), DType::f16, "w"); }, {"-70000", "f16 ends at 65504"}));
}

}  // namespace
}  // namespace whelp
