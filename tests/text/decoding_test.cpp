#include "text/unicode/decoding.h"

#include "support/bad_input.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using namespace std::string_literals;

std::string decoded(std::string bytes, const TextOptions& options = {}) {
  TextDecoder(options).decode(bytes, "'a.txt'");
  return bytes;
}

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    for (const int shift : {big_endian ? 8 : 0, big_endian ? 0 : 8}) bytes += static_cast<char>(unit >> shift);
  }
  return bytes;
}

TEST(Decoding, EveryFormGivesTheCleanText) {
  const std::string clean = "café 🐕\n\nend\n";
  EXPECT_EQ(decoded(clean), clean);
  EXPECT_EQ(decoded("\xef\xbb\xbf" + clean), clean);
  EXPECT_EQ(decoded("café 🐕\r\n\r\nend\r\n"), clean);
  EXPECT_EQ(decoded("café 🐕\r\rend\r"), clean);
  for (const bool big : {false, true}) {
    EXPECT_EQ(decoded(utf16(u"\ufeffcafé 🐕\r\n\r\nend\r\n", big)), clean);
    EXPECT_EQ(decoded(utf16(u"café 🐕\n\nend\n", big), {big ? "UTF-16BE" : "utf-16le"}), clean);
  }
}

TEST(Decoding, ConvertsOtherEncodings) {
  EXPECT_EQ(decoded("\x80 \x93\xe9\x94 \x9f\x81", {"windows-1252"}), "€ “é” Ÿ\u0081");
  EXPECT_EQ(decoded("\x80\xe9", {"latin-1"}), "\u0080é");
  EXPECT_EQ(decoded("\xef\xbb\xbfé", {"cp1252"}), "é");
  EXPECT_EQ(decoded("\xd7\xcf\xcc\xcb", {"KOI8_R"}), "волк");
  EXPECT_EQ(decoded("\x94\x4c\\n", {"Shift_JIS"}), "猫\\n");
  EXPECT_EQ(decoded("ba", {"windows-1258"}), "ba");
  EXPECT_EQ(decoded("\xff\xfe\0\0h\0\0\0\x15\xf4\x01\0"s), "h🐕");
  EXPECT_EQ(decoded(std::string(10'000, '\x80'), {"windows-1252"}).size(), 30'000);
}

TEST(Decoding, RefusesWhatIsNotTextWithItsOffset) {
  EXPECT_TRUE(refuses([] { decoded("ok\ncaf\xe9!"); }, {"'a.txt'", "0xE9", "offset 6", "line 2", "encoding = "}));
  for (const char* bytes : {"a\xc0\xaf", "a\xed\xa0\x80", "a\xf4\x90\x80\x80", "a\xe2\x82", "a\x80"}) {
    EXPECT_TRUE(refuses([&] { decoded(bytes); }, {"offset 1"}));
  }
  EXPECT_TRUE(refuses([] { decoded(utf16(u"hi", false)); }, {"zero byte", R"(encoding = "utf-16le")"}));
  EXPECT_TRUE(refuses([] { decoded(utf16(u"hi", true)); }, {"zero byte", R"(encoding = "utf-16be")"}));
  EXPECT_TRUE(refuses([] { decoded("\xff\xfeh\0\x00\xd8"s); }, {"utf-16le", "offset 4", "line 1, column 2"}));
  EXPECT_TRUE(refuses([] { decoded("\xff\xfeh\0i"s); }, {"no whole character", "offset 4"}));
  EXPECT_TRUE(refuses([] { decoded("a\n\xff\xff", {"gbk"}); }, {"gbk", "offset 2", "line 2"}));
  for (const char* name : {"klingon", "gbk//IGNORE"}) {
    EXPECT_TRUE(refuses([&] { decoded("", {name}); }, {name, "windows-1252"}));
  }
  EXPECT_TRUE(refuses([] { decoded("", {"utf-16"}); }, {"byte order", "utf-16le"}));
  EXPECT_TRUE(refuses([] { decoded("", {"utf-8", true}); }, {"raw = true", "`encoding`"}));
  EXPECT_EQ(decoded("a\0b"s, {"utf-8"}), "a\0b"s);
}

TEST(Decoding, RawTextStaysAsItIs) {
  EXPECT_EQ(decoded("\xef\xbb\xbfhi\r\n", {.raw = true}), "\xef\xbb\xbfhi\r\n");
  EXPECT_TRUE(refuses([] { decoded("\xe9", {.raw = true}); }, {"offset 0"}));
}

TEST(Decoding, DamageGivesValidTextOrARefusal) {
  Random random(2);
  for (const std::string& whole :
       {"\xef\xbb\xbfé🐕\r\n猫 and more\r\n"s, utf16(u"\ufeffé🐕\r\n猫 and more\r\n", false)}) {
    for (int round = 0; round < 2000; ++round) {
      const std::string bytes = mutated(whole, random);
      try {
        const std::string text = decoded(bytes);
        ASSERT_FALSE(find_invalid_utf8(text));
        ASSERT_EQ(text.find('\r'), std::string::npos);
      } catch (const InputError&) {
        continue;
      }
    }
  }
}

TEST(StreamDecoder, GivesACharacterOnlyWhenItIsWhole) {
  StreamDecoder decoder;
  EXPECT_EQ(decoder.push("a\xf0"), "a");
  EXPECT_EQ(decoder.push("\x9f"), "");
  EXPECT_EQ(decoder.push("\x90"), "");
  EXPECT_EQ(decoder.push("\x95"), "🐕");
  EXPECT_EQ(decoder.push("\xff"), "\ufffd");
  EXPECT_EQ(decoder.push("\xe2\x82x"), "\ufffdx");
  EXPECT_EQ(decoder.push("\xed\xa0\x80"), "\ufffd\ufffd\ufffd");
  EXPECT_EQ(decoder.push("\xe2\x82"), "");
  EXPECT_EQ(decoder.finish(), "\ufffd");
}

TEST(StreamDecoder, GivesTheSameValidTextHoweverTheBytesAreCut) {
  Random random(3);
  for (int round = 0; round < 2000; ++round) {
    const std::string bytes = mutated("é🐕猫 \u0800\U00010000\U0010ffff\ud7ff", random);
    StreamDecoder decoder;
    std::string at_once = decoder.push(bytes);
    at_once += decoder.finish();
    std::string one_by_one;
    for (const char& byte : bytes) one_by_one += decoder.push({&byte, 1});
    ASSERT_EQ(one_by_one + decoder.finish(), at_once);
    ASSERT_FALSE(find_invalid_utf8(at_once));
    ASSERT_EQ(at_once == bytes, !find_invalid_utf8(bytes));
  }
}

}  // namespace
}  // namespace whelp
