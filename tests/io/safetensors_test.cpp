#include "io/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/json.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"

namespace whelp {
namespace {

std::vector<TensorToWrite> examples() {
  const auto tensor = [](const char* name, const TensorType& type, const std::vector<double>& values) {
    return TensorToWrite{name, type, [=] { return HostTensor::from(type, values); }};
  };
  return {tensor("half", {DType::bf16, {3}}, {1, -2, 0.5}), tensor("matrix", {DType::f32, {2, 2}}, {1, 2, 3, 4}),
          tensor("count", {DType::i32, {}}, {7}), tensor("none", {DType::f64, {0, 5}}, {})};
}

std::string file_of(std::string_view header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(data_bytes, '\0');
}

::testing::AssertionResult is_refused(const std::string& bytes, std::string_view cause) {
  const TempFolder folder;
  return refuses([&] { SafetensorsFile{folder.write("m.safetensors", bytes)}; }, {"m.safetensors", cause});
}

TEST(Safetensors, RoundTrips) {
  const TempFolder folder;
  const Metadata metadata{{"format", "pt"}, {"note", "\"é\"\n"}};
  write_safetensors(folder / "m", examples(), metadata);
  const SafetensorsFile file(folder / "m");
  EXPECT_EQ(file.metadata(), metadata);
  EXPECT_EQ(file.entries().size(), 4);
  for (const TensorToWrite& tensor : examples()) {
    EXPECT_EQ(file.read(tensor.name).type, tensor.type);
    EXPECT_EQ(file.read(tensor.name).bytes, tensor.fetch().bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(file.entries().at(tensor.name).bytes.data()) % size_of(tensor.type.dtype), 0);
  }
  EXPECT_TRUE(refuses([&] { return file.read("absent"); }, {"no tensor 'absent'"}));
}

TEST(Safetensors, AQueueWritesTheLastVersionAndTellsOfFailures) {
  const TempFolder folder;
  write_safetensors(folder / "direct", examples(), {{"version", "2"}});
  WorkQueue queue(8);
  for (const char* version : {"1", "2"})
    write_safetensors(folder / "queued", examples(), {{"version", version}}, &queue);
  queue.finish();
  EXPECT_EQ(read_file(folder / "queued"), read_file(folder / "direct"));

  const auto write_below_a_file = [&] {
    write_safetensors(folder / "direct/m", examples(), {}, &queue);
    queue.finish();
  };
  EXPECT_TRUE(refuses<Error>(write_below_a_file, {"direct/m"}));
}

TEST(Safetensors, HasTheSameBytesInAnyOrder) {
  const TempFolder folder;
  std::vector<TensorToWrite> tensors = examples();
  write_safetensors(folder / "a", tensors);
  std::ranges::reverse(tensors);
  write_safetensors(folder / "b", tensors);
  EXPECT_EQ(read_file(folder / "a"), read_file(folder / "b"));

  write_safetensors(folder / "c", std::span(tensors).last(1));
  EXPECT_EQ(read_file(folder / "c"), file_of(R"({"half":{"data_offsets":[0,6],"dtype":"BF16","shape":[3]}}      )", 0) +
                                         std::string("\x80\x3f\x00\xc0\x00\x3f", 6));
}

TEST(Safetensors, NamesWhatAFileIsInstead) {
  EXPECT_TRUE(is_refused("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"));
  EXPECT_TRUE(is_refused("\x80\x04\x95 and the rest of it", "pickle"));
  EXPECT_TRUE(is_refused("PK\x03\x04 archive/data.pkl", "pickle"));
  EXPECT_TRUE(is_refused("<!DOCTYPE html><title>404</title>", "not a safetensors file"));
  EXPECT_TRUE(is_refused("", "truncated"));
}

TEST(Safetensors, TakesAHeaderWhoseLengthLooksLikeAPickle) {
  const TempFolder folder;
  EXPECT_TRUE(SafetensorsFile(folder.write("m", file_of("{}" + std::string(0x280 - 2, ' '), 0))).entries().empty());
}

TEST(Safetensors, RefusesOffsetsThatDoNotAddUp) {
  const auto entry = [](const std::string& name, const std::string& shape, const std::string& offsets) {
    return '"' + name + R"(":{"dtype":"F32","shape":[)" + shape + R"(],"data_offsets":[)" + offsets + "]}";
  };
  const auto one = [&](const char* shape, const char* offsets, size_t bytes) {
    return file_of('{' + entry("a", shape, offsets) + '}', bytes);
  };
  EXPECT_TRUE(is_refused(file_of('{' + entry("a", "2", "0,8") + ',' + entry("b", "2", "4,12") + '}', 12), "overlaps"));
  EXPECT_TRUE(is_refused(one("2", "0,8", 7), "truncated"));
  EXPECT_TRUE(is_refused(one("2", "0,8", 9), "follow its last tensor"));
  EXPECT_TRUE(is_refused(one("1", "4,8", 8), "gap"));
  EXPECT_TRUE(is_refused(one("3", "0,8", 8), "span 8 bytes"));
  EXPECT_TRUE(is_refused(one("4611686018427387904,4", "0,0", 0), "overflows"));
  EXPECT_TRUE(is_refused(one("1099511627776", "0,4398046511104", 8), "truncated"));
  EXPECT_TRUE(is_refused(one("2", "18446744073709551608,0", 8), "no valid"));
  EXPECT_TRUE(is_refused(one("-2", "0,8", 8), "no valid"));
  EXPECT_TRUE(is_refused(std::string(8, '\xff') + "{}", "claims a header"));
  EXPECT_TRUE(is_refused(file_of("{\"a\":" + std::string(1'000'000, '['), 0), "nested more than 64"));
  EXPECT_TRUE(is_refused(file_of(R"({"__metadata__":{"a":1}})", 0), "metadata"));
}

TEST(Safetensors, RefusesAnUnknownTypeOnlyWhenItIsRead) {
  const TempFolder folder;
  const SafetensorsFile file(
      folder.write("m", file_of(R"({"a":{"dtype":"BOOL","shape":[2],"data_offsets":[0,2]}})", 2)));
  EXPECT_TRUE(refuses([&] { return file.read("a"); }, {"'a'", "'BOOL'"}));
}

TEST(Safetensors, DamageIsRefusedOrHarmless) {
  const TempFolder folder;
  write_safetensors(folder / "m", examples(), {{"format", "pt"}});
  const std::string whole = read_file(folder / "m");
  for (size_t size = 0; size < whole.size(); ++size) ASSERT_TRUE(is_refused(whole.substr(0, size), "truncated"));

  Random random(1);
  int accepted = 0;
  for (int round = 0; round < 1500; ++round) {
    try {
      const SafetensorsFile file(folder.write("m", mutated(whole, random)));
      for (const auto& [name, entry] : file.entries()) ASSERT_EQ(file.read(name).bytes.size(), file.type(name).bytes());
      ++accepted;
    } catch (const InputError& error) {
      ASSERT_TRUE(mentions(error.what(), {"/m'"}));
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST(Json, NamesTheLineOfAFault) {
  const auto parsing = [](std::string_view text) { return [=] { return parse_json_object(text, "'c.json'"); }; };
  EXPECT_TRUE(refuses(parsing("{\n\"a\": 1,\n}"), {"'c.json'", "line 3"}));
  EXPECT_TRUE(refuses(parsing("{\"a\": "), {"ends too soon"}));
  EXPECT_TRUE(refuses(parsing("[1]"), {"object"}));
  EXPECT_TRUE(refuses(parsing("{\"a\": 1e999}"), {"too large"}));
  EXPECT_EQ(parsing("\xef\xbb\xbf{\r\n\"a\": 1}")()["a"], 1);
}

TEST(Json, LimitsNestingButNotBracketsInStrings) {
  const auto nested = [](size_t depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + '}';
  };
  EXPECT_EQ(parse_json_object(nested(64), "x").size(), 1);
  EXPECT_TRUE(refuses([&] { return parse_json_object(nested(65), "x"); }, {"nested"}));
  EXPECT_EQ(parse_json_object(R"({"a":"\")" + std::string(100, '[') + "\"}", "x")["a"], '"' + std::string(100, '['));
}

}  // namespace
}  // namespace whelp
