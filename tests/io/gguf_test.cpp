#include "io/gguf.h"

#include <gtest/gtest.h>

#include "core/error.h"
#include "core/host_tensor.h"
#include "io/files.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"

namespace whelp {
namespace {

using namespace std::string_literals;

TEST(Gguf, LaysOutEveryByte) {
  const TempFolder folder;
  GgufMetadata metadata;
  metadata.add_count("n", 258);
  metadata.add_texts("t", std::vector{"é"s});
  const HostTensor values = HostTensor::from({DType::f16, {1, 2}}, std::vector{1.0, -2.0});
  write_gguf(folder / "a", metadata,
             std::vector{GgufTensor{"w", values.type, [&](const auto& sink) { sink(values.bytes); }}});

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

TEST(Gguf, KeepsTheOldFileIfATensorFails) {
  const TempFolder folder;
  const auto path = folder.write("a", "old");
  const GgufTensor bad{"w", {DType::f32, {1}}, [](const auto& /*sink*/) { refuse("no {}", "w"); }};
  EXPECT_TRUE(refuses([&] { write_gguf(path, {}, std::vector{bad}); }, {"no w"}));
  EXPECT_TRUE(refuses([] { GgufMetadata().add_count("n", int64_t{1} << 32); }, {"n is 4294967296"}));
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

}  // namespace
}  // namespace whelp
