#include <gtest/gtest.h>

#include <functional>

#include "graph/expert_functions.h"
#include "graph/functions.h"
#include "graph/fusion/fusion.h"
#include "graph/neuron_functions.h"
#include "graph/passes/aliasing.h"
#include "graph/passes/autodiff.h"
#include "whelp/error.h"

namespace whelp {
namespace {

class GraphTest : public ::testing::Test {
 protected:
  Value input(const Shape& shape, DType dtype = DType::f32) {
    return graph_.input(std::to_string(graph_.inputs.size()), {dtype, shape});
  }
  Value square() { return input({4, 4}); }
  Value variable() {
    return graph_.variable({Role::weight, std::to_string(graph_.variables.size())}, {DType::f32, {4, 4}});
  }
  void output(Value value) { graph_.output(std::to_string(graph_.outputs.size()), value); }
  Graph& graph() { return graph_; }

  /// The operations that are left, with a + after one that adds to its output.
  std::string fused() {
    prune(graph_);
    fuse(graph_, all_fusions());
    std::string names;
    for (const Node& node : graph_.nodes) {
      names += (names.empty() ? "" : " ") + std::string(traits(node.op).name);
      if (!node.addends.empty() && node.addends[0] != kAbsent) names += '+';
    }
    return names;
  }

  static std::string error_of(const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  }

