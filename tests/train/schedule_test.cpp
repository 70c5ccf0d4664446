#include "train/config/schedule.h"

#include <gtest/gtest.h>

namespace whelp {
namespace {

Settings with(const std::string& schedule, int64_t warmup = 100) {
  return {.steps = 1100, .lr = 1e-3, .min_lr = 1e-4, .warmup = warmup, .schedule = schedule};
}

TEST(Schedule, WarmsUpFromOneStepsWorth) {
  for (const char* schedule : {"constant", "cosine", "linear"}) {
    EXPECT_DOUBLE_EQ(learning_rate(with(schedule), 0), 1e-5);
    EXPECT_DOUBLE_EQ(learning_rate(with(schedule), 99), 1e-3);
    EXPECT_DOUBLE_EQ(learning_rate(with(schedule), 100), 1e-3);
    EXPECT_DOUBLE_EQ(learning_rate(with(schedule, 0), 0), 1e-3);
  }
}

TEST(Schedule, Decays) {
  EXPECT_DOUBLE_EQ(learning_rate(with("constant"), 1099), 1e-3);
  EXPECT_DOUBLE_EQ(learning_rate(with("linear"), 350), 7.75e-4);
  EXPECT_NEAR(learning_rate(with("linear"), 1099), 1.009e-4, 1e-15);
  EXPECT_NEAR(learning_rate(with("cosine"), 350), 8.681980515e-4, 1e-13);
  EXPECT_DOUBLE_EQ(learning_rate(with("cosine"), 600), 5.5e-4);
  EXPECT_NEAR(learning_rate(with("cosine"), 1099), 1.0000222e-4, 1e-12);
}

TEST(Schedule, MayEndDuringTheWarmUp) {
  EXPECT_DOUBLE_EQ(learning_rate(with("cosine", 1100), 1099), 1e-3);
  EXPECT_DOUBLE_EQ(learning_rate(with("cosine", 2200), 1099), 5e-4);
}

}  // namespace
}  // namespace whelp
