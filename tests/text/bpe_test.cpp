#include <nlohmann/json.hpp>

#include "io/files.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "text/streams.h"
#include "text/tokenizer.h"

// tests/python/test_tokenizers.py holds the ids to Hugging Face's. Here is what the command line does not reach.

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;
using Offsets = std::vector<size_t>;
using nlohmann::json;

constexpr const char* kLlama2 = R"({
  "added_tokens": [{"id": 1, "content": "<s>", "special": true}, {"id": 2, "content": "</s>", "special": true},
                   {"id": 12, "content": "<think>"}],
  "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
  "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
                     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
  "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
            "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "<0xC3>": 3, "<0xA9>": 4, "▁": 5, "a": 6, "b": 7, "▁a": 8,
                      "▁ab": 9, "▁▁": 10, "bb": 11},
            "merges": ["▁ a", "▁a b", ["▁", "▁"], ["b", "b"]]}})";

std::string random_text(Random& random, int pieces) {
  constexpr auto kPieces = std::to_array<std::string_view>(
      {" ",   " ",   " ",   "a",      "b",      "ab",    "wolf", "é", "e\u0301", "\u0338", "=",       ".",
       "'s",  "1",   "23",  "猫",     "。",     "\n",    "\r\n", "▁", "<s>",     "</s>",   "<think>", "<|endoftext|>",
       "<l>", "<r>", "a b", "\u1112", "\u1161", "\u0958"});
  std::string text;
  while (pieces-- > 0) text += kPieces[random.below(kPieces.size())];
  return text;
}

std::unique_ptr<Tokenizer> learned_from(std::string_view text, int64_t size) {
  return learn_tokenizer({&text, 1}, size);
}

Ids ids_of(const Tokenizer& tokenizer, std::string_view text, const EncodeOptions& options = {}) {
  return tokenizer.encode(text, options).span().ids();
}

std::string text_of(const Tokenizer& tokenizer, const Ids& ids, bool starts_text = true) {
  Detokenizer decoder(tokenizer, starts_text);
  std::string text;
  for (const int32_t id : ids) text += decoder.push(id);
  return text + decoder.finish();
}

json patched(json file, std::string_view patch) {
  file.merge_patch(json::parse(patch));
  return file;
}

/// Patterns that have no scanner of their own.
json with_patterns(json file, std::initializer_list<std::string_view> patterns) {
  json steps = json::array();
  for (const std::string_view pattern : patterns) {
    steps.push_back({{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", pattern}}}});
  }
  steps.push_back({{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}});
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", steps}};
  file["model"]["ignore_merges"] = true;
  return file;
}

class Bpe : public ::testing::Test {
 protected:
  std::unique_ptr<Tokenizer> load(const json& file = json::parse(kLlama2)) {
    folder().write("tokenizer.json", file.dump());
    return load_tokenizer(folder().path());
  }

  /// One of each way to split, with added tokens of every sort.
  static std::vector<json> families() {
    Random random(1);
    json gpt2 = learned_from(random_text(random, 3000), 300)->tokenizer_json();
    for (const json& token : json::parse(R"([{"content": "<l>", "lstrip": true}, {"content": "<r>", "rstrip": true},
        {"content": "wolf", "single_word": true}, {"content": "a b"}, {"content": "é."}])")) {
      gpt2["added_tokens"].push_back(token);
    }
    const json llama2 = json::parse(kLlama2);
    return {gpt2,
            patched(gpt2, R"({"pre_tokenizer": {"add_prefix_space": true}})"),
            patched(gpt2, R"({"pre_tokenizer": {"use_regex": false}})"),
            patched(gpt2, R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]}})"),
            patched(gpt2, R"({"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "behavior": "Isolated", "pattern": {"Regex":
"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
                {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})"),
            llama2,
            patched(llama2, R"({"normalizer": null, "pre_tokenizer":
                {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}})"),
            with_patterns(gpt2, {R"(\p{N}{1,3})", R"(\p{L}+(?: a)?|\S\.|\s+(?!\S)|\s)"})};
  }

  [[nodiscard]] const TempFolder& folder() const { return folder_; }

 private:
  TempFolder folder_;
};

