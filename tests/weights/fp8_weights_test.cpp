#include "weights/fp8_weights.h"

#include <gtest/gtest.h>

#include "core/random.h"
#include "core/small_floats.h"
#include "device/registry.h"
#include "quant/frozen_weights.h"

namespace whelp {
namespace {

TEST(Fp8Weights, AStackSharesTheLeastScaleThatHoldsIt) {
  const Shape shape{272, 256};
  const std::array<VariableName, 2> names{{{Role::working_copy, "small"}, {Role::working_copy, "large"}}};
  Graph graph;
  std::vector<Value> parts;
  for (const VariableName& name : names) {
    parts.push_back(graph.variable(name, {DType::e4m3, shape}));
    graph.variable(frozen_scale_name(name.name), {DType::f32, {1}});
  }
  graph.stack(parts);
  const auto device = open_device("reference");
  const Plan plan(*device, graph);
  Runtime runtime(*device);
  runtime.reserve({&plan, 1});

  for (const DType stored : {DType::bf16, DType::f16, DType::f32}) {
    HostTensor drawn = HostTensor::zeros({DType::f32, shape});
    Random(1).fill_normal(drawn.as<float>(), 0, 0.05F);
    const HostTensor small = drawn.to(DType::bf16).to(stored);
    drawn.as<float>().back() = -E4m3::largest() / 64;
    const HostTensor large = drawn.to(DType::bf16).to(stored);
    write_in_fp8(runtime, {{names[0], small}, {names[1], large}});

    for (const auto& [name, matrix] : {std::pair{names[0], small}, {names[1], large}}) {
      EXPECT_EQ(runtime.read(frozen_scale_name(name.name), {1}).values()[0], 1.0 / 64);
      std::vector<double> scaled = matrix.values();
      for (double& weight : scaled) weight *= 64;
      EXPECT_TRUE(runtime.read(name, shape).bytes == HostTensor::from({DType::e4m3, shape}, scaled).bytes) << name.name;
    }
  }
}

}  // namespace
}  // namespace whelp
