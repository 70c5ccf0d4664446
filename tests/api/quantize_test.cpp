#include <numeric>

#include "api/plain_codes.h"

namespace whelp::testing {
namespace {

using enum ElementType;

int plain_code(float x, float scale, int low, int high) {
  if (!(scale > 0)) return 0;
  return static_cast<int>(std::clamp<double>(std::round(x / scale), low, high));
}

float largest_in(std::span<const float> values) {
  return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
}

/// WGSL's division may be 2.5 units in the last place off.
void expect_scales(const Tensor& actual, const std::vector<float>& expected, float tolerance = 4e-7F) {
  const std::vector<float> scales = actual.read<float>();
  ASSERT_EQ(scales.size(), expected.size());
  for (size_t i = 0; i < scales.size(); ++i) EXPECT_NEAR(scales[i], expected[i], tolerance * expected[i]) << i;
}

class Quantize : public OnEveryDevice {
 protected:
  static void check(const Tensor& x, const QuantizeOptions& options, const Shape& scales_shape) {
    const Quantized result = quantize(x, options);
    ASSERT_EQ(result.scales.shape(), scales_shape);
    EXPECT_EQ(result.codes.type(), options.packed ? i32 : i8);
    EXPECT_EQ(result.offset, options.qmax > 127 ? 128 : 0);
    const std::vector<float> values = x.read<float>();
    const std::vector<float> scales = result.scales.read<float>();
    std::vector<float> found(scales.size(), 1e-8F);
    std::vector<int> codes;
    for (int64_t i = 0; i < x.elements(); ++i) {
      const int64_t at = scale_index(std::ssize(scales), x.shape(), i / x.shape().back());
      found[at] = std::max(found[at], std::abs(values[i]) / static_cast<float>(options.qmax));
      codes.push_back(plain_code(values[i], scales[at], options.positive_only ? 0 : -options.qmax, options.qmax));
    }
    EXPECT_EQ(codes_in(result), codes);
    if (!options.scales) expect_scales(result.scales, found);
  }
};

TEST_P(Quantize, HalvesRoundAwayFromZeroAndTheFirstCodeIsTheLowByte) {
  const Tensor x = vector_of({0.25, -0.25, 0.75, -1.25, 0.24999998509883881, 1000, -1000});
  const Quantized unpacked = quantize(x, {.scales = vector_of({0.5}), .packed = false});
  EXPECT_EQ(unpacked.codes.read<int8_t>(), (std::vector<int8_t>{1, -1, 2, -3, 0, 127, -127}));
  EXPECT_EQ(quantize(x, {.scales = unpacked.scales}).codes.read<int32_t>(),
            (std::vector{static_cast<int32_t>(0xfd02ff01), 0x00817f00}));
  EXPECT_EQ(quantize(x, {unpacked.scales, 255, true, false, false}).codes.read<int8_t>(),
            (std::vector<int8_t>{-127, -128, -126, -128, -128, 127, -128}));
}

TEST_P(Quantize, AScaleThatIsNotPositiveOrANanGivesZero) {
  const Tensor x = Tensor::from(device(), f32, {4, 2}, std::vector<double>{3, -3, 3, -3, 3, -3, 3, NAN});
  EXPECT_EQ(codes_in(quantize(x, {.scales = vector_of({0, -1, NAN, 1})})), (std::vector{0, 0, 0, 0, 0, 0, 3, 0}));
  EXPECT_EQ(codes_in(quantize(x, {vector_of({0}), 255, true})), std::vector<int>(8));
}

TEST_P(Quantize, FindsTheScaleOfEachRowOrToken) {
  const Tensor x = gaussian({2, 3, 5, 7}, 1);
  check(x, {}, {2, 3, 5});
  check(x, {.qmax = 7, .packed = false}, {2, 3, 5});
  check(x, {.qmax = 255, .positive_only = true, .per_token = true}, {2, 1, 5});
  check(x, {.qmax = 15, .positive_only = true, .per_token = true, .packed = false}, {2, 1, 5});
  check(gaussian({1, 2, 1, 6}, 2), {.per_token = true}, {1, 1, 1});
  check(gaussian({301}, 3), {}, {1});
  check(Tensor::zeros(device(), f32, {2, 4}), {}, {2});
  for (const ElementType type : precisions()) check(gaussian({3, 9}, 4, type), {}, {3});
}

TEST_P(Quantize, TakesScalesForTheTensorOrEachRowOrToken) {
  const Tensor x = gaussian({2, 3, 5, 7}, 5);
  for (const Shape& shape : {Shape{1}, Shape{2, 3, 5}, Shape{2, 1, 5}}) {
    std::vector<float> scales(count_of(shape));
    std::iota(scales.begin(), scales.end(), 1.0F);
    for (float& scale : scales) scale /= 97;
    check(x, {.scales = Tensor::from(device(), f32, shape, scales)}, shape);
  }
}

TEST_P(Quantize, WeightsGetAScaleForEachMatrix) {
  using enum LowBitFormat;
  for (const Shape& shape : {Shape{3, 5, 7}, Shape{21, 5}}) {
    const Tensor w = gaussian(shape, 6);
    const int64_t size = shape.size() == 3 ? 35 : 105;
    std::vector<float> values = w.read<float>();
    std::fill_n(values.begin(), 35, 0);
    w.write(values);
    for (const LowBitFormat format : {int8, ternary, binary}) {
      const Quantized result = quantize_weights(w, format, format != ternary);
      std::vector<float> scales;
      std::vector<int> codes;
      for (int64_t first = 0; first < 105; first += size) {
        const std::span matrix = std::span(values).subspan(first, size);
        double mean = 0;
        for (const float value : matrix) mean += std::abs(value) / static_cast<double>(size);
        scales.push_back(std::max(format == int8 ? largest_in(matrix) / 127 : static_cast<float>(mean), 1e-8F));
        const int high = format == int8 ? 127 : 1;
        for (const float value : matrix) {
          codes.push_back(format == binary ? (value < 0 ? -1 : 1) : plain_code(value, scales.back(), -high, high));
        }
      }
      expect_scales(result.scales, scales, 1e-6F);
      EXPECT_EQ(codes_in(result), codes);
    }
  }
}

TEST_P(Quantize, AnUnpackedStateIsWithinHalfAStep) {
  const Tensor state = gaussian({3, 7, 11}, 7);
  std::vector<float> values = state.read<float>();
  std::fill_n(values.begin() + 32, 32, 0);
  for (size_t i = 100; i < 150; ++i) values[i] *= 180'000;
  state.write(values);
  for (const int64_t block : {32L, 1L, 5L, 100L, std::numeric_limits<int64_t>::max()}) {
    const PackedState packed = block == 32 ? pack_state(state) : pack_state(state, block);
    const Tensor unpacked = unpack_state(packed);
    ASSERT_EQ(packed.codes.shape(), state.shape());
    ASSERT_EQ(unpacked.shape(), state.shape());
    const std::vector<float> restored = unpacked.read<float>();
    std::vector<float> scales;
    for (int64_t i = 0; i < state.elements(); ++i) {
      if (i % block == 0) {
        const float largest = largest_in(std::span(values).subspan(i, std::min(block, state.elements() - i)));
        scales.push_back(std::max(largest / 127, 1e-8F));
      }
      // The quotient and the product are each rounded to f32, at up to 127 steps.
      EXPECT_NEAR(restored[i], values[i], (0.5 + 127 * 2.4e-7) * scales.back()) << block << " " << i;
      EXPECT_TRUE(values[i] != 0 || restored[i] == 0);
    }
    expect_scales(packed.scales, scales);
  }
}

TEST_P(Quantize, AStateInAnyPrecisionRoundsHalvesAwayFromZero) {
  for (const ElementType type : precisions()) {
    const PackedState packed = pack_state(vector_of({127, 0.5, -0.5, 2.5, -254, 3, -1}, type), 4);
    EXPECT_EQ(packed.codes.read<int8_t>(), (std::vector<int8_t>{127, 1, -1, 3, -127, 2, -1}));
    const Tensor unpacked = unpack_state(packed, type);
    EXPECT_EQ(unpacked.type(), type);
    EXPECT_EQ(unpacked.read<double>(), (std::vector<double>{127, 1, -1, 3, -254, 4, -2}));
  }
}

WHELP_RUN_ON_EVERY_DEVICE(Quantize);

TEST(Quantizing, BadArgumentsAreRefused) {
  const DeviceHandle device({.device = "reference"});
  const auto zeros = [&](const Shape& shape, ElementType type = f32) { return Tensor::zeros(device, type, shape); };
  const Tensor x = zeros({2, 3, 5, 7});
  EXPECT_TRUE(refuses([&] { quantize(Tensor{}); }, {"quantize: x", "empty handle"}));
  EXPECT_TRUE(refuses([&] { quantize(zeros({2}, i32)); }, {"x is i32[2]", "f32"}));
  EXPECT_TRUE(refuses([&] { quantize(zeros({2, 0})); }, {"x is f32[2, 0]", "elements"}));
  EXPECT_TRUE(refuses([&] { quantize(x, {.qmax = 128}); }, {"qmax", "128"}));
  EXPECT_TRUE(refuses([&] { quantize(x, {.qmax = 256, .positive_only = true}); }, {"qmax", "256"}));
  EXPECT_TRUE(refuses([&] { quantize(x, {.qmax = 0}); }, {"qmax", "not 0"}));
  EXPECT_TRUE(
      refuses([&] { quantize(x, {.scales = zeros({30})}); }, {"scales is f32[30]", "[2, 3, 5] or [2, 1, 5] or [1]"}));
  EXPECT_TRUE(refuses([&] { quantize(x, {.scales = zeros({1}, f16)}); }, {"scales is f16[1]"}));
  EXPECT_TRUE(refuses([&] { quantize(x, {.scales = zeros({1}), .per_token = true}); }, {"per_token"}));
  EXPECT_TRUE(refuses([&] { quantize(zeros({2, 3}), {.per_token = true}); }, {"per_token", "f32[2, 3]"}));
  const Tensor foreign = Tensor::zeros(DeviceHandle({.device = "reference"}), f32, {1});
  EXPECT_TRUE(refuses([&] { quantize(x, {.scales = foreign}); }, {"scales", "another device"}));
  EXPECT_TRUE(refuses([&] { quantize_weights(x, LowBitFormat::int8); }, {"quantize_weights: w is f32[2, 3, 5, 7]"}));
  EXPECT_TRUE(refuses([&] { quantize_weights(zeros({2, 2}), LowBitFormat{3}); }, {"3 is not a LowBitFormat"}));
  EXPECT_TRUE(refuses([&] { pack_state(x, 0); }, {"pack_state: block", "not 0"}));
  const auto [codes, scales, block] = pack_state(x);
  EXPECT_TRUE(refuses([&] { unpack_state(PackedState{codes, scales, 16}); }, {"packed.scales is f32[7]", "[14]"}));
  EXPECT_TRUE(refuses([&] { unpack_state(PackedState{x, scales}); }, {"packed.codes", "i8"}));
  EXPECT_TRUE(refuses([&] { unpack_state(PackedState{codes, scales}, i32); }, {"unpack_state: type", "i32"}));
}

}  // namespace
}  // namespace whelp::testing
