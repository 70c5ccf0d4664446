#include <cstdio>

#include "data/batches/data_set.h"
#include "data/corpus/vocabulary.h"
#include "data/rows/row_encoder.h"
#include "data_test.h"

namespace whelp {
namespace {

class Rows : public DataTest {
 protected:
  ::testing::AssertionResult refused(const char* name, std::string_view contents,
                                     std::initializer_list<std::string_view> parts) {
    return refuses([&] { shown(name, contents); }, parts);
  }
};

constexpr std::string_view kJsonLines = R"({"prompt": "a, \"b\"", "completion": "é\u2028"}
{"prompt": "two\nlines", "completion": "}]"}
)";
constexpr std::string_view kCsv = "prompt,completion\n\"a, \"\"b\"\"\",é\u2028\n\"two\nlines\",}]\n";
constexpr std::string_view kShown = "a, \"b\"‹é\u2028¶›\ntwo\nlines‹}]¶›\n";
constexpr std::string_view kChat =
    R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\n\nI"},)"
    R"({"role": "assistant", "content": "A"}]})";

TEST_F(Rows, EveryFormOfJsonGivesTheSameRows) {
  const std::string first = "{\"Completion\": \"é\u2028\", \"id\": [1, {}], \"prompt\": \"a, \\\"b\\\"\"}";
  const std::string second = "{\"prompt\": \"two\\nlines\",\n \"completion\": \"}]\", \"text\": null}";
  EXPECT_EQ(shown("a.jsonl", kJsonLines), kShown);
  EXPECT_EQ(notices, "");
  EXPECT_EQ(shown("a.JSONL", "\xef\xbb\xbf\r\n" + first + "\r\n \r\n" + second), kShown);
  EXPECT_EQ(shown("a.json", "[\n" + first + ",\n" + second + "\n]\n"), kShown);
  EXPECT_EQ(shown("a.jsonl.gz", gzipped(kJsonLines)), kShown);
  EXPECT_EQ(shown({folder.write("1.json", first), folder.write("2.ndjson", second)}), kShown);
  EXPECT_EQ(shown("a.jsonl", utf16(u"{\"text\": \"😀\"}\r\n")), "‹😀¶›\n");
}

TEST_F(Rows, EveryFormOfATableGivesTheSameRows) {
  EXPECT_EQ(shown("a.csv", kCsv), kShown);
  EXPECT_EQ(shown("a.csv",
                  "Export;;\r\n;;\r\nID; PROMPT; Completion\r\n1; a, \"b\"; é\u2028\r\n;;\r\n2; \"two\r\nlines\"; }]"),
            kShown);
  EXPECT_TRUE(mentions(notices, {"a.csv': skipped the lines above the header"}));
  EXPECT_EQ(shown("a.tsv.gz", gzipped("completion\tprompt\né\u2028\ta, \"b\"\n}]\t\"two\nlines\"\n")), kShown);
  EXPECT_EQ(shown("a.csv", "text\nwell, yes\n\"Go,\" she said\n\"q\"\n"), "‹well, yes¶›\n‹\"Go,\" she said¶›\n‹q¶›\n");
  EXPECT_EQ(shown("a.csv", std::string(kCsv) + "prompt,completion\n"), kShown);
  EXPECT_TRUE(mentions(notices, {"line 5: skipped as a repeat of the header"}));
}

TEST_F(Rows, ATextMayBeCutAnywhere) {
  const Input input{"'f'"};
  Notes notes;
  for (const std::string_view text : {kJsonLines, kCsv}) {
    std::vector<std::string> records;
    const auto keep = [&](const Record& record) { records.push_back(record.place() + record.json); };
    for (const size_t step : {text.size(), size_t{1}}) {
      const auto splitter = text == kCsv ? table_splitter(input, keep, notes) : json_splitter(input, keep);
      for (size_t at = 0; at < text.size(); at += step) splitter->push(text.substr(at, step));
      splitter->finish();
    }
    ASSERT_EQ(records.size(), 4);
    EXPECT_EQ(records[0], records[2]);
    EXPECT_EQ(records[1], records[3]);
  }
}

