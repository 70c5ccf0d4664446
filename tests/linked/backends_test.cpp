// This program has `reference` and `cpu` linked in, as WHELP_STATIC_BACKENDS links back ends into libwhelp.

#include <gtest/gtest.h>

#include "device/registry.h"
#include "device/runtime.h"
#include "graph/functions.h"
#include "support/bad_input.h"

namespace whelp {
namespace {

TEST(LinkedBackends, OpenAndCompute) {
  for (const char* name : {"reference", "cpu", "auto"}) {
    const auto device = open_device(name);
    Graph graph;
    const Value x = graph.input("x", {DType::f32, {2}});
    graph.output("y", x + x);
    const std::vector<Plan> plans{Plan(*device, std::move(graph))};
    Runtime runtime(*device);
    runtime.reserve(plans);
    Executable executable = runtime.load(plans[0]);
    executable.write<float>("x", std::vector<float>{1, 10});
    executable.run();
    EXPECT_EQ(executable.read("y").wait().values(), (std::vector<double>{2, 20})) << name;
  }
}

TEST(LinkedBackends, NoModuleIsLoaded) {
  EXPECT_TRUE(refuses([] { open_device("webgpu"); }, {"'webgpu'", "not linked"}));
}

}  // namespace
}  // namespace whelp
