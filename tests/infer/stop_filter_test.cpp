#include "infer/stop_filter.h"

#include <gtest/gtest.h>

#include <vector>

namespace whelp {
namespace {

TEST(StopFilter, HoldsBackOnlyWhatMayStillMatch) {
  const std::vector<std::string> stops{"aab", "END"};
  StopFilter filter(stops);
  EXPECT_EQ(filter.push("xa"), "x");
  EXPECT_EQ(filter.push("aa"), "a");
  EXPECT_EQ(filter.push("E"), "aa");
  EXPECT_EQ(filter.push("N"), "");
  EXPECT_EQ(StopFilter(filter).finish(), "EN");
  EXPECT_FALSE(filter.stopped());
  EXPECT_EQ(filter.push("d ENDaab"), "ENd ");
  EXPECT_TRUE(filter.stopped());
  EXPECT_EQ(filter.finish(), "");
}

}  // namespace
}  // namespace whelp