TEST_F(Rows, OnlyAFileWithNoExtensionIsSniffed) {
  EXPECT_EQ(shown("a", kJsonLines), kShown);
  EXPECT_EQ(shown("a", kCsv), kShown);
  ASSERT_NE(std::freopen(folder.write("in", gzipped(kJsonLines)).c_str(), "rb", stdin), nullptr);
  EXPECT_EQ(shown({"-"}), kShown);
  for (const char* prose :
       {"{sic} he wrote", "[1] A note", "{\"a\": 1} is an object", "Text, as we know, lasts\nlong"}) {
    EXPECT_EQ(shown("a", prose), prose);
  }
  EXPECT_EQ(shown("a.txt", kJsonLines), kJsonLines);
  EXPECT_EQ(shown("a.txt", kJsonLines, {.format = "json"}), kShown);
  EXPECT_EQ(shown("a.csv", kCsv, {.format = "text"}), kCsv);
  EXPECT_TRUE(refuses([&] { shown("a", "", {.format = "xml"}); }, {"'xml'", "auto, text, json"}));
}

TEST_F(Rows, AFolderOfRowsMayHaveAReadmeButNoOtherText) {
  folder.write("README.md", "About");
  folder.write("data/train.jsonl", kJsonLines);
  EXPECT_EQ(shown({folder.path()}), kShown);
  EXPECT_TRUE(mentions(notices, {"read 1 file; skipped 1 about the data"}));
  folder.write("story.txt", "Once");
  EXPECT_TRUE(refuses([&] { shown({folder.path()}); }, {"train.jsonl' holds rows", "story.txt", R"(format = "text")"}));
}

TEST_F(Rows, ChatsOfEveryShapeScoreTheAnswerAndItsEnd) {
  for (const std::string_view row : std::initializer_list<std::string_view>{
           kChat, R"({"system": "S", "instruction": "Q", "input": "I", "output": "A", "text": "all of it"})",
           R"({"conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q\n\nI"},
              {"from": "gpt", "value": "A"}]})",
           R"({"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q\n\nI"}],
              "completion": [{"role": "assistant", "content": "A"}]})"}) {
    EXPECT_EQ(shown("a.json", row), "<|system|>\nS¶\n<|user|>\nQ\n\nI¶\n<|assistant|>\n‹A¶›\n\n") << row;
  }
  EXPECT_EQ(shown("a.json", R"({"history": [["1", "2"]], "instruction": "3", "input": "", "output": "4"})"),
            "<|user|>\n1¶\n<|assistant|>\n‹2¶›\n<|user|>\n3¶\n<|assistant|>\n‹4¶›\n\n");
  EXPECT_EQ(shown("a.csv", R"(messages
"[{""role"": ""user"", ""content"": ""Q""}, {""role"": ""assistant"", ""content"": ""A""}]")"),
            "<|user|>\nQ¶\n<|assistant|>\n‹A¶›\n\n");
}

TEST_F(Rows, ASpelledSpecialTokenStaysTextOnlyInAMessage) {
  EXPECT_EQ(shown("a.json", R"({"instruction": "<|endoftext|>", "output": "a<|endoftext|>"})"),
            "<|user|>\n<|endoftext|>¶\n<|assistant|>\n‹a<|endoftext|>¶›\n\n");
  constexpr std::string_view kRows = R"({"text": "a<|endoftext|>b"} {"prompt": "p", "completion": "<|endoftext|>"})";
  EXPECT_EQ(shown("a.json", kRows), "‹a¶b¶›\np‹¶›\n");
  EXPECT_EQ(shown("a.json", kRows, {.special_tokens = false}), "‹a<|endoftext|>b¶›\np‹<|endoftext|>¶›\n");
  EXPECT_EQ(shown("a.txt", "a<|endoftext|>"), "a¶");
  EXPECT_EQ(shown("a.txt", "a<|endoftext|>", {.special_tokens = false}), "a<|endoftext|>");
}

