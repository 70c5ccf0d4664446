#include "train/records/loss_chart.h"

#include <cmath>
#include <limits>

#include "support/bad_input.h"

namespace whelp {
namespace {

void expect_finite(const std::string& svg) {
  EXPECT_EQ(svg.find("nan"), std::string::npos);
  EXPECT_EQ(svg.find("inf"), std::string::npos);
  EXPECT_TRUE(svg.ends_with("</svg>\n"));
}

TEST(LossCurve, KeepsTheMeansOfEqualGroups) {
  LossCurve curve;
  for (int64_t step = 1; step <= 2050; ++step) curve.add(step, 2.0 * static_cast<double>(step));
  ASSERT_EQ(curve.points().size(), 257);  // 256 groups of 8, and 2 left over
  EXPECT_DOUBLE_EQ(curve.points()[1].step, 12.5);
  EXPECT_DOUBLE_EQ(curve.points()[1].loss, 25);
  EXPECT_DOUBLE_EQ(curve.points().back().step, 2049.5);
}

TEST(LossChart, PlacesPointsAndMarksTheBest) {
  LossChart chart;
  chart.add_validation(0, 4);
  chart.add_validation(50, 2);
  chart.add_validation(100, 3);
  EXPECT_TRUE(mentions(chart.svg("run", 100),
                       {R"(points="64.0,84.0 456.0,424.0 848.0,254.0 ")", "best validation 2.0000 at step 50",
                        R"(class="best" cx="456.0" cy="424.0")", ">2.5<"}));
}

TEST(LossChart, StaysSmallHoweverLongTheRun) {
  LossChart chart;
  for (int64_t step = 1; step <= 2'000'000; ++step) {
    chart.add_training(step, 1 + 1 / std::sqrt(step));
    if (step % 10 == 0) chart.add_validation(step, 1.5);
  }
  EXPECT_LT(chart.svg("run", 2'000'000).size(), 30'000);
}

TEST(LossChart, TakesAnyLosses) {
  LossChart chart;
  expect_finite(chart.svg("empty", 1));
  for (const double loss : {0.0, std::nan(""), std::numeric_limits<double>::infinity(), 3e38, 1e-40}) {
    LossChart alone;
    for (LossChart* each : {&chart, &alone}) {
      each->add_training(1, loss);
      each->add_validation(1, loss);
      expect_finite(each->svg("odd", 1));
    }
  }
}

TEST(LossChart, EscapesItsTitle) {
  EXPECT_TRUE(mentions(LossChart().svg("<b>&\x1b", 1), {"<title>&#60;b&#62;&#38; </title>"}));
}

}  // namespace
}  // namespace whelp