TEST_F(Bpe, SpecialTokensHaveASwitch) {
  const auto tokenizer = load();
  EXPECT_EQ(ids_of(*tokenizer, "ab</s>é"), (Ids{9, 2, 5, 3, 4}));
  EXPECT_EQ(ids_of(*tokenizer, "ab</s>", {.special_tokens = false}), (Ids{9, 0}));
  EXPECT_EQ(ids_of(*tokenizer, "ab", {.framed = true}), (Ids{1, 9}));
  EXPECT_TRUE(tokenizer->is_special(2));
  EXPECT_FALSE(tokenizer->is_special(12));
}

TEST_F(Bpe, LiteralSpansGiveNoSpecialTokens) {
  const auto tokenizer = load();
  const Encoding chat = tokenizer->encode_spans(std::vector<TextSpan>{{"<s>a"}, {"b</s> a <think>", true}, {"</s>"}});
  EXPECT_EQ(chat.ids, (Ids{1, 9, 0, 8, 12, 2}));
  EXPECT_EQ(chat.offsets, (Offsets{0, 3, 5, 9, 11, 19}));
  EXPECT_EQ(tokenizer->encode_spans(std::vector<TextSpan>{{"</"}, {"s", true}, {">"}}).ids, (Ids{5, 0}));
}

TEST_F(Bpe, OffsetsAreInTheTextAsItCame) {
  Random random(2);
  for (const json& file : families()) {
    const auto tokenizer = load(file);
    const std::string text = random_text(random, 2000);
    const Encoding encoding = tokenizer->encode_spans(std::vector<TextSpan>{{text}});
    ASSERT_EQ(encoding.ids, ids_of(*tokenizer, text));
    ASSERT_EQ(encoding.offsets.size(), encoding.ids.size());
    EXPECT_TRUE(std::ranges::is_sorted(encoding.offsets));
    for (size_t i = 0; i < encoding.ids.size(); ++i) {
      if (!tokenizer->is_special(encoding.ids[i])) continue;
      ASSERT_TRUE(text.substr(encoding.offsets[i]).starts_with(tokenizer->spelling(encoding.ids[i])));
    }
  }
}

