#include "api/kernel_cache.h"

#include <gtest/gtest.h>

#include "io/files.h"
#include "support/temp_folder.h"

namespace whelp::testing {
namespace {

/// What a new process gets, whose compiler would give `compiled`.
std::string kernel_in_new_run(const std::filesystem::path& folder, const std::string& key, const char* compiled) {
  return kernel_cache_in(folder)(key, [=] { return compiled; });
}

TEST(KernelCache, AKernelIsCompiledOnce) {
  const TempFolder folder;
  EXPECT_EQ(kernel_in_new_run(folder.path(), "relu", "first"), "first");
  EXPECT_EQ(kernel_in_new_run(folder.path(), "relu", "second"), "first");
  EXPECT_EQ(kernel_in_new_run(folder.path(), "tanh", "third"), "third");
}

TEST(KernelCache, ADamagedFileIsReplaced) {
  const TempFolder folder;
  kernel_in_new_run(folder.path(), "relu", "first");
  const std::filesystem::path file = std::filesystem::directory_iterator(folder / "whelp/kernels")->path();
  for (const size_t kept : {0, 18}) {
    write_file(file, read_file(file).substr(0, kept));
    EXPECT_EQ(kernel_in_new_run(folder.path(), "relu", "second"), "second");
    EXPECT_EQ(kernel_in_new_run(folder.path(), "relu", "third"), "second");
  }
}

TEST(KernelCache, AFolderThatCannotBeWrittenOnlyCostsTime) {
  const TempFolder folder;
  write_file(folder / "whelp", "");
  EXPECT_EQ(kernel_in_new_run(folder.path(), "relu", "first"), "first");
  EXPECT_EQ(kernel_in_new_run({}, "relu", "second"), "second");
}

}  // namespace
}  // namespace whelp::testing
