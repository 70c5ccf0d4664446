#include "text/tokenizer.h"

#include <nlohmann/json.hpp>

#include "io/files.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "text/unicode/utf8.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;

std::unique_ptr<Tokenizer> characters_of(std::string_view text) { return character_tokenizer({&text, 1}); }

std::string round_trip(const Tokenizer& tokenizer, std::string_view text) {
  std::string result;
  for (const int32_t id : tokenizer.encode(text).span().ids()) result += tokenizer.bytes(id);
  return result;
}

TEST(Tokenizer, CharacterIdsFollowCodePoints) {
  const std::vector<std::string_view> texts{"b🐕a", "é \nb"};
  const auto tokenizer = character_tokenizer(texts);
  EXPECT_EQ(tokenizer->size(), 6);
  EXPECT_EQ(tokenizer->encode("\n abé🐕").span().ids(), (Ids{0, 1, 2, 3, 4, 5}));
}

TEST(Tokenizer, NamesAnUnknownCharacterAndItsPosition) {
  const auto tokenizer = characters_of("aé\n");
  EXPECT_TRUE(refuses([&] { return tokenizer->encode("a\néa猫"); }, {"line 2, column 3", "'猫' (U+732B)"}));
  EXPECT_TRUE(refuses([&] { return tokenizer->encode("\t"); }, {"line 1, column 1", R"('\t' (U+0009))"}));
  EXPECT_TRUE(refuses([&] { return tokenizer->encode("a\xff"); }, {"column 2", "0xFF"}));
}

TEST(Tokenizer, ByteIdsAreTheBytes) {
  EXPECT_EQ(byte_tokenizer()->encode({"a\0\xff\xc3", 4}).span().ids(), (Ids{97, 0, 255, 195}));
}

TEST(Tokenizer, HoldsVocabulariesOfEveryWidth) {
  for (const int32_t size : {256, 257, 65536, 65537}) {
    std::string text;
    for (int32_t i = 0; i < size; ++i) append_utf8(text, 0x10000 + i);
    const auto tokenizer = characters_of(text);
    EXPECT_EQ(tokenizer->encode(text).span()[size - 1], size - 1);
    EXPECT_EQ(round_trip(*tokenizer, text), text);
  }
}

TEST(Tokenizer, TakesAMillionCopiesOfOneCharacter) {
  const std::string text(1'000'000, ' ');
  EXPECT_EQ(characters_of(text)->encode(text).span().ids(), Ids(text.size(), 0));
}

TEST(TokenizerFiles, RoundTrip) {
  const TempFolder folder;
  const std::string text("a \"b\\\"\t\r\n\0é🐕\u2028", 19);
  for (const auto& tokenizer : {characters_of(text), byte_tokenizer()}) {
    save_tokenizer(folder.path(), *tokenizer);
    const auto loaded = load_tokenizer(folder.path());
    EXPECT_EQ(loaded->size(), tokenizer->size());
    EXPECT_EQ(loaded->takes_any_bytes(), tokenizer->takes_any_bytes());
    EXPECT_EQ(loaded->encode(text).span().ids(), tokenizer->encode(text).span().ids());
    EXPECT_EQ(round_trip(*loaded, text), text);
  }
}

TEST(TokenizerFiles, OtherKindsAreRefusedByName) {
  const TempFolder folder;
  const auto is_refused = [&](const char* patch, std::string_view cause) {
    nlohmann::json file = characters_of("ab")->tokenizer_json();
    file.merge_patch(nlohmann::json::parse(patch));
    folder.write("tokenizer.json", file.dump());
    return refuses([&] { load_tokenizer(folder.path()); }, {"tokenizer.json", cause});
  };
  EXPECT_TRUE(is_refused(R"({"model": {"type": "WordPiece"}})", "WordPiece"));
  EXPECT_TRUE(is_refused(R"({"model": {"merges": ["a b"]}})", "merge 1 needs 'ab'"));
  EXPECT_TRUE(is_refused(R"({"model": {"unk_token": "c"}})", "unk_token"));
  EXPECT_TRUE(is_refused(R"({"model": {"dropout": 0.1}})", "dropout"));
  EXPECT_TRUE(is_refused(R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"));
  EXPECT_TRUE(is_refused(R"({"model": {"vocab": {"c": 0}}})", "must occur once"));
  EXPECT_TRUE(is_refused(R"({"model": {"vocab": {"c": 4000000000}}})", "must occur once"));
  EXPECT_TRUE(is_refused(R"({"normalizer": {"type": "NFKC"}})", "NFKC"));
  EXPECT_TRUE(is_refused(R"({"pre_tokenizer": {"type": "Whitespace"}})", "Whitespace"));
  EXPECT_TRUE(is_refused(R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "x+"}}})", "x+"));
  EXPECT_TRUE(is_refused(R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(x"}}})",
                         "not closed"));
  EXPECT_TRUE(is_refused(R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"));
  EXPECT_TRUE(is_refused(R"({"decoder": {"type": "CTC"}})", "CTC"));
  EXPECT_TRUE(is_refused(R"({"added_tokens": [{"id": 9, "content": "<s>"}]})", "its place gives it 2"));
  EXPECT_TRUE(is_refused(R"({"version": "2.0"})", "version \"2.0\""));
}

TEST(TokenizerFiles, DamageIsRefusedOrHarmless) {
  const TempFolder folder;
  const std::string whole = characters_of("abc é\n")->tokenizer_json().dump();
  Random random(4);
  int accepted = 0;
  for (int round = 0; round < 1500; ++round) {
    folder.write("tokenizer.json", mutated(whole, random));
    std::unique_ptr<Tokenizer> tokenizer;
    try {
      tokenizer = load_tokenizer(folder.path());
    } catch (const InputError&) {
      continue;
    }
    ++accepted;
    for (int32_t id = 0; id < tokenizer->size(); ++id) {
      // Damage may leave a BPE with a gap, or with a token that no merge gives.
      const std::string_view token = tokenizer->bytes(id);
      if (token.empty() || first_character(token).length != token.size()) continue;
      ASSERT_EQ(tokenizer->encode(tokenizer->bytes(id)).span().ids(), Ids{id});
    }
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace whelp
