#include <future>

#include "data/batches/split.h"
#include "data/corpus/vocabulary.h"
#include "data/tokens/fingerprint.h"
#include "data/tokens/token_cache.h"
#include "data_test.h"
#include "io/token_file.h"
#include "text/chat/template.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using namespace std::string_literals;

std::string repeated(std::string_view text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

class Preparation : public DataTest {
 protected:
  Preparation() { cache.memory_bytes = 100; }

  [[nodiscard]] Paths cached() const {
    if (!fs::exists(cache.folder)) return {};
    return {fs::directory_iterator(cache.folder), fs::directory_iterator()};
  }

  Paths rows{folder.write("a.jsonl", repeated("{\"prompt\": \"p\", \"completion\": \"c\"}\r\n", 50))};
  std::string expected = repeated("p‹c¶›\n", 50);
};

TEST_F(Preparation, TheCacheIsUsedUntilTheFileChanges) {
  EXPECT_EQ(shown(rows), expected);
  ASSERT_EQ(cached().size(), 1);
  const uint64_t inode = stamp_of(cached()[0]).inode;
  EXPECT_EQ(shown(rows), expected);
  EXPECT_TRUE(mentions(notices, {"changed CRLF"}));
  EXPECT_EQ(stamp_of(cached()[0]).inode, inode);

  const auto written = fs::last_write_time(rows[0]);
  // The file system's clock moves in ticks.
  for (const auto before = change_time(rows[0]); change_time(rows[0]) == before;) {
    fs::last_write_time(folder.write("a.jsonl", std::string(fs::file_size(rows[0]), ' ')), written);
  }
  EXPECT_TRUE(refuses([&] { shown(rows); }, {"no rows"}));
}

TEST_F(Preparation, TheCacheIsItsOwnersAlone) {
  fs::create_directories(cache.folder);
  fs::permissions(cache.folder, fs::perms::all);
  prepared(rows);
  EXPECT_EQ(fs::status(cache.folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(cached().at(0)).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Preparation, ACacheFileThatShrinksIsAnError) {
  const Prepared data = prepared(rows);
  fs::resize_file(cached().at(0), 0);
  EXPECT_EQ(data.row_ends.back(), 150);
  EXPECT_THROW(ids_of(data.tokens), Error);
}

TEST_F(Preparation, OptionsTokenizersAndTemplatesHaveFilesOfTheirOwn) {
  prepared(rows);
  prepared(rows, {.special_tokens = false});
  prepared(rows, {.format = "text"});
  TokenizerInfo info = tokenizer->info();
  info.chat_template = " " + std::string(default_chat_template());
  tokenizer->set_info(info);
  prepared(rows);
  tokenizer = byte_tokenizer();
  prepared(rows);
  prepared(rows);
  EXPECT_EQ(cached().size(), 5);
}

TEST_F(Preparation, SmallDataNeedsNoFile) {
  cache.memory_bytes = CacheOptions{}.memory_bytes;
  EXPECT_EQ(shown(rows), expected);
  EXPECT_FALSE(fs::exists(cache.folder));
}

TEST_F(Preparation, ADamagedCacheFileIsMadeAgain) {
  prepared(rows);
  const fs::path path = cached().at(0);
  const std::string whole = read_file(path);
  Random random(4);
  for (int round = 0; round < 300; ++round) {
    const std::string damaged = mutated(whole, random);
    ASSERT_EQ(open_cached(cache_home.write(path, damaged), {}).has_value(), damaged == whole);
  }
  cache_home.write(path, whole.substr(1));
  EXPECT_EQ(shown(rows), expected);
  EXPECT_EQ(read_file(path), whole);
}

TEST_F(Preparation, ReadsAStoredCacheFileOfItsOwnVersionAlone) {
  const fs::path stored = fs::path(__FILE__).parent_path() / "../stored";
  const Prepared data = open_cached(folder.write("f", read_file(stored / "token-cache-v2.tokens")), {}).value();
  EXPECT_EQ(ids_of(data.tokens), (std::vector{1, 2, 300}));
  EXPECT_TRUE(std::ranges::equal(data.row_ends, std::array{3}));
  EXPECT_TRUE(std::ranges::equal(data.row_hashes, std::array{7U}));
  EXPECT_TRUE(std::ranges::equal(data.answers, std::array{1, 3}));
  EXPECT_EQ(data.notices, std::vector{Phrase("a notice")});
  EXPECT_EQ(data.source_rows, 3);
  EXPECT_EQ(data.skipped_rows, 2);
  EXPECT_EQ(rows_fingerprint(data), "207b00f0d68d2793");  // checkpoints store it, so it must not change

  // The first version read rows in another way, so its tokens are made anew.
  prepared(rows);
  cache_home.write(cached().at(0), read_file(stored / "token-cache-v1.tokens"));
  EXPECT_EQ(shown(rows), expected);
}

TEST_F(Preparation, AStoredTokenFileKnowsItsTokenizer) {
  const Paths stored{fs::path(__FILE__).parent_path() / "../stored/token-file-v1.bin"};
  const std::string_view fitting = "abcd";
  tokenizer = character_tokenizer({&fitting, 1});
  EXPECT_EQ(ids_of(prepared(stored).tokens), (std::vector{2, 0, 1}));
  tokenizer = byte_tokenizer();
  EXPECT_TRUE(refuses([&] { prepared(stored); }, {"token-file-v1.bin", "another tokenizer, of 3 tokens"}));
}

TEST_F(Preparation, ATemporaryFileServesIfTheCacheCannotBeWritten) {
  cache_home.write("tokens", "a file, where the folder would be");
  EXPECT_EQ(shown(rows), expected);
  EXPECT_TRUE(mentions(notices, {"not cached", "temporary"}));
}

TEST_F(Preparation, RunsMayShareTheCache) {
  const auto run = [&] { return fingerprint(prepare(Corpus(rows, {}, false, {}), *tokenizer, {}, cache).tokens); };
  std::array<std::future<std::string>, 4> runs;
  for (auto& each : runs) each = std::async(std::launch::async, run);
  for (auto& each : runs) EXPECT_EQ(each.get(), run());
  EXPECT_EQ(cached().size(), 1);
}

TEST_F(Preparation, TheFilesThatWereUsedLongestAgoMakeRoom) {
  const auto now = fs::file_time_type::clock::now();
  fs::last_write_time(cache_home.write("tokens/old.tokens", std::string(5000, 'x')), now - 2h);
  fs::last_write_time(cache_home.write("tokens/new.tokens", std::string(5000, 'x')), now - 1h);
  fs::last_write_time(cache_home.write("tokens/.killed.tokens.0.whelp-partial", "x"), now - 2h);
  cache.max_bytes = 9000;
  prepared(rows);
  EXPECT_EQ(cached().size(), 2);
  EXPECT_TRUE(fs::exists(cache.folder / "new.tokens"));
}

TEST_F(Preparation, CancellingLeavesNothing) {
  tokenizer = byte_tokenizer();
  const Paths text{folder.write("a.txt", std::string(9 << 20, 'x'))};
  const DataOptions options{.cancelled = [&] { return !cached().empty(); }};
  EXPECT_THROW(prepared(text, options), Cancelled);
  EXPECT_EQ(cached().size(), 0);
}

TEST_F(Preparation, ALongTextGivesTheTokensOfTheWhole) {
  const std::array<std::string_view, 7> words{"wolf", " moon", "  ", "\n", "é", "'s", "<|endoftext|>"};
  Random random(6);
  std::string text;
  while (text.size() < 5 << 20) text += words[random.below(words.size())];
  const Paths paths{folder.write("a.txt", text)};
  tokenizer = learn_from(Corpus(paths, {}, false, {}), 270, 1 << 16);
  EXPECT_EQ(tokenizer->size(), 270);
  EXPECT_EQ(fingerprint(prepared(paths).tokens), fingerprint(tokenizer->encode(text).span()));
}

TEST_F(Preparation, ASampleReachesTheEndOfTheText) {
  const Paths paths{folder.write("a.txt", repeated(" aa", 50'000) + repeated(" zz", 50'000))};
  EXPECT_EQ(learn_from(Corpus(paths, {}, false, {}), 300, 1 << 14)->encode(" aa zz").size(), 2);
}

TEST_F(Preparation, TokenFilesAreReadWhereTheyAre) {
  TokenFileWriter writer(folder / "shard", mark_of(*tokenizer, tokenizer->size()));
  writer.append(std::array<uint8_t, 2>{3, 4}, 1);
  writer.commit();
  const Prepared data = prepared({folder.write("train.bin", "\x01\0\0\x01"s), folder / "shard"});
  EXPECT_EQ(ids_of(data.tokens), (std::vector{1, 256, 3, 4}));
  EXPECT_EQ(ids_of(data.tokens.subspan(1, 2)), (std::vector{256, 3}));
  EXPECT_EQ(fingerprint(data.tokens.subspan(3, 1)), fingerprint(TokenSpan(std::array<uint8_t, 1>{4}, 1)));
  EXPECT_EQ(cached().size(), 0);

  EXPECT_TRUE(refuses([&] { prepared({folder.write("b.bin", "\0\0\x01\x01"s)}); }, {"byte 2", "257", "vocabulary"}));
  EXPECT_TRUE(refuses([&] { prepared({folder.write("c.bin.gz", gzipped("\0\0"s))}); }, {"compressed"}));
  EXPECT_TRUE(refuses([&] { prepared({folder.write("d.bin", "")}); }, {"0 tokens"}));
  const Corpus corpus(Paths{folder / "shard"}, {}, false, {});
  EXPECT_TRUE(refuses([&] { characters_of(std::array{&corpus}); }, {"holds tokens", "`model`"}));
}

TEST_F(Preparation, ATokenFileMayExceedFourGibibytes) {
  const fs::path path = folder.write("huge.bin", "");
  fs::resize_file(path, int64_t{5} << 30);  // a hole, which takes no room
  std::ofstream(path, std::ios::binary | std::ios::app) << "\x07\0"s;
  const TokenFile file(path);
  TokenChain tokens;
  tokens.append(std::bind_front(&TokenFile::read, &file), 0, file.size(), file.width());
  const TokenChain held_out = split_tokens(tokens).validation;
  EXPECT_EQ(ids_of(held_out.subspan(held_out.size() - 2, 2)), (std::vector{0, 7}));
}

}  // namespace
}  // namespace whelp
