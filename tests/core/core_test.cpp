#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "core/dropout_mask.h"
#include "core/host_tensor.h"
#include "core/paired_mask.h"
#include "core/random.h"
#include "core/small_floats.h"
#include "core/system.h"

namespace whelp {
namespace {

TEST(Bf16, RoundsToNearestEvenAndKeepsWhatIsNotFinite) {
  EXPECT_EQ(Bf16::from(1 + 0x1p-8F).value(), 1);
  EXPECT_EQ(Bf16::from(1 + 3 * 0x1p-8F).value(), 1 + 0x1p-6F);
  EXPECT_EQ(Bf16::from(1 + 0x1.01p-8F).value(), 1 + 0x1p-7F);
  EXPECT_EQ(Bf16::from(-INFINITY).value(), -INFINITY);
  EXPECT_TRUE(std::isnan(Bf16::from(std::bit_cast<float>(0x7f800001U)).value()));
  EXPECT_TRUE(std::isnan(Bf16::from(std::bit_cast<float>(0xffffffffU)).value()));
}

TEST(HostTensor, ConvertsBetweenTypes) {
  const std::vector<double> values{-3, 0, 257, 1e9};
  EXPECT_EQ(HostTensor::from({DType::i32, {2, 2}}, values).values(), values);
  EXPECT_EQ(HostTensor::from({DType::f32, {4}}, values).to(DType::bf16).values(),
            (std::vector<double>{-3, 0, 256, 998244352}));
  EXPECT_EQ(format_as(TensorType{DType::bf16, {64, 384}}), "bf16[64, 384]");
}

TEST(Random, StreamsDependOnTheirNamesAlone) {
  Random used(1);
  used.bits();
  EXPECT_EQ(used.fork("a").fork(2).bits(), Random(1).fork("a").fork(2).bits());
  EXPECT_NE(Random(1).fork("a").bits(), Random(1).fork("b").bits());
  EXPECT_NE(Random(1).fork(2).bits(), Random(2).fork(1).bits());
}

TEST(Random, NormalValuesHaveTheirMoments) {
  std::vector<float> values(300001);
  Random(5).fill_normal(values, 2, 3);
  const auto moment = [&](int power) {
    const auto term = [&](float x) { return std::pow((x - 2) / 3.0, power); };
    return std::transform_reduce(values.begin(), values.end(), 0.0, std::plus{}, term) / 300001;
  };
  EXPECT_NEAR(moment(1), 0, 0.01);
  EXPECT_NEAR(moment(2), 1, 0.01);
  EXPECT_NEAR(moment(4), 3, 0.06);
}

TEST(System, SurvivesAnAbortOnlyWhereAskedTo) {
  EXPECT_TRUE(survives([] {}));
  EXPECT_FALSE(survives([] { std::abort(); }));
  EXPECT_FALSE(survives([] { std::abort(); }));
  EXPECT_DEATH(std::abort(), "");
}

TEST(DropoutMask, KeepsItsShareAndNeighboursAreIndependent) {
  struct Place {
    uint32_t step = 0, site = 0, token = 0, head = 0, column = 0;
  };
  const auto keeps = [](const Place& p) {
    return DropoutSite{0.2F, p.site}.row({p.step, 0, 0}, p.token, static_cast<int>(p.head)).keeps(p.column);
  };
  constexpr uint32_t kSide = 500;
  for (const auto axis : {&Place::step, &Place::site, &Place::token, &Place::head, &Place::column}) {
    double kept = 0;
    double both = 0;
    for (uint32_t i = 0; i < kSide * kSide; ++i) {
      Place place{.token = i / kSide, .column = i % kSide};
      const bool first = keeps(place);
      ++(place.*axis);
      kept += first ? 1 : 0;
      both += first && keeps(place) ? 1 : 0;
    }
    EXPECT_NEAR(kept / (kSide * kSide), 0.8, 0.004);
    EXPECT_NEAR(both / (kSide * kSide), 0.64, 0.005);
  }
}

TEST(DropoutMask, TheHalvesOfAHashAreIndependent) {
  constexpr uint32_t kSide = 500;
  double even = 0;
  double odd = 0;
  double both = 0;
  for (uint32_t i = 0; i < kSide * kSide; ++i) {
    const KeptPair kept = kept_pair(DropoutSite{0.2F}.row({}, i / kSide), i % kSide);
    even += kept.even ? 1 : 0;
    odd += kept.odd ? 1 : 0;
    both += kept.even && kept.odd ? 1 : 0;
  }
  EXPECT_NEAR(even / (kSide * kSide), 0.8, 0.004);
  EXPECT_NEAR(odd / (kSide * kSide), 0.8, 0.004);
  EXPECT_NEAR(both / (kSide * kSide), 0.64, 0.005);
}

}  // namespace
}  // namespace whelp
