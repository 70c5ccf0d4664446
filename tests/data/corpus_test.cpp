#include "data/corpus/corpus.h"

#include <sys/stat.h>

#include <cstdio>

#include "data/files/text_reader.h"
#include "data_test.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

class CorpusTest : public DataTest {
 protected:
  std::string read(const Paths& paths, const DataOptions& options = {}, bool any_bytes = false) {
    notices.clear();
    std::string text;
    Notes notes;
    Corpus(paths, options, any_bytes, listener).read_text([&](const Input&, auto block) { text += block; }, notes);
    for (const Phrase& line : notes.lines()) listener(line.text());
    return text;
  }
};

std::string in_blocks(const std::string& bytes, size_t block_bytes, const TextOptions& options = {}) {
  const Input input{.name = "f", .held = bytes};
  TextReader reader(input, options, block_bytes);
  std::string all;
  for (std::string text; reader.next(text);) all += text;
  return all;
}

std::string gunzip(std::string_view packed) {
  const auto source = [&](std::span<char> buffer) {
    const size_t count = packed.copy(buffer.data(), buffer.size());
    packed.remove_prefix(count);
    return count;
  };
  std::string text(packed.size() * 1100 + 1, '\0');
  text.resize(Gunzip(source, "f").read(text));
  return text;
}

TEST_F(CorpusTest, FilesKeepTheirOrderAndTheirLines) {
  const auto paths = std::vector{folder.write("z", "one"), folder.write("e", ""), folder.write("b é", "two\n"),
                                 folder.write("a", "three")};
  EXPECT_EQ(read(paths), "one\ntwo\nthree");
  EXPECT_EQ(notices, "");
  EXPECT_EQ(read(paths, {.text = {.raw = true}}), "onetwo\nthree");
}

TEST_F(CorpusTest, ChangesAreToldOnceForAllFiles) {
  folder.write("a.txt", "\xef\xbb\xbfone\r\n");
  folder.write("b.txt", "\xff\xfex\0\r\0\n\0"s);
  folder.write("c.txt", "three\r\n");
  EXPECT_EQ(read({folder.path()}), "one\nx\nthree\n");
  EXPECT_TRUE(mentions(notices, {"a.txt' and 2 other files: changed CRLF", "a.txt' and 1 other file: dropped the byte",
                                 "b.txt': converted from utf-16le"}));
}

TEST_F(CorpusTest, AFolderIsReadInByteOrderWithoutWhatIsNotText) {
  for (const char* name : {"é", "b", "a/2", "a/10", "Z", "a.txt", ".hidden", ".git/config", "run/run.toml"}) {
    folder.write(name, name);
  }
  folder.write("c.gz", gzipped("packed"));
  folder.write("image.png", "\x89PNG\r\n\x1a\n\0\0\0\rIHDR"s);
  folder.write("image.gz", gzipped("\0\0\0"s));
  folder.write("paper.pdf", "%PDF-1.7\n");
  fs::create_directory_symlink(folder.path(), folder / "a/loop");
  fs::create_symlink("self", folder / "self");
  fs::create_symlink("gone", folder / "broken");
  mkfifo((folder / "pipe").c_str(), 0600);

  EXPECT_EQ(read({folder.path()}, {.excluded = {folder / "a/../run/", folder / "absent"}}),
            "Z\na/10\na/2\na.txt\nb\npacked\né");
  EXPECT_TRUE(
      mentions(notices, {"read 7 files; skipped 2 hidden, 3 binary, 4 repeated", "paper.pdf': skipped as a PDF"}));
}

TEST_F(CorpusTest, ReadsStandardInput) {
  ASSERT_NE(std::freopen(folder.write("in", gzipped("piped\r\n")).c_str(), "rb", stdin), nullptr);
  EXPECT_EQ(read({folder.write("a", "first"), "-"}), "first\npiped\n");
  EXPECT_TRUE(mentions(notices, {"standard input: changed CRLF"}));
  EXPECT_TRUE(refuses([&] { read({"-", "-"}); }, {"only once"}));
}

TEST_F(CorpusTest, NamesOtherFormatsWithAWayToConvertThem) {
  const auto reading = [&](const std::string& bytes) {
    return [=, this] { read({folder.write("f", bytes)}, {}, true); };
  };
  EXPECT_TRUE(refuses(reading("ARROW1\0\0"s), {"/f'", "Arrow", "to_parquet"}));
  EXPECT_TRUE(refuses(reading("%PDF-1.4\n"), {"PDF", "pdftotext"}));
  EXPECT_TRUE(refuses(reading("PK\x03\x04 word/document.xml"), {"Word", "pandoc"}));
  EXPECT_TRUE(refuses(reading("PK\x03\x04 a.txt"), {"zip", "unzip"}));
  EXPECT_TRUE(refuses(reading(gzipped(std::string(257, '\0') + "ustar  ")), {"tar archive"}));
  EXPECT_TRUE(refuses(reading("version https://git-lfs.github.com/spec/v1\n"), {"git lfs pull"}));
  EXPECT_EQ(read({folder.write("f", "PAR1 is a receptor.")}), "PAR1 is a receptor.");
}