TEST_F(Bpe, AStreamGivesTheTokensOfTheWhole) {
  Random random(3);
  for (const json& file : families()) {
    const auto tokenizer = load(file);
    const std::string text = random_text(random, 20'000);
    StreamEncoder encoder(*tokenizer, {.framed = true});
    TokenArray tokens(tokenizer->size());
    for (size_t at = 0, length = 0; at < text.size(); at += length) {
      length = 1 + random.below(6);
      tokens.append(encoder.push(std::string_view(text).substr(at, length)));
    }
    EXPECT_GT(encoder.encoded_bytes(), text.size() - 1000);
    tokens.append(encoder.finish());
    EXPECT_TRUE(tokens.span().ids() == ids_of(*tokenizer, text, {.framed = true})) << file["pre_tokenizer"];
  }
}

TEST_F(Bpe, ATextIsCutOnlyWhereItsPatternCannotTell) {
  const json gpt2 = families()[0];
  const auto cut = [&](std::string_view pattern) { return load(with_patterns(gpt2, {pattern}))->safe_cut("xx yy zz"); };
  EXPECT_EQ(cut(R"(\S+|\s)"), 5);
  EXPECT_EQ(cut(R"(y \S|\S|\s)"), 2);
  for (const char* pattern : {R"(\S+ ?|\s)", R"(\S+(?= )|\s)", R"(\S+$|\s)", R"((?<=y) |\S)", R"(\s(?=q))", R"(\s*)"}) {
    EXPECT_EQ(cut(pattern), 0) << pattern;
  }
}

TEST_F(Bpe, APatternHasLimits) {
  const json gpt2 = families()[0];
  const auto encoding = [&](const std::string& pattern, const std::string& text = "") {
    return [&, pattern, text] { ids_of(*load(with_patterns(gpt2, {pattern})), text); };
  };
  EXPECT_TRUE(refuses(encoding("(x|xx)+$", std::string(100, 'x') + "!"), {"backtracks", "match limit", "'xxx"}));
  EXPECT_TRUE(refuses(encoding("((x)|(y))+", std::string(4'000'000, 'x')), {"backtracks", "stack"}));
  EXPECT_TRUE(refuses(encoding(std::string(100, '(')), {"tokenizer.json", "nested over 64"}));
  EXPECT_TRUE(refuses(encoding(std::string(5000, 'x')), {"tokenizer.json", "over 4096 bytes"}));
  EXPECT_TRUE(refuses(encoding(R"(x\Ky)"), {"tokenizer.json", "Ky"}));
  EXPECT_TRUE(refuses(encoding(R"(\p{Wolf})"), {"tokenizer.json", "unknown property"}));
}

TEST_F(Bpe, DecodingDropsOnlyTheSpaceThatStartsAText) {
  const auto tokenizer = load();
  EXPECT_EQ(text_of(*tokenizer, {9, 5, 3, 4, 8}), "ab é a");
  EXPECT_EQ(text_of(*tokenizer, {9, 5, 3}, false), " ab \ufffd");
}

TEST_F(Bpe, TakesAMillionCopiesOfOneCharacter) {
  const std::vector<json> all = families();
  for (const json& file : {all[0], all[4], all[5], all[7]}) {
    const auto tokenizer = load(file);
    for (const std::string_view copy : {" ", "\n", "b", "1", "<", "\u0301\u0323"}) {
      std::string text;
      while (text.size() < 1'000'000) text += copy;
      const Ids ids = ids_of(*tokenizer, text);
      if (!file["model"].contains("unk_token")) {
        EXPECT_EQ(text_of(*tokenizer, ids).size(), text.size());
      }
    }
  }
  EXPECT_TRUE(ids_of(*load(), std::string(999'999, ' ')) == Ids(500'000, 10));
}

TEST_F(Bpe, RolesAndTheTemplateSurviveASave) {
  folder().write("tokenizer_config.json", R"({"eos_token": {"content": "</s>"}, "pad_token": "<pad>",
      "chat_template": [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]})");
  folder().write("config.json", R"({"bos_token_id": 1, "eos_token_id": [7, 50256]})");
  folder().write("generation_config.json", R"({"eos_token_id": [12, 2], "top_k": 20})");
  for (const char* expected : {"D", "from a file"}) {
    const TempFolder other;
    const auto original = load();
    save_tokenizer(other.path(), *original);
    const auto copy = load_tokenizer(other.path());
    for (const Tokenizer* tokenizer : {original.get(), copy.get()}) {
      EXPECT_EQ(tokenizer->chat_template(), expected);
      EXPECT_EQ(tokenizer->roles().begin, 1);
      EXPECT_EQ(tokenizer->roles().ends, (Ids{2, 12, 7}));
      EXPECT_EQ(tokenizer->roles().padding, 13);
      EXPECT_EQ(ids_of(*tokenizer, "ab<pad>", {.framed = true}), (Ids{1, 9, 13}));
    }
    EXPECT_EQ(json::parse(read_file(other / "generation_config.json"))["top_k"], 20);
    folder().write("chat_template.jinja", "from a file");
  }
}

TEST_F(Bpe, DescribesItsVocabulary) {
  using enum TokenKind;
  const Vocabulary vocabulary = load()->vocabulary();
  EXPECT_EQ(vocabulary.style, Vocabulary::Style::kSentencePiece);
  EXPECT_TRUE(vocabulary.prefix_space);
  EXPECT_EQ(vocabulary.tokens[9], "▁ab");
  EXPECT_EQ(vocabulary.merges[1], std::pair(8, 7));
  EXPECT_EQ(vocabulary.kinds, (std::vector{kUnknown, kSpecial, kSpecial, kByte, kByte, kNormal, kNormal, kNormal,
                                           kNormal, kNormal, kNormal, kNormal, kAdded}));
  std::vector<std::string> names;
  for (const json& file : families()) names.push_back(load(file)->vocabulary().family);
  EXPECT_EQ(names, (std::vector<std::string>{"gpt-2", "", "", "smollm", "qwen2", "default", "default", ""}));
}

TEST_F(Bpe, DamageIsRefusedOrHarmless) {
  Random random(4);
  const std::string text = random_text(random, 200);
  const std::vector<json> all = families();
  const std::vector<std::pair<std::string, std::string>> files{
      {"tokenizer.json", all[7].dump()},
      {"tokenizer.json", all[4].dump()},
      {"tokenizer.json", all[5].dump()},
      {"tokenizer.json", all[6].dump()},
      {"tokenizer_config.json", R"({"eos_token": {"content": "</s>", "lstrip": true}, "extra_special_tokens": ["<l>"],
          "added_tokens_decoder": {"13": {"content": "<r>"}}, "chat_template": [{"name": "default", "template": "T"}]})"},
      {"generation_config.json", R"({"eos_token_id": [12, 2], "bos_token_id": 1})"}};
  // Damage to bytes mostly breaks the JSON, so half of the rounds swap one value or key for another.
  const json values =
      json::parse(R"([null, true, -1, 0, 7, 1e99, 4294967297, "", " ", "a", "▁", "NFC", [], [[]], {}])");
  int accepted = 0;
  for (const auto& [name, whole] : files) {
    const json flat = json::parse(whole).flatten();
    for (int round = 0; round < 300; ++round) {
      json file = json::parse(whole);
      json::json_pointer place(std::next(flat.begin(), random.below(std::ssize(flat))).key());
      if (random.below(3) == 0) place = place.parent_pointer();
      file[place] = values[random.below(std::ssize(values))];
      folder().write(name, round % 2 == 0 ? mutated(whole, random) : file.dump());
      try {
        const auto tokenizer = load_tokenizer(folder().path());
        const Ids ids = ids_of(*tokenizer, text, {.framed = true});
        ASSERT_EQ(tokenizer->encode_spans(std::vector<TextSpan>{{text}}, {.framed = true}).ids, ids);
        text_of(*tokenizer, ids);
        ++accepted;
      } catch (const InputError&) {
        continue;
      }
    }
    folder().write(name, whole);
  }
  EXPECT_GT(accepted, 100);
}

