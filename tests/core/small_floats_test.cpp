#include "core/small_floats.h"

#include <gtest/gtest.h>

#include <cmath>

namespace whelp {
namespace {

/// A format as its standard gives it, apart from the code under test.
template <typename T, int kMantissaBits, int kExponentBias, uint32_t kLargestCode>
struct Format {
  using Float = T;
  using Bits = decltype(T::bits);
  static constexpr uint32_t kSign = 1U << (8 * sizeof(Bits) - 1);
  static constexpr uint32_t kLargest = kLargestCode;

  static double value_of(uint32_t code) {
    const int exponent = static_cast<int>(code >> kMantissaBits);
    const double fraction = std::ldexp(code % (1U << kMantissaBits), -kMantissaBits);
    return exponent == 0 ? std::ldexp(fraction, 1 - kExponentBias) : std::ldexp(1 + fraction, exponent - kExponentBias);
  }
  static float decode(uint32_t code) { return T{static_cast<Bits>(code)}.value(); }
  static uint32_t encode(double value) { return T::from(static_cast<float>(value)).bits; }
};

template <typename T>
class SmallFloats : public ::testing::Test {};

using Formats = ::testing::Types<Format<Bf16, 7, 127, 0x7f7f>, Format<F16, 10, 15, 0x7bff>, Format<E4m3, 3, 7, 0x7e>,
                                 Format<E5m2, 2, 15, 0x7b>>;
TYPED_TEST_SUITE(SmallFloats, Formats);

TYPED_TEST(SmallFloats, EveryFiniteCodeHasItsValueAndRoundTrips) {
  using F = TypeParam;
  for (uint32_t code = 0; code <= F::kLargest; ++code) {
    const double value = F::value_of(code);
    ASSERT_EQ(F::decode(code), value) << code;
    ASSERT_EQ(F::decode(code | F::kSign), -value) << code;
    ASSERT_EQ(F::encode(value), code);
    ASSERT_EQ(F::encode(-value), code | F::kSign);
  }
  EXPECT_TRUE(std::signbit(F::decode(F::kSign)));
}

TYPED_TEST(SmallFloats, RoundToNearestWithTiesToEvenFromTheSubnormalsUp) {
  using F = TypeParam;
  for (uint32_t code = 0; code < F::kLargest; ++code) {
    const auto tie = static_cast<float>((F::value_of(code) + F::value_of(code + 1)) / 2);
    ASSERT_EQ(F::encode(tie), code + code % 2);
    ASSERT_EQ(F::encode(-tie), (code + code % 2) | F::kSign);
    ASSERT_EQ(F::encode(std::nextafter(tie, 0.F)), code);
    ASSERT_EQ(F::encode(std::nextafter(tie, INFINITY)), code + 1);
  }
  EXPECT_EQ(F::encode(std::numeric_limits<float>::denorm_min()), 0);
}

TYPED_TEST(SmallFloats, NanStaysNan) {
  using F = TypeParam;
  for (const uint32_t bits : {0x7f800001U, 0x7fc00000U, 0xff800001U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(F::Float::from(std::bit_cast<float>(bits)).value()));
  }
  // e4m3 has no infinity.
  const uint32_t first_nan = F::kLargest + (std::is_same_v<typename F::Float, E4m3> ? 1 : 2);
  for (uint32_t code = first_nan; code < F::kSign; ++code) {
    ASSERT_TRUE(std::isnan(F::decode(code)) && std::isnan(F::decode(code | F::kSign))) << code;
  }
}

TEST(F16, OverflowsToInfinity) {
  EXPECT_EQ(F16::largest(), 65504);
  EXPECT_EQ(F16::from(std::nextafter(65520.F, 0.F)).value(), 65504);
  for (const float value : {65520.F, 1e30F, INFINITY}) {
    EXPECT_EQ(F16::from(value).value(), INFINITY);
    EXPECT_EQ(F16::from(-value).value(), -INFINITY);
  }
}

TEST(Fp8, Saturates) {
  EXPECT_EQ(E4m3::largest(), 448);
  EXPECT_EQ(E5m2::largest(), 57344);
  for (const float value : {464.F, 480.F, 1e30F, INFINITY}) {
    EXPECT_EQ(E4m3::from(value).value(), 448);
    EXPECT_EQ(E4m3::from(-value).value(), -448);
  }
  for (const float value : {61440.F, 65536.F, 1e30F, INFINITY}) {
    EXPECT_EQ(E5m2::from(value).value(), 57344);
    EXPECT_EQ(E5m2::from(-value).value(), -57344);
  }
  EXPECT_EQ(E5m2{0x7c}.value(), INFINITY);
}

}  // namespace
}  // namespace whelp
