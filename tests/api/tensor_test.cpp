#include "api/on_every_device.h"

namespace whelp::testing {
namespace {

using enum ElementType;

class Tensors : public OnEveryDevice {};

TEST_P(Tensors, EveryTypeStartsAtZeroAndKeepsWhatIsWritten) {
  const std::vector<float> values{1, -2.5F, 0.375F};
  for (const ElementType type : {f64, f32, f16, bf16}) {
    const Tensor tensor = Tensor::zeros(device(), type, {3, 1});
    EXPECT_EQ(tensor.type(), type);
    EXPECT_EQ(tensor.shape(), (Shape{3, 1}));
    EXPECT_EQ(tensor.read<double>(), std::vector<double>(3));
    tensor.write(values);
    EXPECT_EQ(tensor.read<float>(), values);
  }
  const std::vector<int32_t> integers{1 << 30, -1, 7};
  const std::vector<int8_t> codes{-128, 127, 5};
  EXPECT_EQ(Tensor::from(device(), i32, {3}, integers).read<int32_t>(), integers);
  EXPECT_EQ(Tensor::from(device(), i8, {3}, codes).read<int8_t>(), codes);
  EXPECT_EQ(vector_of({1.00390625, 1.01171875}, bf16).read<double>(), (std::vector{1.0, 1.015625}));
  EXPECT_EQ(vector_of({1}, f16).read_bytes(), (std::vector{std::byte{0}, std::byte{0x3c}}));
}

TEST_P(Tensors, ThoseSideBySideAreIndependent) {
  std::vector<Tensor> tensors = Tensor::many_zeros(device(), f32, {{2}, {0, 5}, {}, {1, 2}});
  tensors[0].write(std::vector{1.0, 2.0});
  tensors[1].write(std::vector<float>{});
  tensors[2].write(std::vector{3.0});
  EXPECT_EQ(tensors[0].read<double>(), (std::vector{1.0, 2.0}));
  EXPECT_TRUE(tensors[1].read<double>().empty());
  EXPECT_EQ(tensors[3].read<double>(), (std::vector{0.0, 0.0}));
  const Tensor last_one = tensors[2];
  tensors.clear();
  EXPECT_EQ(number_in(last_one), 3);
}

TEST_P(Tensors, ATensorKeepsItsDeviceOpen) {
  const Tensor tensor = Tensor::from(open(), f32, {2}, std::vector{3.0, 4.0});
  EXPECT_EQ(number_in(unscale_clip(tensor, 0).norm), 5);
  EXPECT_TRUE(tensor.device().id().starts_with(GetParam().device));
}

TEST_P(Tensors, TheLastHandleFreesTheMemory) {
  Tensor tensor = vector_of({3, 4});
  const std::weak_ptr memory = Internals::of(tensor).storage->buffers.at(0);
  unscale_clip(tensor, 1);
  EXPECT_FALSE(memory.expired());
  tensor = {};
  EXPECT_TRUE(memory.expired());
  EXPECT_EQ(number_in(vector_of({7})), 7);
}

TEST_P(Tensors, CopiesBetweenFloatTypesButF64) {
  const std::vector<double> values{1, -2.5, 0.375};
  for (const ElementType from : float_types()) {
    for (const ElementType to : float_types()) {
      const Tensor target = Tensor::zeros(device(), to, {3});
      const auto copy = [&] { target.copy_from(vector_of(values, from)); };
      if (from == f64 || to == f64) {
        EXPECT_TRUE(refuses(copy, {"copy_from", "f64[3]"}));
        continue;
      }
      copy();
      EXPECT_EQ(target.read<double>(), values);
    }
  }
}

WHELP_RUN_ON_EVERY_DEVICE(Tensors);

TEST(Tensor, BadArgumentsAreRefused) {
  const DeviceHandle device({.device = "reference"});
  const Tensor tensor = Tensor::zeros(device, f16, {2, 3});
  constexpr int64_t kVast = int64_t{1} << 40;
  EXPECT_TRUE(refuses([&] { Tensor::zeros(device, f32, {2, -1}); }, {"[2, -1]"}));
  EXPECT_TRUE(refuses([&] { Tensor::zeros(device, f32, {kVast, 0, kVast}); }, {"2^48"}));
  EXPECT_TRUE(refuses([&] { Tensor::zeros(device, f64, {kVast}); }, {"8192.0 GiB", "reference"}));
  EXPECT_TRUE(refuses([&] { tensor.write(std::vector<float>(5)); }, {"f16[2, 3]", "6 elements", "5 values"}));
  EXPECT_TRUE(refuses([&] { tensor.write_bytes(std::vector<std::byte>(6)); }, {"12 bytes"}));
  EXPECT_TRUE(refuses([&] { return tensor.read<int32_t>(); }, {"f16[2, 3]", "i32"}));
  EXPECT_TRUE(refuses([&] { return Tensor().shape(); }, {"empty handle"}));
  EXPECT_TRUE(refuses([&] { return DeviceHandle({.device = "tpu"}); }, {"tpu"}));
}

TEST(Tensor, OnlyRowsTooLongToCutBetweenAreFlattened) {
  const DeviceInfo device{.max_tensor_bytes = 4096};
  for (const DType dtype : {DType::f32, DType::f16}) {
    EXPECT_EQ(shape_in_graphs({dtype, {2, 512}}, device), (Shape{2, 512}));
    EXPECT_EQ(shape_in_graphs({dtype, {1000, 16}}, device), (Shape{1000, 16}));
    EXPECT_EQ(shape_in_graphs({dtype, {1000, 17}}, device), (Shape{17000}));
  }
}

}  // namespace
}  // namespace whelp::testing
