#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "api/tensor/internals.h"
#include "core/random.h"
#include "support/bad_input.h"
#include "support/devices.h"

namespace whelp::testing {

/// A fixture whose tests run through the public API, once for each back end of this machine and for `reference`.
class OnEveryDevice : public ::testing::TestWithParam<Target> {
 public:
  static std::vector<Target> targets() {
    std::vector<Target> all = tuned_targets();
    all.push_back({"reference", "reference"});
    return all;
  }

 protected:
  void SetUp() override {
    if (is("cuda") && !GetParam().open()) GTEST_SKIP() << "this machine has no cuda device";
    device_ = open();
  }

  static DeviceHandle open() {
    const auto& [label, name, options] = GetParam();
    return DeviceHandle({name, "auto", options.threads, options.deterministic, options.portable});
  }
  static bool is(std::string_view backend) { return GetParam().device == backend; }

  [[nodiscard]] const DeviceHandle& device() const { return *device_; }
  [[nodiscard]] size_t cached_programs() const { return Internals::of(device()).programs.size(); }

  /// Those that it must compute with.
  [[nodiscard]] std::vector<ElementType> float_types() const {
    using enum ElementType;
    if (!is("webgpu")) return {f32, f64, f16, bf16};
    const bool has_f16 = std::ranges::count(Internals::of(device()).device->info().precisions, DType::f16) > 0;
    return has_f16 ? std::vector{f32, f16} : std::vector{f32};
  }

  /// Those that it runs models in.
  [[nodiscard]] std::vector<ElementType> precisions() const {
    using enum ElementType;
    const std::vector<DType>& own = Internals::of(device()).device->info().precisions;
    std::vector types{f32, f64, f16, bf16};
    std::erase_if(types, [&](ElementType type) { return std::ranges::count(own, dtype_of(type)) == 0; });
    return types;
  }

  [[nodiscard]] Tensor vector_of(const std::vector<double>& values, ElementType type = ElementType::f32) const {
    return Tensor::from(device(), type, {std::ssize(values)}, values);
  }

  [[nodiscard]] Tensor gaussian(const Shape& shape, uint64_t seed, ElementType type = ElementType::f32) const {
    Tensor tensor = Tensor::zeros(device(), type, shape);
    std::vector<float> values(tensor.elements());
    Random(seed).fill_normal(values, 0, 1);
    tensor.write(values);
    return tensor;
  }

 private:
  std::optional<DeviceHandle> device_;
};

inline double number_in(const Tensor& tensor) {
  return tensor.type() == ElementType::i32 ? tensor.read<int32_t>().at(0) : tensor.read<double>().at(0);
}

}  // namespace whelp::testing

#define WHELP_RUN_ON_EVERY_DEVICE(Fixture)                                       \
  INSTANTIATE_TEST_SUITE_P(On, Fixture, ::testing::ValuesIn(Fixture::targets()), \
                           [](const auto& target) { return target.param.label; })
