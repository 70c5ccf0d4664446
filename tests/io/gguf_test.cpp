#include "io/gguf.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "support/bad_input.h"
#include "support/gguf_reader.h"
#include "support/temp_folder.h"

namespace whelp {
namespace {

using namespace std::string_literals;

GgufTensor tensor_of(const std::string& name, const Shape& shape, GgufType type, const std::vector<double>& values) {
  return {name, shape, type, [=] { return HostTensor::from({DType::f32, shape}, values); }};
}

TEST(Gguf, LaysOutEveryByte) {
  const TempFolder folder;
  GgufMetadata metadata;
  metadata.add_count("n", 258);
  metadata.add_texts("t", std::vector{"é"s});
  write_gguf(folder / "a", metadata, std::vector{tensor_of("w", {1, 2}, GgufType::f16, {1, -2})});

  const auto wide = [](char value) { return value + std::string(7, '\0'); };
  std::string expected = "GGUF\3\0\0\0"s + wide(1) + wide(2);
  expected += wide(1) + "n\4\0\0\0\2\1\0\0"s;
  expected += wide(1) + "t\x09\0\0\0\x08\0\0\0"s + wide(1) + wide(2) + "é";
  expected += wide(1) + "w\2\0\0\0"s + wide(2) + wide(1) + "\1\0\0\0"s + wide(0);
  expected.resize(128);
  expected += "\0\x3c\0\xc0"s;
  expected.resize(160);
  EXPECT_EQ(read_file(folder / "a"), expected);
}

TEST(Gguf, KeepsEachTypeWithinItsRounding) {
  const TempFolder folder;
  Random random(1);
  // More than one write's worth, in blocks of very different sizes.
  const Shape shape{8200, 32};
  std::vector<double> values(shape[0] * shape[1]);
  const auto reach = [](size_t i) { return std::ldexp(1.0, static_cast<int>(i / 32 % 12) - 4); };
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = reach(i) * static_cast<double>(random.below(8193) - 4096) / 4096;
  }
  write_gguf(folder / "a", {},
             std::vector{tensor_of("odd", {3}, GgufType::f32, {1, 2, 1e30F}),
                         tensor_of("q", shape, GgufType::q8_0, values), tensor_of("h", shape, GgufType::f16, values),
                         tensor_of("tiny", {32}, GgufType::q8_0, std::vector<double>(32, 1e-42))});

  const GgufReader file(folder / "a");
  EXPECT_EQ(file.tensors.at("odd").values, (std::vector<float>{1, 2, 1e30F}));
  EXPECT_EQ(file.tensors.at("tiny").values, std::vector<float>(32));
  const std::vector<float>& halves = file.tensors.at("h").values;
  const std::vector<float>& bytes = file.tensors.at("q").values;
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_NEAR(halves[i], values[i], std::abs(values[i]) * 0x1p-11) << i;
    ASSERT_NEAR(bytes[i], values[i], reach(i) * (0.5 / 127 + 0x1p-11)) << i;
  }
}

TEST(Gguf, RefusesWhatATypeCannotHoldAndKeepsTheOldFile) {
  const TempFolder folder;
  const auto path = folder.write("a", "old");
  const auto write = [&](GgufType type, double value) {
    return [=] { write_gguf(path, {}, std::vector{tensor_of("w", {1, 32}, type, std::vector<double>(32, value))}); };
  };
  EXPECT_TRUE(refuses(write(GgufType::f16, -70000), {"'w'", "-70000", "f16 ends at 65504"}));
  EXPECT_TRUE(refuses(write(GgufType::q8_0, 1e7), {"'w'", "q8_0"}));
  EXPECT_TRUE(refuses(write(GgufType::f32, std::numeric_limits<double>::quiet_NaN()), {"'w'", "nan"}));
  EXPECT_TRUE(refuses([] { GgufMetadata().add_count("n", int64_t{1} << 32); }, {"n is 4294967296"}));
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);

  write(GgufType::q8_0, 127 * 1024)();
  EXPECT_EQ(GgufReader(path).tensors.at("w").values, std::vector<float>(32, 127 * 1024));
}

}  // namespace
}  // namespace whelp