TEST_F(Bpe, DamagedMergesAreRefusedOrHarmless) {
  folder().write("vocab.json", R"({"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 5, "<|endoftext|>": 6})");
  const std::string merges = "\xef\xbb\xbf#version: 0.2\r\na b\r\nĠ ab\r\n";
  folder().write("merges.txt", merges);
  EXPECT_EQ(ids_of(*load_tokenizer(folder().path()), "ab abc<|endoftext|>"), (Ids{3, 5, 6}));
  Random random(5);
  for (int round = 0; round < 200; ++round) {
    folder().write("merges.txt", mutated(merges, random));
    try {
      const auto tokenizer = load_tokenizer(folder().path());
      ASSERT_EQ(text_of(*tokenizer, ids_of(*tokenizer, "ab ab")), "ab ab");
    } catch (const InputError&) {
      continue;
    }
  }
}

TEST(LearnedBpe, MergesTheCommonestPairFirst) {
  const auto tokenizer = learned_from("low low low lower<|endoftext|>lowest<|endoftext|>", 1000);
  EXPECT_EQ(tokenizer->tokenizer_json()["model"]["merges"], json::array({"l o", "lo w", "Ġ low"}));
  EXPECT_EQ(tokenizer->size(), 260);
  EXPECT_EQ(tokenizer->roles().ends, Ids{259});
  EXPECT_EQ(ids_of(*tokenizer, "low lows<|endoftext|>"), (Ids{257, 258, 's', 259}));
}

TEST(LearnedBpe, IsRepeatableAndSurvivesASave) {
  Random random(6);
  const std::string text = random_text(random, 20'000) + std::string(1'000'000, 'a');
  const auto tokenizer = learned_from(text, 500);
  EXPECT_EQ(tokenizer->size(), 500);
  EXPECT_EQ(tokenizer->tokenizer_json(), learned_from(text, 500)->tokenizer_json());
  const TempFolder folder;
  save_tokenizer(folder.path(), *tokenizer);
  const auto copy = load_tokenizer(folder.path());
  EXPECT_EQ(copy->roles().ends, Ids{499});
  const std::string unseen = random_text(random, 1000) + "🐕";
  EXPECT_EQ(ids_of(*copy, unseen), ids_of(*tokenizer, unseen));
  EXPECT_EQ(text_of(*copy, ids_of(*copy, unseen)), unseen);
}

TEST(LearnedBpe, IsSavedAsTheExampleThatTransformersReads) {
  const TempFolder folder;
  save_tokenizer(folder.path(), *learned_from("the wolf, the moon, the river, the wolf, the moon, the river", 270));
  const auto stored = std::filesystem::path(__FILE__).parent_path().parent_path() / "stored" / "learned-bpe";
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}) {
    EXPECT_EQ(read_file(folder / name), read_file(stored / name)) << name;
  }
}

TEST(LearnedBpe, RefusesWhatItCannotLearnFrom) {
  EXPECT_TRUE(refuses([] { learned_from("text", 256); }, {"257", "not 256"}));
  EXPECT_TRUE(refuses([] { learned_from("", 300); }, {"no text"}));
  EXPECT_TRUE(refuses([] { learned_from("caf\xe9", 300); }, {"column 4", "0xE9"}));
}

}  // namespace
}  // namespace whelp
