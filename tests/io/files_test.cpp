#include "io/files.h"

#include <sys/resource.h>

#include <csignal>
#include <iostream>

#include "io/messages.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"

namespace whelp {
namespace {

int64_t entries_in(const TempFolder& folder) {
  return std::distance(std::filesystem::directory_iterator(folder.path()), {});
}

TEST(Files, AreReadWholeOrRefusedWithTheCause) {
  const TempFolder folder;
  const std::string contents = std::string(200'000, 'x') + '\0' + "end";
  const auto path = folder.write("a.txt", contents);
  EXPECT_EQ(read_file(path), contents);
  EXPECT_EQ(read_file(path, std::ssize(contents)), contents);
  EXPECT_EQ(read_file_start(path, 3), "xxx");
  EXPECT_TRUE(refuses([&] { read_file(path, 1000); }, {"a.txt", "too large", "1000"}));
  EXPECT_TRUE(refuses([&] { read_file(folder / "none.txt"); }, {"none.txt", "No such file"}));
  EXPECT_TRUE(refuses([&] { read_file(folder.path()); }, {"Is a directory"}));
}

TEST(AtomicFile, ReplacesItsTargetOnlyOnCommit) {
  const TempFolder folder;
  const auto path = folder.write("model", "old");
  AtomicFile(path).write("abandoned");
  EXPECT_EQ(entries_in(folder), 1);

  AtomicFile file(path);
  file.write("n");
  file.write("ew");
  EXPECT_EQ(read_file(path), "old");
  file.commit();
  EXPECT_EQ(read_file(path), "new");
  EXPECT_EQ(entries_in(folder), 1);
  EXPECT_TRUE(refuses([&] { write_file(folder / "none/x", ""); }, {"cannot write", "none/x", "No such file"}));
}

void write_past_a_size_limit(const std::filesystem::path& path) {
  const rlimit limit{4096, 4096};
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    write_file(path, std::string(10'000, 'x'));
  } catch (const Error& error) {
    std::cerr << error.what();
    std::_Exit(1);
  }
}

TEST(AtomicFileDeathTest, AFullDiskLeavesTheOldFileAndNothingElse) {
  const TempFolder folder;
  const auto path = folder.write("model", "old");
  EXPECT_EXIT(write_past_a_size_limit(path), ::testing::ExitedWithCode(1), "cannot write.*model.*make room");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(entries_in(folder), 1);
}

void die_while_writing(const TempFolder& folder) {
  const auto lock = FileLock::try_acquire(folder.path());
  AtomicFile file(folder / "model");
  file.write("half");
  if (lock) std::raise(SIGKILL);
}

TEST(AtomicFileDeathTest, AKilledWriterLeavesNoLockAndARemovableLeftover) {
  const TempFolder folder;
  folder.write("model", "old");
  folder.write(".hidden", "kept");
  EXPECT_EXIT(die_while_writing(folder), ::testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(read_file(folder / "model"), "old");
  EXPECT_TRUE(FileLock::try_acquire(folder.path()));
  write_file(folder / "model", "new");
  EXPECT_EQ(entries_in(folder), 3);
  remove_temporaries(folder.path());
  EXPECT_EQ(entries_in(folder), 2);
  EXPECT_EQ(read_file(folder / "model"), "new");
}

TEST(LogFile, GrowsFromWhatItKeeps) {
  const TempFolder folder;
  LogFile log(folder.write("log", "one\ntw"), 4);
  log.append("two\n");
  EXPECT_EQ(read_file(folder / "log"), "one\ntwo\n");
}

TEST(FileLock, HasOneHolderAtATime) {
  const TempFolder folder;
  for (const auto& path : {folder.path(), folder / "lock"}) {
    std::optional<FileLock> first = FileLock::try_acquire(path);
    EXPECT_TRUE(first);
    EXPECT_FALSE(FileLock::try_acquire(path));
    first.reset();
    EXPECT_TRUE(FileLock::try_acquire(path));
  }
}

TEST(MappedFile, OutlivesTheReplacementOfItsFile) {
  const TempFolder folder;
  const MappedFile mapped(folder.write("model", "old"));
  write_file(folder / "model", "new");
  EXPECT_EQ(mapped.bytes(), "old");
  EXPECT_EQ(MappedFile(folder.write("empty", "")).bytes(), "");
  EXPECT_TRUE(refuses([&] { MappedFile{folder.path()}; }, {"not a regular file"}));
}

TEST(Quote, KeepsTextOnOneHarmlessLine) {
  EXPECT_EQ(quote("café 猫"), "'café 猫'");
  EXPECT_EQ(quote("a\n\x1b[2J\xff"), R"('a\n\x1b[2J\xff')");
  EXPECT_EQ(quote("abcdef", 3), "'abc...'");
}

}  // namespace
}  // namespace whelp