TEST_F(Rows, TheFirstTokenIsNeverDoubled) {
  TokenizerInfo info = tokenizer->info();
  info.roles.first = info.roles.ends;
  info.roles.begin = info.roles.ends[0];
  info.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}";
  tokenizer->set_info(info);
  EXPECT_EQ(shown("a.json", R"({"text": "a"} {"text": "<|endoftext|>a"} {"prompt": "p", "completion": "c"}
                               {"instruction": "Q", "output": "A"})"),
            "‹¶a¶›\n‹¶a¶›\n¶p¶‹c¶›\n¶Q¶‹A¶›\n");
  EXPECT_EQ(shown("a.json", R"({"prompt": "p", "completion": "c"} {"prompt": "<|endoftext|>p", "completion": "c"})",
                  {.rows = {.bare = true}}),
            "¶p‹c¶›\n¶p‹c¶›\n");
}

TEST_F(Rows, WithNoEndTokenARowEndsItsLineAndAChatIsRefused) {
  const Corpus corpus(Paths{folder.write("a.jsonl", R"({"prompt": "ab", "completion": "c"})")}, {}, false, {});
  tokenizer = characters_of(std::array{&corpus});
  EXPECT_EQ(tokenizer->size(), 4);
  EXPECT_EQ(shown({folder / "a.jsonl"}), "ab‹c\n›\n");
  EXPECT_TRUE(refused("a.jsonl", "\n{\"text\": \"z\"}", {"line 2", "'z'", "vocabulary"}));
  EXPECT_TRUE(refused("a.jsonl", kChat, {"line 1", "bpe:N"}));
}

TEST_F(Rows, NoRowIsDroppedInSilence) {
  const std::string empty = "{\"text\": \"\"}\n{\"messages\": [{\"role\": \"user\", \"content\": \"Q\"}]}\n";
  EXPECT_EQ(shown("a.jsonl", std::string(kJsonLines) + empty), kShown);
  EXPECT_TRUE(mentions(notices, {"a.jsonl', line 3: skipped: it has no text", "line 4: skipped: it has no answer"}));
  EXPECT_TRUE(refused("a.jsonl", empty, {"nothing to learn", "2 rows"}));
  EXPECT_TRUE(refused("a.json", "[]", {"no rows", "'messages'"}));
}

TEST_F(Rows, AnEmptyAnswerIsNotLearned) {
  EXPECT_EQ(shown("a.jsonl", std::string(kChat) + '\n' + R"({"instruction": "Q", "output": ""})"),
            shown("b.jsonl", kChat));
}

TEST_F(Rows, CopiesShareAHashWhateverTheirShape) {
  const RowEncoder encoder(*tokenizer, true);
  const uint64_t hash = encoder.read(kChat).hash;
  EXPECT_EQ(encoder.read(R"({"id": 7, "system": "S", "instruction": "Q", "input": "I", "output": "A"})").hash, hash);
  EXPECT_EQ(encoder.read(R"({"completion": "A", "prompt": "Q\n\nI", "system": "S"})").hash, hash);
  EXPECT_NE(encoder.read(R"({"completion": "B", "prompt": "Q\n\nI", "system": "S"})").hash, hash);
}

