#include "api/tuning_cache.h"

#include <gtest/gtest.h>

#include "io/files.h"
#include "support/temp_folder.h"

namespace whelp::testing {
namespace {

/// The pick of a new process, whose timing would choose `fastest`.
size_t pick_in_new_run(const std::filesystem::path& folder, const std::string& problem, size_t fastest) {
  Tuning tuning;
  const TuningCache cache(tuning, folder);
  return tuning.pick(problem, std::vector<std::string>{"a", "b", "c"}, [=] { return fastest; });
}

TEST(TuningCache, AProblemIsTimedOnce) {
  const TempFolder folder;
  EXPECT_EQ(pick_in_new_run(folder.path(), "first", 1), 1U);
  EXPECT_EQ(pick_in_new_run(folder.path(), "second", 2), 2U);
  EXPECT_EQ(pick_in_new_run(folder.path(), "first", 0), 1U);
}

TEST(TuningCache, ReadsVersionOneAndPassesOverAnythingElse) {
  const TempFolder folder;
  create_folder(folder.path() / "whelp");
  const auto pick_with = [&](const char* contents) {
    write_file(folder.path() / "whelp" / "kernel-picks.json", contents);
    return pick_in_new_run(folder.path(), "p", 0);
  };
  EXPECT_EQ(pick_with(R"({"version": 1, "picks": {"p": "c"}})"), 2U);
  for (const char* contents : {R"({"version": 2, "picks": {"p": "c"}})", R"({"version": 1, "picks": {"p": "gone"}})",
                               R"({"version": 1, "picks": [3]})", "{", ""}) {
    EXPECT_EQ(pick_with(contents), 0U) << contents;
  }
  EXPECT_EQ(pick_in_new_run(folder.path() / "whelp" / "kernel-picks.json", "p", 1), 1U);
}

TEST(Tuning, ACheckpointsPickComesBeforeTheCaches) {
  Tuning tuning{.picks = {{"p", "b"}}, .cached = {{"p", "a"}}};
  EXPECT_EQ(tuning.pick("p", std::vector<std::string>{"a", "b"}, [] { return size_t{0}; }), 1U);
}

}  // namespace
}  // namespace whelp::testing
