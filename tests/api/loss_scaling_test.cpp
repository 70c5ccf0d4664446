#include <array>
#include <cmath>
#include <limits>

#include "api/on_every_device.h"

namespace whelp::testing {
namespace {

using enum ElementType;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// One rounding in a 16-bit type, and a few in the others.
double tolerance_of(ElementType type) { return type == f64 ? 1e-13 : type == f32 ? 2e-6 : type == f16 ? 5e-4 : 4e-3; }

/// Checks a call against the definition, worked in f64 from what the tensors hold.
void expect_definition(const std::vector<Tensor>& gradients, double max_norm, double loss_scale) {
  std::vector<std::vector<double>> expected;
  double squares = 0;
  ElementType norm_type = f32;
  for (const Tensor& gradient : gradients) {
    if (gradient.type() == f64 && gradient.elements() > 0) norm_type = f64;
    for (double& value : expected.emplace_back(gradient.read<double>())) {
      value /= loss_scale;
      squares += value * value;
    }
  }
  const double norm = std::sqrt(squares);
  const double factor = max_norm > 0 && norm > max_norm ? max_norm / (norm + 1e-6) : 1;

  const GradientCheck check = unscale_clip(gradients, max_norm, loss_scale);
  EXPECT_EQ(number_in(check.found_inf), 0);
  EXPECT_EQ(check.norm.type(), norm_type);
  const bool all_f64 = std::ranges::all_of(gradients, [](const Tensor& tensor) { return tensor.type() == f64; });
  const auto tolerance = [&](ElementType type) { return tolerance_of(type == f64 && !all_f64 ? f32 : type); };
  EXPECT_NEAR(number_in(check.norm), norm, norm * tolerance(norm_type));
  for (size_t i = 0; i < gradients.size(); ++i) {
    for (double& value : expected[i]) value *= factor;
    EXPECT_LE(relative_error(gradients[i].read<double>(), expected[i]), tolerance(gradients[i].type())) << i;
  }
}

class UnscaleClip : public OnEveryDevice {};

TEST_P(UnscaleClip, NoElementsOneAndOddCounts) {
  for (const ElementType type : float_types()) {
    for (const int64_t count : {0, 1, 7, 70001}) {
      SCOPED_TRACE(::testing::Message() << "type " << static_cast<int>(type) << ", count " << count);
      expect_definition({gaussian({count}, 1, type)}, 0.01, 3);
      expect_definition({gaussian({count}, 2, type)}, 1000, 4);
      expect_definition({gaussian({count}, 3, type)}, 0, 0.25);
    }
  }
}

TEST_P(UnscaleClip, ManyTensorsOfMixedTypesShareOneNorm) {
  std::vector<Tensor> gradients;
  for (const ElementType type : float_types()) {
    for (const Shape& shape : std::vector<Shape>{{5, 3}, {0, 4}, {}, {4099}}) {
      gradients.push_back(gaussian(shape, gradients.size(), type));
    }
  }
  expect_definition(gradients, 1, 8);
  expect_definition(gradients, kInfinity, 0.5);
}

TEST_P(UnscaleClip, OneInfOrNanAtEitherEndIsFoundAndNothingIsClipped) {
  for (const ElementType type : float_types()) {
    const std::vector gradients{Tensor::zeros(device(), type, {9001}), Tensor::zeros(device(), type, {4099})};
    for (const double stray : {kInfinity, -kInfinity, kNan}) {
      for (const auto& [tensor, place] : {std::pair{0, 0}, {0, 9000}, {1, 0}, {1, 4098}}) {
        std::array values{std::vector<double>(9001, 6), std::vector<double>(4099, 6)};
        values[tensor][place] = stray;
        for (const int i : {0, 1}) gradients[i].write(values[i]);
        const GradientCheck check = unscale_clip(gradients, 1, 2);
        EXPECT_EQ(number_in(check.found_inf), 1) << stray << " at " << place;
        EXPECT_EQ(number_in(check.norm), kInfinity);
        for (const int i : {0, 1}) {
          EXPECT_EQ(std::ranges::count(gradients[i].read<double>(), 3), std::ssize(values[i]) - (i == tensor));
        }
      }
    }
  }
}

TEST_P(UnscaleClip, OverflowIsJudgedAfterUnscaling) {
  EXPECT_EQ(number_in(unscale_clip(vector_of({2e19, 2e19}), 1).found_inf), 1);
  expect_definition({vector_of({3e20, 4e20})}, 1, 0x1p40);
  for (const ElementType type : float_types()) {
    if (type == f64) expect_definition({vector_of({3e100, 4e100}, f64)}, 1, 2);
    if (type != f16) continue;
    expect_definition({vector_of({60000, -60000}, f16)}, 0, 1);
    EXPECT_EQ(number_in(unscale_clip(vector_of({60000}, f16), 0, 0.5).found_inf), 1);
  }
}

TEST_P(UnscaleClip, FortyMillionElementsAtWebGpusDefaultLimits) {
  if (GetParam().label != "webgpu_portable") GTEST_SKIP() << "only there do they lie in pieces";
  const Tensor gradient = gaussian({40'000'001}, 1);
  ASSERT_EQ(Internals::of(gradient).storage->placed.pieces.size(), 2);
  expect_definition({gradient}, 100, 2);

  std::vector<float> values(2 * 20'000'001);
  values.back() = kNan;
  const Tensor long_rows = Tensor::from(device(), f32, {2, 20'000'001}, values);
  EXPECT_EQ(number_in(unscale_clip(long_rows, 1).found_inf), 1);
}

TEST_P(UnscaleClip, MoreThanTwoBillionElements) {
  if (std::getenv("WHELP_TEST_HUGE") == nullptr || GetParam().label != "cuda") {  // NOLINT(concurrency-mt-unsafe)
    GTEST_SKIP() << "set WHELP_TEST_HUGE=1 on a machine with CUDA and 16 GiB of memory";
  }
  constexpr int64_t kHead = int64_t{1} << 31;
  constexpr int64_t kTail = 1'000'003;
  // As bf16. The tail holds a third of the squares, so the norm is wrong unless both parts are counted once.
  constexpr uint16_t kTwo = 0x4000;
  constexpr uint16_t kSixtyFour = 0x4280;
  constexpr uint16_t kInf = 0x7f80;
  constexpr uint16_t kDoubling = 0x80;
  std::vector<uint16_t> bits(kHead + kTail, kTwo);
  std::fill(bits.begin() + kHead, bits.end(), kSixtyFour);
  const Tensor gradient = Tensor::zeros(device(), bf16, {kHead + kTail});
  gradient.write_bytes(std::as_bytes(std::span(bits)));

  const double norm = std::sqrt(kHead + 32.0 * 32 * kTail);
  const GradientCheck check = unscale_clip(gradient, norm / 4, 2);
  EXPECT_EQ(number_in(check.found_inf), 0);
  EXPECT_NEAR(number_in(check.norm), norm, 1e-5 * norm);
  for (uint16_t& element : bits) element -= 3 * kDoubling;
  EXPECT_TRUE(std::ranges::equal(gradient.read_bytes(), std::as_bytes(std::span(bits))));

  bits.back() = kInf;
  gradient.write_bytes(std::as_bytes(std::span(bits)));
  const GradientCheck stray = unscale_clip(gradient, 1);
  EXPECT_EQ(number_in(stray.found_inf), 1);
  EXPECT_EQ(number_in(stray.norm), kInfinity);
}

TEST_P(UnscaleClip, TypesThatTheDeviceLacksAreRefused) {
  for (const auto& [type, name] : {std::pair{f64, "f64"}, {f16, "f16"}, {bf16, "bf16"}}) {
    if (std::ranges::count(float_types(), type) > 0) continue;
    EXPECT_TRUE(refuses([&] { unscale_clip(vector_of({1, 2}, type), 1); }, {"unscale_clip", "webgpu", name}));
  }
}

TEST_P(UnscaleClip, ALoopCompilesOnceAndHeldResultsStay) {
  const Tensor gradient = vector_of({48, 64});
  const GradientCheck first = unscale_clip(gradient, 0);
  for (const double scale : {2, 4, 2}) unscale_clip(gradient, 0, scale);
  EXPECT_EQ(cached_programs(), 2);
  EXPECT_EQ(number_in(first.norm), 80);
  EXPECT_EQ(gradient.read<double>(), (std::vector{3.0, 4.0}));
  for (const double value : {1, 2, 3}) EXPECT_EQ(number_in(unscale_clip(vector_of({value}), 0).norm), value);
  EXPECT_EQ(cached_programs(), 2);
}

TEST_P(UnscaleClip, TheScaleCanStayOnTheDevice) {
  const Tensor scale = vector_of({8});
  const Tensor tracker = Tensor::zeros(device(), i32, {1});
  const Tensor gradient = Tensor::zeros(device(), f32, {2});
  for (const double last : {32.0, kInfinity, 32.0}) {
    gradient.write(std::vector{24.0, last});
    update_loss_scale(unscale_clip(gradient, 100, scale).found_inf, scale, tracker);
  }
  EXPECT_EQ(gradient.read<double>(), (std::vector{6.0, 8.0}));
  EXPECT_EQ(number_in(scale), 4);
  EXPECT_EQ(number_in(tracker), 1);
  EXPECT_EQ(cached_programs(), 2);
}

WHELP_RUN_ON_EVERY_DEVICE(UnscaleClip);

class UpdateLossScale : public OnEveryDevice {};

TEST_P(UpdateLossScale, FollowsItsTableWithoutTheBoundsOfTraining) {
  struct Row {
    double found_inf, scale;
    int32_t tracker, interval;
    double backoff, new_scale;
    int32_t new_tracker;
  };
  for (const Row& row : std::vector<Row>{{1, 65536, 7, 2000, 0.5, 32768, 0},
                                         {1, 64, 9, 10, 0.25, 16, 0},
                                         {0, 64, 9, 10, 0.25, 128, 0},
                                         {0, 64, 50, 10, 0.25, 128, 0},
                                         {0, 64, 8, 10, 0.25, 64, 9},
                                         {0, 3, 0, 1, 0.5, 6, 0},
                                         {1, 1, 0, 10, 0.5, 0.5, 0},
                                         {0, 0x1p24, 9, 10, 0.5, 0x1p25, 0}}) {
    const Tensor scale = vector_of({row.scale});
    const Tensor tracker = Tensor::from(device(), i32, {}, std::array{row.tracker});
    update_loss_scale(vector_of({row.found_inf}), scale, tracker, row.interval, row.backoff);
    EXPECT_EQ(number_in(scale), row.new_scale);
    EXPECT_EQ(number_in(tracker), row.new_tracker);
  }
}

WHELP_RUN_ON_EVERY_DEVICE(UpdateLossScale);

TEST(LossScaling, BadArgumentsAreRefusedAndChangeNothing) {
  const DeviceHandle device({.device = "reference"});
  const Tensor gradient = Tensor::from(device, f32, {2}, std::vector{3.0, 4.0});
  const Tensor one = Tensor::from(device, f32, {1}, std::vector{1.0});
  const Tensor flag = Tensor::zeros(device, f32, {1});
  const Tensor tracker = Tensor::zeros(device, i32, {1});
  const Tensor foreign = Tensor::zeros(DeviceHandle({.device = "cpu"}), f32, {1});
  for (const double scale : {0.0, -1.0, kNan, kInfinity, 1e39, 1e-46}) {
    EXPECT_TRUE(refuses([&] { unscale_clip(gradient, 1, scale); }, {"unscale_clip", "loss_scale"})) << scale;
  }
  for (const double max_norm : {-1.0, kNan})
    EXPECT_TRUE(refuses([&] { unscale_clip(gradient, max_norm); }, {"max_norm"}));
  EXPECT_TRUE(refuses([&] { unscale_clip(std::vector<Tensor>{}, 1); }, {"at least one"}));
  EXPECT_TRUE(refuses([&] { unscale_clip({gradient, Tensor()}, 1); }, {"gradient 1", "empty handle"}));
  EXPECT_TRUE(refuses([&] { unscale_clip({gradient, one, gradient}, 1); }, {"gradient 0 and gradient 2", "same"}));
  EXPECT_TRUE(refuses([&] { unscale_clip({gradient, foreign}, 1); }, {"gradient 1", "cpu", "reference"}));
  EXPECT_TRUE(refuses([&] { unscale_clip(tracker, 1); }, {"gradient 0", "i32[1]"}));
  EXPECT_TRUE(refuses([&] { unscale_clip(one, 1, gradient); }, {"loss_scale", "f32[2]"}));
  EXPECT_TRUE(refuses([&] { unscale_clip(one, 1, one); }, {"loss_scale", "same"}));

  EXPECT_TRUE(refuses([&] { update_loss_scale(flag, one, tracker, 0); }, {"growth_interval"}));
  for (const double backoff : {0.0, 1.5, kNan}) {
    EXPECT_TRUE(refuses([&] { update_loss_scale(flag, one, tracker, 1, backoff); }, {"backoff"}));
  }
  EXPECT_TRUE(refuses([&] { update_loss_scale(flag, tracker, one); }, {"scale is i32[1]"}));
  EXPECT_EQ(gradient.read<double>(), (std::vector{3.0, 4.0}));
  EXPECT_EQ(number_in(one), 1);
}

TEST(LossScaling, TheCacheOfProgramsIsBounded) {
  const DeviceHandle device({.device = "reference"});
  const Tensor gradient = Tensor::from(device, f32, {2}, std::vector{3.0, 4.0});
  const GradientCheck first = unscale_clip(gradient, 0);
  for (size_t i = 0; i < ProgramCache::kCapacity + 5; ++i) unscale_clip(gradient, 10.0 + static_cast<double>(i));
  EXPECT_EQ(Internals::of(device).programs.size(), ProgramCache::kCapacity);
  EXPECT_EQ(number_in(first.norm), 5);
}

}  // namespace
}  // namespace whelp::testing
