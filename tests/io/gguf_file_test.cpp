#include "io/gguf_file.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "support/bad_input.h"
#include "support/temp_folder.h"

namespace whelp {
namespace {

template <typename T>
std::string bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string text(std::string_view letters) { return bytes<uint64_t>(letters.size()).append(letters); }
std::string kind(GgufKind own) { return bytes(static_cast<uint32_t>(own)); }
std::string list(GgufKind element, uint64_t count) { return kind(GgufKind::array) + kind(element) + bytes(count); }

/// Sizes go from the innermost, as in the file.
std::string tensor(std::string_view name, const Shape& sizes, uint32_t type, uint64_t offset) {
  std::string entry = text(name) + bytes<uint32_t>(sizes.size());
  for (const int64_t size : sizes) entry += bytes(size);
  return entry + bytes(type) + bytes(offset);
}

class GgufReading : public testing::Test {
 protected:
  /// Its data are 256 bytes that count up.
  GgufFile open(const std::vector<std::string>& keys, const std::vector<std::string>& tensors = {}) {
    std::string file = "GGUF" + bytes(kGgufVersion) + bytes<uint64_t>(tensors.size()) + bytes<uint64_t>(keys.size());
    for (const std::string& entry : keys) file += entry;
    for (const std::string& entry : tensors) file += entry;
    file.resize((file.size() + 31) / 32 * 32);
    for (int i = 0; i < 256; ++i) file += static_cast<char>(i);
    return open_raw(file);
  }

  GgufFile open_raw(std::string_view file) { return GgufFile(folder.write("a.gguf", file)); }

  TempFolder folder;
};

TEST_F(GgufReading, GivesKeysAndTensors) {
  const GgufFile file =
      open({text("count") + kind(GgufKind::u16) + bytes<uint16_t>(7), text("rate") + kind(GgufKind::f32) + bytes(0.2F),
            text("words") + list(GgufKind::text, 2) + text("a") + text("\xff"),
            text("marks") + list(GgufKind::flag, 2) + bytes(true) + bytes(false)},
           {tensor("b", {32, 2}, 8, 32), tensor("a", {3}, 0, 0)});
  EXPECT_EQ(file.count("count"), 7);
  EXPECT_EQ(file.count("absent"), std::nullopt);
  EXPECT_EQ(file.setting("rate"), 0.2);
  EXPECT_EQ(file.setting("marks"), nlohmann::json({true, false}));
  EXPECT_EQ(file.texts("words"), (std::vector<std::string_view>{"a", "\xff"}));
  EXPECT_TRUE(refuses([&] { return file.text("count"); }, {"'count' is not text"}));
  EXPECT_TRUE(refuses([&] { return file.count("words"); }, {"'words' is not a count"}));

  const TensorView& blocks = file.tensors().at("b");
  EXPECT_EQ(blocks.type, (TensorType{DType::q8_0, {2, 32}}));
  EXPECT_EQ(blocks.bytes.size(), 68);
  EXPECT_EQ(blocks.bytes.front(), std::byte{32});
}

TEST_F(GgufReading, RefusesOtherFiles) {
  EXPECT_TRUE(refuses([&] { open_raw(""); }, {"not a GGUF file"}));
  EXPECT_TRUE(refuses([&] { open_raw("version https://git-lfs.github.com/spec/v1"); }, {"git lfs pull"}));
  EXPECT_TRUE(refuses([&] { open_raw("GGUF" + bytes(1)); }, {"version 1"}));
  EXPECT_TRUE(refuses([&] { open_raw("GGUF" + bytes(3 << 24)); }, {"big-endian"}));
}

TEST_F(GgufReading, RefusesCountsThatTheFileCannotHold) {
  constexpr uint64_t kHuge = uint64_t{1} << 62;
  const std::string start = "GGUF" + bytes(kGgufVersion);
  EXPECT_TRUE(refuses([&] { open_raw(start + bytes(kHuge) + bytes<uint64_t>(0)); }, {"tensors", "at most"}));
  EXPECT_TRUE(refuses([&] { open_raw(start + bytes<uint64_t>(0) + bytes(kHuge)); }, {"keys", "at most"}));
  EXPECT_TRUE(refuses([&] { open({text("a") + list(GgufKind::f32, kHuge)}); }, {"entries", "at most"}));
  EXPECT_TRUE(refuses([&] { open({text("a") + list(GgufKind::f32, 1000)}); }, {"past its end"}));
  EXPECT_TRUE(refuses([&] { open({text("a") + kind(GgufKind::text) + bytes(~uint64_t{0})}); }, {"past its end"}));
  EXPECT_TRUE(refuses([&] { open({text("a") + list(GgufKind::array, 1)}); }, {"list of lists"}));
  const std::string flag = text("a") + kind(GgufKind::flag) + bytes(true);
  EXPECT_TRUE(refuses([&] { open({flag, flag}); }, {"'a' twice"}));
  EXPECT_TRUE(refuses([&] { open({text("general.alignment") + kind(GgufKind::u32) + bytes(0)}); }, {"alignment"}));
}

TEST_F(GgufReading, RefusesTensorsThatDoNotFit) {
  const auto refused = [&](const std::vector<std::string>& tensors, std::string_view cause) {
    return refuses([&] { open({}, tensors); }, {cause});
  };
  EXPECT_TRUE(refused({tensor("a", {65}, 0, 0)}, "ends before tensor 'a'"));
  EXPECT_TRUE(refused({tensor("a", {8}, 0, ~uint64_t{31})}, "ends before tensor 'a'"));
  EXPECT_TRUE(refused({tensor("a", {8}, 0, 4)}, "multiple of 32"));
  EXPECT_TRUE(refused({tensor("a", {9}, 0, 0), tensor("b", {1}, 0, 32)}, "'b' overlaps"));
  EXPECT_TRUE(refused({tensor("a", {1}, 0, 0), tensor("a", {1}, 0, 32)}, "twice"));
  EXPECT_TRUE(refused({tensor("a", {int64_t{1} << 32, int64_t{1} << 32}, 0, 0)}, "a size of"));
  EXPECT_TRUE(refused({tensor("a", {-1}, 0, 0)}, "a size of -1"));
  EXPECT_TRUE(refused({tensor("a", {1, 1, 1, 1, 1}, 0, 0)}, "dimensions"));
  EXPECT_TRUE(refused({tensor("a", {32, 8}, 12, 0)}, "not whole blocks"));
  EXPECT_TRUE(refused({tensor("a", {256}, 16, 0)}, "IQ2_XXS, but whelp reads only F32, F16, BF16, Q4_0"));
  EXPECT_TRUE(refused({tensor("a", {256}, 999, 0)}, "type 999"));
}

TEST(GgufShard, ComesFromAName) {
  EXPECT_EQ(GgufShard::parse("a-00002-of-00013.gguf").value_or(GgufShard{}).name_of(13), "a-00013-of-00013.gguf");
  for (const char* name : {"a.gguf", "a-00000-of-00002.gguf", "a-00003-of-00002.gguf", "a-0001x-of-00002.gguf"}) {
    EXPECT_FALSE(GgufShard::parse(name)) << name;
  }
}

}  // namespace
}  // namespace whelp
