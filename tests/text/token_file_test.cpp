#include "io/token_file.h"

#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "text/tokens.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Ids = std::vector<int32_t>;

Ids ids_in(const TokenFile& file, int64_t first = 0) {
  std::vector<uint8_t> bytes((file.size() - first) * file.width());
  file.read(first * file.width(), std::as_writable_bytes(std::span(bytes)));
  return TokenSpan(bytes, file.width()).ids();
}

std::string header(std::initializer_list<uint32_t> words) {
  std::string bytes;
  for (const uint32_t word : words) {
    for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(word >> shift);
  }
  bytes.resize(1024);
  return bytes;
}

TEST(TokenFile, ReadsNanoGptsAndBothOfLlmCs) {
  const TempFolder folder;
  EXPECT_EQ(ids_in(TokenFile(folder.write("a.bin", "\x01\x00\x50\xc4"s))), (Ids{1, 50256}));
  EXPECT_EQ(ids_in(TokenFile(folder.write("b.bin", header({20240520, 1, 2}) + "\x01\x00\x50\xc4"s))), (Ids{1, 50256}));
  EXPECT_EQ(ids_in(TokenFile(folder.write("c.bin", header({20240801, 7, 1}) + "\x00\xf4\x01\x00"s))), Ids{128000});
}

TEST(TokenFile, IsWrittenInTheWidthOfItsVocabulary) {
  const TempFolder folder;
  for (const int32_t vocabulary : {256, 65536, 65537}) {
    TokenArray tokens(vocabulary);
    tokens.append(Ids{0, vocabulary - 1});
    const TokenizerMark mark{static_cast<uint32_t>(vocabulary), 0x0123456789abcdef};
    TokenFileWriter writer(folder / "tokens.bin", mark);
    for (int part = 0; part < 2; ++part) writer.append(tokens.span().bytes(), tokens.span().width());
    writer.commit();
    const TokenFile file(folder / "tokens.bin");
    EXPECT_EQ(file.width(), vocabulary > 65536 ? 4 : 2);
    EXPECT_EQ(read_file(folder / "tokens.bin").substr(0, 1000),
              (file.width() == 4 ? header({20240801, 7, 4}) : header({20240520, 1, 4})).substr(0, 1000));
    EXPECT_EQ(file.mark(), mark);
    EXPECT_EQ(ids_in(file), (Ids{0, vocabulary - 1, 0, vocabulary - 1}));
    file.check_ids(vocabulary);
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(TokenFile, MayHoldMoreIdsThanItsHeaderCanCount) {
  const TempFolder folder;
  constexpr int64_t kCount = (int64_t{1} << 32) + 3;
  const fs::path path = folder.write("sparse.bin", header({20240520, 1, 3}));
  fs::resize_file(path, 1024 + 2 * (kCount - 1));
  std::ofstream(path, std::ios::binary | std::ios::app) << "\x50\xc4";
  const TokenFile file(path);
  EXPECT_EQ(file.size(), kCount);
  EXPECT_EQ(ids_in(file, kCount - 1), Ids{50256});
}

TEST(TokenFile, FaultsAreRefusedByName) {
  const TempFolder folder;
  const auto is_refused = [&](const std::string& bytes, std::string_view cause) {
    return refuses([&] { TokenFile(folder.write("tokens.bin", bytes)).check_ids(100); }, {"tokens.bin", cause});
  };
  EXPECT_TRUE(is_refused(header({20240520, 1, 2}) + "\x63\x00\x64\x00"s, "byte 1026: the id 100 is outside"));
  EXPECT_TRUE(is_refused(header({20240801, 7, 1}) + "\xff\xff\xff\xff", "the id 4294967295"));
  EXPECT_TRUE(is_refused(header({20240520, 1, 3}) + "ab", "counts 3 tokens, but it holds 1"));
  EXPECT_TRUE(is_refused(header({20240520, 2, 0}), "version 2"));
  EXPECT_TRUE(is_refused(header({20240520, 1, 0}).substr(0, 6), "cut short at byte 6"));
  EXPECT_TRUE(is_refused("abc", "inside an id"));
  EXPECT_TRUE(is_refused("\x93NUMPY", "NumPy"));
}

TEST(TokenFile, IdsThatAnotherTokenizerWroteAreRefused) {
  const TempFolder folder;
  std::string characters;
  for (int i = 0; i < 10'000; ++i) characters += {static_cast<char>(i % 65), '\0'};
  const TokenFile file(folder.write("tokens.bin", characters));
  file.check_ids(65);
  EXPECT_TRUE(refuses([&] { file.check_ids(50'257); }, {"tokens.bin", "characters or bytes"}));
  EXPECT_TRUE(refuses([&] { file.check_ids(128'256); }, {"tokens.bin", "16-bit ids"}));
}

TEST(TokenFile, AChangeWhileItIsInUseIsAnError) {
  const TempFolder folder;
  for (const bool stays_open : {true, false}) {
    const fs::path path = folder.write("a.bin", "abcd");
    const TokenFile file(path, stays_open);
    EXPECT_EQ(ids_in(file, 1), Ids{0x6463});
    fs::last_write_time(path, fs::last_write_time(path) + std::chrono::seconds(1));
    EXPECT_THROW(ids_in(file), Error);
    fs::resize_file(path, 0);
    EXPECT_THROW(ids_in(file), Error);
  }
}

TEST(TokenFile, DamageIsRefusedOrHarmless) {
  const TempFolder folder;
  Random random(7);
  const std::string whole = header({20240801, 7, 1}) + "\x05\x00\x00\x00"s;
  for (int round = 0; round < 300; ++round) {
    try {
      const TokenFile file(folder.write("tokens.bin", mutated(whole.substr(0, 12), random) + whole.substr(12)));
      file.check_ids(30'000);
      for (const int32_t id : ids_in(file)) ASSERT_TRUE(id >= 0 && id < 30'000);
    } catch (const InputError&) {
      continue;
    }
  }
}

}  // namespace
}  // namespace whelp