TEST_F(Rows, ATablesColumnsAreReadLikeARowsKeys) {
  EXPECT_EQ(shown("a.csv", "Question,Answer,System,label\nq,a,S,TRUE\n",
                  {.rows = {.columns = {{"prompt", "Question"}, {"completion", "answer"}}}}),
            "S\n\nq‹a¶›\n");
  EXPECT_TRUE(refused("a.csv", "prompt,completion,label\nq,a,True\nq,b,False\n", {"line 3", "KTO"}));
  EXPECT_TRUE(refused("a.csv", "prompt,chosen,rejected\nq,a,b\n", {"line 2", "DPO"}));
  EXPECT_TRUE(
      refuses([&] { shown("a.json", kChat, {.rows = {.columns = {{"question", "prompt"}}}}); }, {"'question'"}));
}

TEST_F(Rows, ABadRowIsRefusedWithItsLine) {
  const std::string good(kJsonLines);
  EXPECT_TRUE(refused("a.jsonl", good + R"({"question": "q", "answer": "a"})",
                      {"a.jsonl', line 3", "'question', 'answer'", "'text'", "'completion'", "Alpaca", "ShareGPT"}));
  EXPECT_TRUE(refused("a.jsonl", good + "\n\"a string\"", {"line 4", "is not a row"}));
  EXPECT_TRUE(refused("a.jsonl", good + "{\"text\": 5}", {"line 3", "'text' must be a string"}));
  EXPECT_TRUE(refused("a.jsonl", good + "{\"text\": \"a\",}\n{]", {"line 3", "not valid JSON"}));
  EXPECT_TRUE(refused("a.jsonl", good + "{\"text\": \"a\"\n" + good, {"line 3", "not closed"}));
  EXPECT_TRUE(refused("a.jsonl", good + "{\"text\": \"a\nb\"}", {"line 3", "string is not closed"}));
  EXPECT_TRUE(refused("a.jsonl", R"({"messages": [{"who": "me"}]})", {"line 1", "message 1", "'role'", "who"}));
  EXPECT_TRUE(refused("a.jsonl", "{\"text\":" + std::string(100'000, '['), {"nested too deeply"}));
  EXPECT_TRUE(refused("a.json", "[" + good, {"array is not closed"}));
  EXPECT_TRUE(refused("a.csv", "question,answer\nq,a\n", {"line 1", "'question,answer'", "'prompt'"}));
  EXPECT_TRUE(refused("a.csv", std::string(kCsv) + "a,b,c\n", {"line 5", "3 fields, and the header 2"}));
  EXPECT_TRUE(refused("a.csv", std::string(kCsv) + "a\n", {"line 5", "1 field,"}));
  EXPECT_TRUE(refused("a.csv", std::string(kCsv) + "\"a,b\nc,d\n", {"line 5", "quote is not closed"}));
  EXPECT_TRUE(refused("a.csv", "text,TEXT\na,b\n", {"'text' is there twice"}));
}

TEST_F(Rows, DamageGivesRowsOrARefusal) {
  const std::string json = std::string(kJsonLines).append(kChat) + R"(
{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "tools": [{"a": 1}]}
{"instruction": "Q", "output": "A", "history": [["1", "2"]]}
{"messages": [{"role": "assistant", "content": "A", "tool_calls": [{"id": 1}]}]})";
  const std::vector<std::pair<const char*, std::string>> samples{
      {"a.jsonl", json},        {"a", '[' + json + ']'}, {"a.csv", std::string(kCsv)},
      {"b", std::string(kCsv)}, {"a.gz", gzipped(json)}, {"a.tsv", utf16(u"text\tn\r\n\"😀\"\t1\r\nb\t2")}};
  Random random(3);
  int accepted = 0;
  for (int round = 0; round < 1800; ++round) {
    const auto& [name, bytes] = samples[round % samples.size()];
    try {
      const Prepared data = prepared({folder.write(name, mutated(bytes, random))});
      const auto examples = examples_to_score(data, {.context = 1 + random.below(60)}, {});
      ASSERT_EQ(examples->evaluation_batch(examples->sequences(), 0).label_count(), examples->label_count());
      ++accepted;
    } catch (const InputError& error) {
      ASSERT_NE(error.what()[0], '\0');
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace whelp
