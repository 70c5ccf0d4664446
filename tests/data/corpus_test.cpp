#include "data/corpus.h"

#include <sys/stat.h>
#include <zlib.h>

#include <cstdio>

#include "formats/files.h"
#include "formats/gzip.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

std::string gzipped(std::string_view text) {
  const TempFolder folder;
  gzFile file = gzopen((folder / "gz").c_str(), "wb");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  return read_file(folder / "gz");
}

class CorpusTest : public ::testing::Test {
 protected:
  Corpus read(const std::vector<fs::path>& paths, const CorpusOptions& options = {}) {
    notices.clear();
    return read_corpus(paths, options, [&](std::string_view line) { notices.append(line) += '\n'; });
  }

  TempFolder folder;
  std::string notices;
};

TEST_F(CorpusTest, FilesKeepTheirOrderAndTheirLines) {
  const auto paths = std::vector{folder.write("z", "one"), folder.write("e", ""), folder.write("b é", "two\n"),
                                 folder.write("a", "three")};
  EXPECT_EQ(read(paths).text, "one\ntwo\nthree");
  EXPECT_EQ(notices, "");
  EXPECT_EQ(read(paths, {.text = {.raw = true}}).text, "onetwo\nthree");
}

TEST_F(CorpusTest, ChangesAreToldOnceForAllFiles) {
  folder.write("a.txt", "\xef\xbb\xbfone\r\n");
  folder.write("b.txt", "\xff\xfex\0\r\0\n\0"s);
  folder.write("c.txt", "three\r\n");
  EXPECT_EQ(read({folder.path()}).text, "one\nx\nthree\n");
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

  EXPECT_EQ(read({folder.path()}, {.excluded = {folder / "a/../run/", folder / "absent"}}).text,
            "Z\na/10\na/2\na.txt\nb\npacked\né");
  EXPECT_TRUE(
      mentions(notices, {"read 7 files; skipped 2 hidden, 3 binary, 4 repeated", "paper.pdf': skipped as a PDF"}));
}

TEST_F(CorpusTest, ReadsStandardInput) {
  ASSERT_NE(std::freopen(folder.write("in", gzipped("piped\r\n")).c_str(), "rb", stdin), nullptr);
  EXPECT_EQ(read({folder.write("a", "first"), "-"}).text, "first\npiped\n");
  EXPECT_TRUE(mentions(notices, {"standard input: changed CRLF"}));
  EXPECT_TRUE(refuses([&] { read({"-", "-"}); }, {"only once"}));
}

TEST_F(CorpusTest, NamesOtherFormatsWithAWayToConvertThem) {
  const auto reading = [&](const std::string& bytes) {
    return [=, this] { read({folder.write("f", bytes)}, {.any_bytes = true}); };
  };
  EXPECT_TRUE(refuses(reading("PAR1\x15\x04 columns PAR1"), {"/f'", "Parquet", "read_parquet"}));
  EXPECT_TRUE(refuses(reading("%PDF-1.4\n"), {"PDF", "pdftotext"}));
  EXPECT_TRUE(refuses(reading("PK\x03\x04 word/document.xml"), {"Word", "pandoc"}));
  EXPECT_TRUE(refuses(reading("PK\x03\x04 a.txt"), {"zip", "unzip"}));
  EXPECT_TRUE(refuses(reading(gzipped(std::string(257, '\0') + "ustar  ")), {"tar archive"}));
  EXPECT_TRUE(refuses(reading("version https://git-lfs.github.com/spec/v1\n"), {"git lfs pull"}));
  EXPECT_EQ(read({folder.write("f", "PAR1 is a receptor.")}).text, "PAR1 is a receptor.");
}

TEST_F(CorpusTest, RefusesWhatIsMissingEmptyOrNotUtf8) {
  EXPECT_TRUE(refuses([&] { read({}); }, {"no data"}));
  EXPECT_TRUE(refuses([&] { read({folder.path()}); }, {"no text", "0 tokens"}));
  EXPECT_TRUE(refuses([&] { read({folder / "absent.txt"}); }, {"absent.txt", "No such file"}));
  EXPECT_TRUE(refuses([&] { read({folder.write("mark", "\xef\xbb\xbf")}); }, {"no text"}));
  folder.write("old.txt", "caf\xe9");
  EXPECT_TRUE(refuses([&] { read({folder.path()}); }, {"old.txt", "offset 3", "--encoding"}));
  EXPECT_EQ(read({folder.path()}, {.text = {"windows-1252"}}).text, "café");
  EXPECT_EQ(read({folder.path()}, {.any_bytes = true}).text, "caf\xe9");
  EXPECT_TRUE(mentions(notices, {"old.txt", "taken as bytes"}));
}

TEST_F(CorpusTest, AnUnknownCharacterIsTracedToItsFile) {
  const std::string_view known = "ab\n";
  const Corpus corpus =
      read({folder.write("1.txt", "a\nb\n"), folder.write("2.txt", "ab\nbñ"), folder.write("3", "a")});
  EXPECT_TRUE(
      refuses([&] { tokenize(corpus, *character_tokenizer({&known, 1})); }, {"2.txt', line 2, column 2", "'ñ'"}));
}

TEST(Gzip, UnpacksEveryMemberWithinALimit) {
  const std::string text(300'000, 'x');
  EXPECT_EQ(gunzip(gzipped(text) + gzipped("end") + "\0\0"s, kNoLimit, "f"), text + "end");
  EXPECT_TRUE(refuses([&] { gunzip(gzipped(text), 1000, "f"); }, {"too large", "1000"}));
}

TEST(Gzip, DamageNeverChangesTheTextInSilence) {
  const std::string text = "To be, or not to be, that is the question";
  const std::string whole = gzipped(text);
  for (size_t size = 0; size < whole.size(); ++size) {
    ASSERT_TRUE(refuses([&] { gunzip(whole.substr(0, size), kNoLimit, "f"); }, {"truncated"}));
  }
  Random random(5);
  for (int round = 0; round < 2000; ++round) {
    try {
      ASSERT_EQ(gunzip(mutated(whole, random), kNoLimit, "f"), text);
    } catch (const InputError& error) {
      ASSERT_TRUE(mentions(error.what(), {"gzip"}));
    }
  }
}

}  // namespace
}  // namespace whelp