 private:
  Graph graph_;
};

TEST_F(GraphTest, AMixtureRefusesWhatPassesItsLimitsOrDoesNotFit) {
  EXPECT_EQ(error_of([&] { route(input({3, 513}), {2}); }), "a layer can have 512 experts at most, not 513");
  EXPECT_EQ(error_of([&] { route(square(), {5}); }), "a token can choose from 1 to 4 of 4 experts, not 5");
  EXPECT_EQ(error_of([&] { route(input({3, 64}), {33}); }), "a token can choose from 1 to 32 of 64 experts, not 33");
  const Routing routing = route(input({3, 4}), {2});
  EXPECT_EQ(expert_matmul(routing, input({6, 5}), input({8, 5})).type(), (TensorType{DType::f32, {6, 2}}));
  EXPECT_THROW(expert_matmul(routing, input({3, 5}), input({8, 5})), Error);
  EXPECT_THROW(expert_matmul(routing, input({6, 5}), input({9, 5})), Error);
  EXPECT_THROW(expert_swiglu(routing, input({6, 5})), Error);
}

TEST_F(GraphTest, ShapeErrorsNameTheOperationAndTheTypes) {
  const Value a = input({2, 3});
  EXPECT_EQ(error_of([&] { matmul(a, square()); }),
            "matmul needs equal inner sizes, but was given f32[2, 3], f32[4, 4]");
  EXPECT_EQ(error_of([&] { return a + input({3, 2}, DType::bf16); }),
            "add needs float tensors of one shape, or of one row or column of it, but was given f32[2, 3], bf16[3, 2]");
  EXPECT_THROW(attention(square(), {.heads = 1}), Error);
  EXPECT_THROW(cross_entropy(a, input({2}, DType::i32), 4), Error);
  EXPECT_THROW(layer_norm(a, input({4}), {}), Error);
  EXPECT_THROW(dropout(a, 1), Error);
  EXPECT_THROW(gelu({}), Error);
}

TEST_F(GraphTest, AutodiffSaysWhatItCannotDo) {
  const Value x = square();
  const Value unused = square();
  EXPECT_EQ(error_of([&] { differentiate(sum_rows(x), input({4}), {&x, 1}); }), "sum_rows has no gradient");
  EXPECT_THROW(differentiate(gelu(x), square(), {&unused, 1}), Error);
  EXPECT_THROW(differentiate(gelu(x), input({4}), {&x, 1}), Error);
}

TEST_F(GraphTest, WhatIsNotASourceGetsNoGradient) {
  const Value trained = variable();
  const Value hidden = matmul(square(), variable());
  output(differentiate(matmul(hidden, trained), square(), {&trained, 1})[0]);
  EXPECT_EQ(fused(), "matmul matmul");
}

TEST_F(GraphTest, ASharedWeightsGradientsCostNoExtraPass) {
  const Value table = variable();
  const Value y = matmul(embedding(table, input({4}, DType::i32)), table, {.transpose_b = true});
  output(differentiate(y, square(), {&table, 1})[0]);
  EXPECT_EQ(fused(), "embedding matmul matmul embedding_grad+");
}

TEST_F(GraphTest, AResidualBranchFusesBothWays) {
  graph().enable_dropout("key");
  const std::vector<Value> sources{variable(), input({4})};
  const Value hidden = gelu(matmul(square(), sources[0]));
  const Value sum = square() + dropout(matmul(hidden, variable(), {.bias = sources[1]}), 0.1F);
  const Loss loss = cross_entropy(layer_norm(sum, {}, {}), input({4}, DType::i32), 4);
  output(loss.total);
  for (const Value& gradient : differentiate(loss.total, input({1}), sources)) output(gradient);
  EXPECT_EQ(fused(),
            "matmul_gelu matmul residual_norm cross_entropy_with_grad residual_norm_grad matmul_gelu_grad matmul");
}

class BdhLayerTest : public GraphTest {
 protected:
  /// Of two heads, forward and backward.
  void build(DType dtype, int64_t neurons, bool with_state = false) {
    const auto matrix = [&] { return input({2 * neurons, 8}, dtype); };
    const Value x = input({16, 8}, dtype);
    const Value u = matmul(x, matrix(), {.transpose_b = true});
    const Value keys = relu_rotate(u, input({16}, DType::i32), {2}).keys;
    const Value o = linear_attention(keys, input({16, 8}, dtype), {2, 16}, {}, with_state ? matrix() : Value{});
    const Value y = matmul(relu_gate(u, head_matmul(o, matrix(), {2})), matrix());
    output(y);
    output(differentiate(y, input({16, 8}, dtype), {&x, 1})[0]);
  }
};

TEST_F(BdhLayerTest, StoresNoExcitation) {
  build(DType::bf16, 8);
  EXPECT_EQ(fused(),
            "projected_rotate linear_attention projected_gate matmul projected_gate_grad head_matmul "
            "projected_attention_grad+ matmul");
}

TEST_F(BdhLayerTest, KeepsTheExcitationForAReaderThatDoesNotFuse) {
  build(DType::bf16, 8, true);
  EXPECT_EQ(fused(),
            "matmul projected_rotate linear_attention projected_gate matmul projected_gate_grad head_matmul "
            "linear_attention_grad relu_rotate_grad+ matmul");
}

TEST_F(BdhLayerTest, FusesTheGatesGradientOnlyWithTheGate) {
  build(DType::bf16, 4);  // both heads together are a whole chunk
  EXPECT_EQ(fused().find("projected"), std::string::npos);
}

TEST_F(GraphTest, FusesAGateOnlyWithItsGradient) {
  const Value x = input({16, 8}, DType::bf16);
  const auto neurons = [&] { return matmul(x, input({8, 8}, DType::bf16), {.transpose_b = true}); };
  const Value u = neurons();
  const Value y = relu_gate(u, neurons());
  output(differentiate(y, input({16, 8}, DType::bf16), {&x, 1})[0]);  // no product makes y's gradient
  EXPECT_EQ(fused(), "matmul matmul relu_gate relu_gate_grad matmul matmul+");
}

TEST_F(BdhLayerTest, OfFloatsStaysUnfused) {
  build(DType::f32, 8);
  EXPECT_EQ(fused().find("projected"), std::string::npos);
}

TEST_F(BdhLayerTest, WithHeadsOfBrokenChunksStaysUnfused) {
  build(DType::bf16, 6);
  EXPECT_EQ(fused().find("projected"), std::string::npos);
}

TEST_F(GraphTest, NothingIsAddedToWhileItIsStillNeeded) {
  const Value x = square();
  const Value kept = gelu(x);
  output(kept + matmul(x, x));
  output(gelu(kept));
  output(x + matmul(x, x));
  const Value weight = variable();
  output(weight + matmul(x, x));
  EXPECT_EQ(fused(), "gelu matmul add gelu matmul add matmul add");
}

TEST_F(GraphTest, AStoreThatWouldDestroyAnOperandIsAnError) {
  const Value state = variable();
  graph().store(state, matmul(state, square()));
  EXPECT_THROW(find_owners(graph(), Uses(graph())), Error);
}

TEST_F(GraphTest, OnlyDeadIntermediatesAreOverwritten) {
  const Value x = square();
  const Value first = gelu(x);
  const Value second = gelu(first);
  const Value third = second + first;
  output(third);
  const std::vector<ValueId> owners = find_owners(graph(), Uses(graph()));
  EXPECT_EQ(owners[first.id()], first.id());
  EXPECT_EQ(owners[second.id()], second.id());
  EXPECT_EQ(owners[third.id()], second.id());
}

}  // namespace
}  // namespace whelp
