#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "backends/cases.h"
#include "device/runtime.h"
#include "graph/neuron_functions.h"
#include "support/devices.h"
#include "support/forwarding_device.h"

namespace whelp::testing {
namespace {

/// Large enough for the tuned tile in all three matmuls, with ragged edges.
Value large_matmul(Trial& t) {
  const Value x = t.activation({516, 520});
  return matmul(x, t.weight({520, 524}));
}

TEST(WebGpu, EveryTileGivesTheSameBits) {
  const Case test{"", large_matmul};
  Trial trial(test, {DType::f32, DType::f32});
  const auto device = open_device("webgpu", {.portable = true});
  const Results timed = trial.run(*device, true);
  for (const auto& [name, values] : Trial(test, {DType::f64, DType::f32}).run(*open_device("reference"), false)) {
    EXPECT_LE(relative_error(timed.at(name), values), 2e-5) << name;
  }

  ASSERT_EQ(device->tuning().picks.size(), 1U);
  std::string& pick = device->tuning().picks.begin()->second;
  for (const char* tile : {"64x64 in 8x8", "128x128 in 8x8", "64x64 in 8x4", "64x64 in 4x4"}) {
    pick = tile;
    EXPECT_TRUE(trial.run(*device, true) == timed) << tile;
    EXPECT_EQ(pick, tile);
  }
}

TEST(WebGpu, AnInvalidCallIsAnErrorAndTheDeviceLivesOn) {
  const auto device = open_device("webgpu", {.portable = true});
  EXPECT_THROW(device->allocate(device->info().max_buffer_bytes + 4, {}), Error);
  const auto buffer = device->allocate(8, std::byte{7});
  EXPECT_THROW(device->write({buffer.get(), 0}, std::vector<std::byte>(12)), Error);
  EXPECT_THROW(device->read({buffer.get(), 0}, 12), Error);
  EXPECT_EQ(device->read({buffer.get(), 0}, 8)->wait(), std::vector(8, std::byte{7}));
}

TEST(WebGpu, WritesAndReadsPartsOfWords) {
  const auto device = open_device("webgpu", {.portable = true});
  std::vector expected(270, std::byte{7});
  const auto buffer = device->allocate(std::ssize(expected), expected[0]);
  for (const auto& [offset, size] : {std::pair{0, 2}, {6, 2}, {250, 12}, {264, 6}}) {
    const std::span part = std::span(expected).subspan(offset, size);
    std::ranges::generate(part, [next = offset]() mutable { return static_cast<std::byte>(++next); });
    device->write({buffer.get(), offset}, part);
    EXPECT_TRUE(std::ranges::equal(device->read({buffer.get(), offset}, size)->wait(), part)) << offset;
  }
  EXPECT_EQ(device->read({buffer.get(), 0}, std::ssize(expected))->wait(), expected);
}

TEST(WebGpu, F16RoundsToEvenAndOverflowsToInfinity) {
  const auto device = open_device("webgpu");
  if (device->info().precisions.back() != DType::f16) GTEST_SKIP() << "this adapter has no f16";
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  // One at a time, and in vectors.
  for (const int64_t size : {9, 12}) {
    const auto padded = [&](std::vector<double> values) {
      values.resize(size);
      return values;
    };
    const Case test{"", [&](Trial& t) {
                      const TensorType type{DType::f16, {size}};
                      const Value a =
                          t.input(type, padded({NAN, 2048, 2048, 2048, 65504, 65504, -65504, kInfinity, 0x1p-24}));
                      t.observe(a + t.input(type, padded({1, 1, 1.5, 3, 15, 16, -65504, -1, 0x1p-23})));
                      return Value{};
                    }};
    const std::vector<double> sums = Trial(test, {DType::f16, DType::f16}).run(*device, true).at("observed0");
    EXPECT_EQ(relative_error(sums, padded({NAN, 2048, 2050, 2052, 65504, kInfinity, -kInfinity, kInfinity, 0x3p-24})),
              0);
  }
}

TEST(WebGpu, ClipsFortyMillionElementsAtDefaultLimits) {
  constexpr int64_t kCount = 40'000'000;
  const auto device = open_device("webgpu", {.portable = true});
  const VariableName name{Role::gradient, "g"};
  Graph graph;
  const std::array gradients{graph.variable(name, {DType::f32, {kCount}})};
  const Clipping clipping = gradient_clip(gradients, 1, {});
  graph.output("norm", clipping.norm);
  scale_in_place(clipping.factor, gradients);
  Runtime runtime(*device);
  Executable executable = runtime.load(Plan(*device, graph, {}));

  HostTensor tensor = HostTensor::zeros({DType::f32, {kCount}});
  std::ranges::fill(tensor.as<float>(), 0.5F);
  tensor.as<float>().back() = 3000;
  runtime.write(name, tensor);
  executable.run();
  const double norm = std::sqrt(0.25 * (kCount - 1) + 9e6);
  EXPECT_NEAR(executable.read("norm").wait().values()[0], norm, 1e-5 * norm);
  tensor = runtime.read(name, {kCount});
  const std::span<const float> clipped = tensor.as<float>();
  EXPECT_NEAR(clipped.back(), 3000 / norm, 1e-5);
  EXPECT_NEAR(clipped.front() * norm, 0.5, 1e-5);
  EXPECT_EQ(std::ranges::count(clipped, clipped.front()), kCount - 1);
}

/// With bindings that hold `bytes`.
void expect_like_the_reference(const Case& test, int64_t bytes, double tolerance) {
  const auto gpu = open_device("webgpu", {.deterministic = true, .portable = true});
  ForwardingDevice small(*gpu);
  small.claimed.max_tensor_bytes = bytes;
  const Results actual = Trial(test, {DType::f32, DType::f32}).run(small, true);
  for (const auto& [name, values] : Trial(test, {DType::f64, DType::f32}).run(*open_device("reference"), false)) {
    EXPECT_LE(relative_error(actual.at(name), values), tolerance) << test.name << ' ' << name;
  }
}

Value random_variable(Trial& t, const Shape& shape) {
  return t.variable({t.dtype(), shape}, t.random_normal(shape[0] * shape[1], {0, 1}));
}

Codes random_codes(Trial& t, const Shape& shape, int64_t scales) {
  return {t.variable({DType::i8, shape}, t.random_integers(shape[0] * shape[1], -127, 127)),
          t.variable({DType::f32, {scales}}, t.random_normal(scales, {0.02, 0.004}))};
}

/// Quotients that lie within two units in the last place of a half, and means over many weights.
TEST(WebGpu, CodesAndScalesHaveTheBitsOfTheReference) {
  const auto build = [](Trial& t) {
    constexpr int64_t kRows = 200;
    constexpr int64_t kColumns = 635;
    const std::vector<double> scales = t.random_normal(kRows, {1, 0.2});
    std::vector<double> values;
    for (const double scale : scales) {
      for (int64_t i = 0; i < kColumns; ++i) {
        const auto tie = static_cast<float>((static_cast<double>(i % 127) + 0.5) * scale);
        values.push_back(std::bit_cast<float>(std::bit_cast<int32_t>(tie) + static_cast<int32_t>(i % 5) - 2));
      }
    }
    const Value x = t.input({t.dtype(), {kRows, kColumns}}, values);
    t.observe(quantize(x, {}, t.input({DType::f32, {kRows}}, scales)).codes);
    for (const Codes& result :
         {quantize(x, {}), quantize_weights(x, WeightFormat::ternary, 50),
          quantize_weights(random_variable(t, {kRows, kColumns}), WeightFormat::ternary, 8), pack_state(x, 32)}) {
      t.observe(result.codes);
      t.observe(result.scales);
    }
    return Value{};
  };
  expect_like_the_reference({"", build}, 200 << 10, 0);
}

/// No cut falls between sequences, and most fall within a head or a token.
TEST(WebGpu, NeuronOperationsTakePiecesThatAreCutAnywhere) {
  constexpr int64_t kSequences = 3;
  constexpr int64_t kLength = 67;
  constexpr int64_t kTokens = kSequences * kLength;
  constexpr int kHeads = 3;
  constexpr int64_t kNeurons = int64_t{kHeads} * 30;
  constexpr int64_t kWidth = 88;
  const Shape state{kSequences * kNeurons, kWidth};
  const auto positions = [](Trial& t) { return t.integers(t.random_integers(kTokens, 0, 80)); };
  const std::vector<Case> cases{
      {"attention",
       [&](Trial& t) {
         const Value keys = relu_rotate(t.activation({kTokens, kNeurons}), positions(t), {kHeads}).keys;
         const Value values = t.activation({kTokens, kWidth});
         t.observe(key_value_sums(keys, values, {kHeads, kLength}));
         const Value o = linear_attention(keys, values, {kHeads, kLength}, positions(t), random_variable(t, state));
         return head_matmul(o, t.weight({kNeurons, kWidth}), {kHeads});
       }},
      {"decoding",
       [&](Trial& t) {
         const Value keys = random_variable(t, {kSequences, kNeurons});
         const Value values = random_variable(t, {kSequences, kWidth});
         t.observe(recurrent_step(keys, values, {random_variable(t, state)}, {kHeads}));
         const Codes packed = random_codes(t, state, (state[0] * kWidth + 31) / 32);
         const RecurrentState recent{packed.codes, packed.scales, random_variable(t, {kSequences * 22, kNeurons}),
                                     random_variable(t, {kSequences * 22, kWidth}), t.integers({0, 7, 21})};
         t.observe(recurrent_step(keys, values, recent, {kHeads}));
         const Value matrix = random_variable(t, {kNeurons, kWidth});
         t.observe(neuron_dots(random_variable(t, {kSequences * kHeads, kWidth}), matrix, kHeads, keys));
         t.observe(neuron_sum(keys, matrix));
         return Value{};
       }},
      {"codes", [&](Trial& t) {
         const Codes matrix = random_codes(t, {kHeads * 100, kWidth}, kHeads);
         const Codes x = random_codes(t, {kTokens * kHeads, kWidth}, kTokens * kHeads);
         const Codes narrow = random_codes(t, {kNeurons, kWidth}, kHeads);
         t.observe(integer_matmul(x, narrow, {kHeads, 128}, t.dtype(), true));
         t.observe(integer_matmul(random_codes(t, {2, kWidth}, 2), matrix, {kHeads}, t.dtype()));
         t.observe(neuron_dots(random_codes(t, {2, kWidth}, 2), matrix, {kHeads, 8}, t.dtype()));
         t.observe(dequantize(x, 128, t.dtype(), kWidth));
         t.observe(rearrange(x.codes, {{kWidth, 1}, {301, 2 * kWidth}}, {kWidth, 301}));
         return Value{};
       }}};
  for (const Case& test : cases) expect_like_the_reference(test, 23 << 10, 2e-5);
}

TEST(WebGpu, RecurrentOperationsTakePiecesOfWholeSequences) {
  const auto build = [](Trial& t) {
    constexpr int64_t kTokens = 160;
    const op::DeltaRule rule{2, 4, 8, 8, 32};
    const Value x = t.activation({kTokens, rule.qkv_width()});
    const Value weight = t.f32_weight({x.columns(), 4});
    const Value qkv = convolution({4, rule.length, true}, x, weight, t.f32_weight({x.columns()}), {});
    const Value log_decay = t.activation({kTokens, rule.value_heads}, {-0.1, 0.02});
    return delta_rule(rule, qkv, log_decay, t.activation(log_decay.type().shape, {0.6, 0.1}), {});
  };
  expect_like_the_reference({"", build}, 23 << 10, 2e-5);
}

/// Its records do not fit one binding, so the heads take turns.
TEST(WebGpu, TheDeltaRuleTakesMoreHeadsThanItsScratchHolds) {
  const auto build = [](Trial& t) {
    constexpr int64_t kTokens = 4400;
    const op::DeltaRule rule{4, 8, 128, 1, 40};
    const Value qkv = t.activation({kTokens, rule.qkv_width()});
    const Value log_decay = t.activation({kTokens, rule.value_heads}, {-0.1, 0.02});
    return delta_rule(rule, qkv, log_decay, t.activation(log_decay.type().shape, {0.6, 0.1}), {});
  };
  expect_like_the_reference({"", build}, 128 << 20, 2e-5);
}

TEST(WebGpu, ExpertsTakePiecesThatAreCutAnywhere) {
  for (const Case& test : cut_expert_cases()) expect_like_the_reference(test, 23 << 10, 2e-5);
}

TEST(WebGpu, BlocksTakePiecesThatAreCutAnywhere) {
  for (const Case& test : cut_block_cases()) expect_like_the_reference(test, 23 << 10, 2e-5);
}

TEST(WebGpu, BlocksHaveTheBitsOfTheReference) {
  for (const Case& test : block_cases()) expect_like_the_reference(test, 128 << 20, 0);
}

TEST(WebGpu, CanBeOpenedAgainAndAgain) {
  for (int i = 0; i < 15; ++i) ASSERT_EQ(open_device("webgpu")->info().id, "webgpu:0");
}

TEST(WebGpu, RefusesATypeThatItLacks) {
  EXPECT_THROW(Trial({"", large_matmul}, {DType::bf16, DType::bf16}).run(*open_device("webgpu"), true), Error);
  const auto portable = open_device("webgpu", {.portable = true});
  EXPECT_EQ(portable->info().precisions, std::vector{DType::f32});
  EXPECT_THROW(Trial({"", large_matmul}, {DType::f16, DType::f16}).run(*portable, true), Error);
}

}  // namespace
}  // namespace whelp::testing
