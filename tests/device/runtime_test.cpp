#include "device/runtime.h"

#include <gtest/gtest.h>

#include "device/cost.h"
#include "device/registry.h"
#include "graph/functions.h"
#include "whelp/error.h"

namespace whelp {
namespace {

const VariableName& total_name() {
  static const VariableName name{Role::cache, "total"};
  return name;
}

/// total += x + x
Plan adding_plan(Device& device, const Shape& shape) {
  Graph graph;
  const Value x = graph.input("x", {DType::f32, shape});
  const Value total = graph.variable(total_name(), x.type());
  graph.store(total, total + (x + x));
  return {device, std::move(graph)};
}

TEST(Runtime, PlansShareVariablesAndOneWorkspace) {
  const auto device = open_device("reference");
  const std::vector<Plan> plans{adding_plan(*device, {2}), adding_plan(*device, {2})};
  Runtime runtime(*device);
  runtime.reserve(plans);
  for (const Plan& plan : plans) {
    Executable executable = runtime.load(plan);
    executable.write<float>("x", std::vector<float>{1, 10});
    executable.run();
  }
  EXPECT_EQ(runtime.read(total_name(), {2}).values(), (std::vector<double>{4, 40}));
  EXPECT_EQ(runtime.allocated_bytes(), 4 * 8);
}

TEST(Runtime, RefusesWhatDoesNotFitATensor) {
  const auto device = open_device("reference");
  Runtime runtime(*device);
  Executable executable = runtime.load(adding_plan(*device, {2}));
  EXPECT_THROW(executable.write_one("x", 1.0F), Error);
  EXPECT_THROW(executable.write_one("y", 1.0), Error);
  EXPECT_THROW(runtime.write(total_name(), HostTensor::zeros({DType::f32, {3}})), Error);
  EXPECT_THROW(runtime.load(adding_plan(*device, {3})), Error);
}

TEST(Registry, RefusesDevicesAndPrecisionsThatDoNotExist) {
  for (const char* name : {"", "gpu", "cpu:", "cpu:1", "cpu:-1", "cpu:0x", "../cpu", "cuda:99"}) {
    EXPECT_THROW(open_device(name), InputError) << name;
  }
  EXPECT_NE(open_device("auto")->info().id, "reference");
  EXPECT_EQ(choose_precision(open_device("cpu:0")->info(), "bf16").dtype, DType::bf16);
  EXPECT_THROW(choose_precision(open_device("cpu")->info(), "fp8"), InputError);
}

TEST(Cost, CountsAProduct) {
  Graph graph;
  const Value a = graph.input("a", {DType::bf16, {5, 3}});
  graph.output("y", matmul(a, graph.input("b", {DType::bf16, {5, 7}}), {.transpose_a = true, .upcast = true}));
  const Cost cost(Plan(*open_device("reference"), graph).instruction(0));
  EXPECT_EQ(cost.flops, 2 * 3 * 7 * 5);
  EXPECT_EQ(cost.bytes, 2 * (15 + 35) + 4 * 21);
}

}  // namespace
}  // namespace whelp