TEST_F(CorpusTest, RefusesWhatIsMissingEmptyOrNotUtf8) {
  EXPECT_TRUE(refuses([&] { read({}); }, {"no data"}));
  EXPECT_TRUE(refuses([&] { read({folder.path()}); }, {"no text", "0 tokens"}));
  EXPECT_TRUE(refuses([&] { read({folder / "absent.txt"}); }, {"absent.txt", "No such file"}));
  EXPECT_TRUE(refuses([&] { read({folder.write("mark", "\xef\xbb\xbf")}); }, {"no text"}));
  folder.write("old.txt", "caf\xe9");
  EXPECT_TRUE(refuses([&] { read({folder.path()}); }, {"old.txt", "offset 3", "encoding = "}));
  EXPECT_EQ(read({folder.path()}, {.text = {"windows-1252"}}), "café");
  EXPECT_EQ(read({folder.path()}, {}, true), "caf\xe9");
  EXPECT_TRUE(mentions(notices, {"old.txt", "taken as bytes"}));
}

TEST_F(CorpusTest, AByteModelTakesTextAsTextAndTheRestAsItIs) {
  const auto as_bytes = [&](const std::string& bytes, const TextOptions& options = {}) {
    return read({folder.write("a.txt", bytes)}, {.text = options}, true);
  };
  EXPECT_EQ(as_bytes(utf16(u"é\r\n")), "é\n");
  EXPECT_EQ(as_bytes(utf16(u"é\r\n"), {.raw = true}), utf16(u"é\r\n"));
  EXPECT_EQ(as_bytes("\xe9\r\n\0"s), "\xe9\r\n\0"s);
  EXPECT_EQ(as_bytes("\xe9\r\n", {"latin-1"}), "é\n");
  const std::string two_blocks = std::string(4 << 20, 'x') + "\r\n\xff";
  EXPECT_TRUE(as_bytes(two_blocks) == two_blocks);
}

TEST_F(CorpusTest, AnExtensionIsNotAFormat) {
  EXPECT_TRUE(
      refuses([&] { read({folder.write("a.txt", "a")}, {.format = "jsonl"}); }, {"'jsonl'", "text, json, csv"}));
}

TEST_F(CorpusTest, AnUnknownCharacterIsTracedToItsFile) {
  const std::string_view known = "ab\n";
  tokenizer = character_tokenizer({&known, 1});
  const Paths paths{folder.write("1.txt", "a\nb"), folder.write("2.txt", "ab\nbñ"), folder.write("3", "a")};
  EXPECT_TRUE(refuses([&] { prepared(paths); }, {"2.txt', line 2, column 2", "'ñ'"}));
}

TEST(TextReader, BlocksMayEndAnywhere) {
  const std::string text = "é\n\n😀\ufeffx\n\n";
  for (size_t block = 1; block < 12; ++block) {
    EXPECT_EQ(in_blocks("é\r\n\r😀\ufeffx\r\r\n", block), text);
    EXPECT_EQ(in_blocks(gzipped(utf16(u"é\r\n\r😀\ufeffx\r\r\n")), block), text);
    EXPECT_EQ(in_blocks("\0a\0\r\0\n\xd8\x3d\xde\x00"s, block, {"utf-16be"}), "a\n😀");
    EXPECT_EQ(in_blocks("a\xff\xfe\r\n\x80", block, {"windows-1252"}), "aÿþ\n€");
    EXPECT_EQ(in_blocks("a\x1b$BG-G-\x1b(B\r\n", block, {"iso-2022-jp"}), "a猫猫\n");
    EXPECT_TRUE(refuses([&] { in_blocks("one\ntwo\nthré\xe9 x", block); }, {"offset 13", "line 3, column 5"}));
    EXPECT_TRUE(refuses([&] { in_blocks("one\ntwo\n\0"s, block); }, {"offset 8", "not plain text"}));
    EXPECT_TRUE(refuses([&] { in_blocks(utf16(u"one two") + "x", block); }, {"no whole character", "offset 16"}));
  }
}

TEST(Gzip, UnpacksEveryMember) {
  const std::string text(300'000, 'x');
  EXPECT_EQ(gunzip(gzipped(text) + gzipped("end") + "\0\0"s), text + "end");
}

TEST(Gzip, DamageNeverChangesTheTextInSilence) {
  const std::string text = "To be, or not to be, that is the question";
  const std::string whole = gzipped(text);
  for (size_t size = 0; size < whole.size(); ++size) {
    ASSERT_TRUE(refuses([&] { gunzip(whole.substr(0, size)); }, {"truncated"}));
  }
  Random random(5);
  for (int round = 0; round < 2000; ++round) {
    try {
      ASSERT_EQ(gunzip(mutated(whole, random)), text);
    } catch (const InputError& error) {
      ASSERT_TRUE(mentions(error.what(), {"gzip"}));
    }
  }
}

}  // namespace
}  // namespace whelp
