#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>

#include "graph/functions.h"
#include "graph/fusion/fusion.h"
#include "graph/passes/autodiff.h"
#include "graph/passes/views.h"
#include "whelp/error.h"

namespace whelp {
namespace {

/// The gradients of matmul → activation → matmul, after fusion.
struct Mlp {
  Mlp(int64_t inner, const std::function<Value(Value)>& activation) {
    const Value x = graph.input("x", {DType::bf16, {4, 8}});
    const Value hidden = activation(matmul(x, graph.variable({Role::working_copy, "up"}, {DType::bf16, {8, inner}})));
    const Value down = graph.variable({Role::working_copy, "down"}, {DType::bf16, {hidden.columns(), 8}});
    const Value y = matmul(hidden, down);
    const std::vector<Value> gradients = differentiate(y, graph.input("dy", y.type()), std::array{x, down});
    graph.output("dx", gradients[0]);
    graph.output("ddown", gradients[1]);
    fuse(graph, all_fusions());
    std::ranges::copy_if(graph.nodes, std::back_inserter(kernels),
                         [](auto& node) { return !node.op.template is<op::Matmul>(); });
  }

  /// One kernel each way, which keeps nothing but the activation's input between them.
  void expect_two_passes() const {
    ASSERT_EQ(kernels.size(), 2);
    for (const Node& node : kernels) {
      ASSERT_TRUE(node.op.is<op::Elementwise>());
      EXPECT_EQ(node.op.as<op::Elementwise>()->formulas.size(), 1);
      EXPECT_EQ(node.outputs.size(), 1);
    }
    EXPECT_EQ(kernels[0].reads().size(), 1);
    EXPECT_EQ(kernels[1].reads().size(), 2);
    EXPECT_EQ(std::ranges::count(kernels[1].inputs, kernels[0].reads()[0]), 1);
  }

  Graph graph;
  std::vector<Node> kernels;
};

TEST(Formulas, AnActivationIsOneKernelEachWay) {
  Mlp(16, [](Value x) { return pow(relu(x), 2); }).expect_two_passes();
  Mlp(16, [](Value x) { return x * tanh(log(1 + exp(minimum(x, 20)))); }).expect_two_passes();
}

TEST(Formulas, AGateReadsAndWritesTheHalvesOfAStackedMatmulInPlace) {
  Mlp(32, [](Value x) {
    const std::vector<Value> halves = split(x, std::array<int64_t, 2>{16, 16});
    return halves[0] * 0.5 * (1 + erf(halves[0] * 0.7)) * halves[1];
  }).expect_two_passes();
}

TEST(Formulas, SumsAloneNeedNoGeneratedKernel) {
  Graph graph;
  const Value x = graph.input("x", {DType::f32, {4, 8}});
  graph.output("sums", x + x + x);
  graph.output("half", graph.input("y", x.type()) * 0.5);
  fuse(graph, all_fusions());
  EXPECT_EQ(std::ranges::count_if(graph.nodes, [](const Node& node) { return node.op.is<op::Add>(); }), 2);
}

TEST(Primitives, AnActivationKeepsItsTypeBesideAnF32WeightOrStatistic) {
  Graph graph;
  const Value x = graph.input("x", {DType::bf16, {1, 8}});
  EXPECT_EQ((graph.variable({Role::weight, "gain"}, {DType::f32, {8}}) * x).type(), x.type());
  EXPECT_EQ((x - row_mean(x)).type(), x.type());
  EXPECT_EQ((x * cast(x, DType::f32)).dtype(), DType::f32);
}

TEST(Primitives, AVectorTimesAColumnIsAMatrixForAnyNumberOfRows) {
  for (const int64_t rows : {1, 4}) {
    Graph graph;
    const Value gain = graph.variable({Role::weight, "gain"}, {DType::f32, {8}});
    EXPECT_EQ((gain * graph.input("x", {DType::bf16, {rows, 1}})).type(), (TensorType{DType::f32, {rows, 8}}));
  }
}

TEST(Primitives, TwoWeightsThatAreAddedHaveAGradientEachToStore) {
  Graph graph;
  const TensorType vector{DType::f32, {8}};
  const std::array weights{graph.variable({Role::weight, "a"}, vector), graph.variable({Role::weight, "b"}, vector)};
  const Value y = graph.input("x", {DType::f32, {4, 8}}) * (weights[0] + weights[1]);
  const std::vector<Value> gradients = differentiate(y, graph.input("dy", y.type()), weights);
  graph.store(graph.variable({Role::gradient, "a"}, vector), gradients[0]);
  EXPECT_NO_THROW(graph.store(graph.variable({Role::gradient, "b"}, vector), gradients[1]));
}

TEST(Primitives, AMismatchNamesTheFunctionAndTheShapes) {
  Graph graph;
  const Value x = graph.input("x", {DType::f32, {4, 8}});
  try {
    maximum(x, graph.input("y", {DType::f32, {4, 7}}));
    FAIL();
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(),
                 "maximum needs float tensors of one shape, or of one row or column of it, but was given f32[4, 8], "
                 "f32[4, 7]");
  }
}

TEST(Views, AReshapeCostsNoNodeUnlessItsResultOutlivesTheRun) {
  Graph graph;
  const Value x = gelu(graph.input("x", {DType::f32, {4, 8}}));
  graph.output("y", reshape(gelu(reshape(x, {8, 4})), {4, 8}));
  make_views(graph, 1 << 20);
  ASSERT_EQ(graph.nodes.size(), 3);
  EXPECT_EQ(graph.base_of(graph.nodes[1].inputs[0]), x.id());
  EXPECT_TRUE(graph.nodes[2].op.is<op::Cast>());
}

}  // namespace
}  // namespace whelp
