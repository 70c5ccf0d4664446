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

TEST(Schedule, StaysAtThePeakUntilTheDecayFraction) {
  for (const char* schedule : {"constant", "cosine", "linear"}) {
    Settings settings = with(schedule);
    settings.decay_fraction = 0.25;
    EXPECT_DOUBLE_EQ(learning_rate(settings, 0), 1e-5);
    for (const int64_t step : {100, 500, 849}) EXPECT_EQ(learning_rate(settings, step), 1e-3);
    // The last 250 steps decay as a whole run's 1,000 do, four times as fast.
    for (const int64_t step : {0, 1, 125, 249}) {
      EXPECT_DOUBLE_EQ(learning_rate(settings, 850 + step), learning_rate(with(schedule), 100 + 4 * step));
    }
  }
}

TEST(Schedule, MayEndDuringTheWarmUp) {
  EXPECT_DOUBLE_EQ(learning_rate(with("cosine", 1100), 1099), 1e-3);
  EXPECT_DOUBLE_EQ(learning_rate(with("cosine", 2200), 1099), 5e-4);
}

}  // namespace
}  // namespace whelp
