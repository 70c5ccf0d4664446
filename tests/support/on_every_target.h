#pragma once

#include <gtest/gtest.h>

#include "support/devices.h"

namespace whelp::testing {

/// A fixture whose tests run once for each tuned back end of this machine.
class OnEveryTarget : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    device_ = GetParam().open();
    if (!device_) GTEST_SKIP() << "this machine has no " << GetParam().device << " device";
  }

  [[nodiscard]] Device& device() const { return *device_; }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace whelp::testing

#define WHELP_RUN_ON_EVERY_TARGET(Fixture)                                                      \
  INSTANTIATE_TEST_SUITE_P(On, Fixture, ::testing::ValuesIn(::whelp::testing::tuned_targets()), \
                           [](const auto& target) { return target.param.label; })
