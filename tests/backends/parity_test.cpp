#include "backends/cases.h"
#include "graph/passes/reductions.h"
#include "support/on_every_target.h"

namespace whelp::testing {
namespace {

constexpr double kBf16Tolerance = 1.5e-2;

/// f16 has three more bits than bf16.
double tolerance_in(DType dtype) { return dtype == DType::f32 ? 2e-5 : kBf16Tolerance / (dtype == DType::f16 ? 8 : 1); }

/// How far the reference itself moves when it rounds to bf16 between its operations, for the worst tensor. In fp8 that
/// is several percent: a flipped code of e5m2 is off by a quarter, and flips more codes further on.
double cost_of_bf16(const Case& test) {
  const auto reference = open_device("reference");
  const Results rounded = Trial(test, {DType::bf16, DType::bf16}).run(*reference, false);
  double worst = 0;
  for (const auto& [name, values] : Trial(test, {DType::f64, DType::bf16}).run(*reference, false)) {
    worst = std::max(worst, relative_error(rounded.at(name), values));
  }
  return worst;
}

class Parity : public OnEveryTarget {
 protected:
  /// In each precision, fused and not, with gradients written and added to.
  void check(const Cases& cases) {
    for (const Case& test : cases) {
      for (const DType dtype : device().info().precisions) {
        if (test.has_attention_dropout && uses_vendor_attention(dtype)) continue;  // see attention_dropout_test.cpp
        const double tolerance = tolerance_in(dtype);
        // A GPU in software compiles each variant of attention for seconds. A packed case runs all the lines of the
        // other kinds, and adding to its gradient is another operation's work.
        if (dtype == DType::f16 && device().info().is_slow && test.name.starts_with("attention_")) {
          if (test.name.starts_with("attention_packed")) compare(test, dtype, tolerance, false);
        } else {
          compare(test, dtype, tolerance);
        }
      }
    }
  }

  void check_stacked(const Cases& cases) {
    if (!device().info().stacks_matmuls) GTEST_SKIP() << "this device does not stack matmuls";
    check(cases);
  }

  /// For long cases: in the fastest precision and, unless the device is an emulation, in any other of 16 bits.
  void check_briefly(const Cases& cases) {
    const DeviceInfo& info = device().info();
    for (const DType dtype : info.precisions) {
      if (dtype != info.precisions.front() && (dtype == DType::f32 || info.is_slow)) continue;
      for (const Case& test : cases) compare(test, dtype, tolerance_in(dtype), false);
    }
  }

  /// A GPU in software compiles for seconds, and decodes blocks in one place for all its kernels.
  std::span<const DType> block_types() {
    static constexpr std::array kFew{DType::q6_k};
    return device().info().is_slow ? kFew : std::span<const DType>(kBlockTypes);
  }

  void check_in(DType dtype, const Cases& cases, double least_tolerance = 0) {
    for (const Case& test : cases) compare(test, dtype, std::max(tolerance_in(dtype), least_tolerance), false);
  }

  /// In software, the portable target has f32 and the other takes f16.
  void check_blocks(const Cases& cases, double least_tolerance = 0) {
    const DeviceInfo& info = device().info();
    for (const DType dtype : info.precisions) {
      if (!info.is_slow || dtype == info.precisions.back()) check_in(dtype, cases, least_tolerance);
    }
  }

  void compare(const Case& test, DType dtype, double tolerance) {
    for (const bool accumulate : {false, true}) compare(test, dtype, tolerance, accumulate);
  }

 private:
  [[nodiscard]] static bool uses_vendor_attention(DType dtype) {
    return GetParam().device == "cuda" && !GetParam().options.portable && dtype != DType::f32;
  }

  void compare(const Case& test, DType dtype, double tolerance, bool accumulate) {
    Trial trial(test, {dtype, dtype, accumulate});
    if (accumulate && !trial.graph().outputs.contains("y")) return;
    const Results expected = Trial(test, {DType::f64, dtype, accumulate}).run(*reference_, false);
    for (const bool fuse : {true, false}) {
      SCOPED_TRACE(test.name + ' ' + std::string(format_as(dtype)) + (fuse ? " fused" : "") +
                   (accumulate ? " added" : ""));
      Results actual;
      ASSERT_NO_THROW(actual = trial.run(device(), fuse));
      for (const auto& [name, values] : expected) {
        const auto output = trial.graph().outputs.find(name);
        const bool is_exact =
            output != trial.graph().outputs.end() && !is_float(trial.graph().values[output->second].type.dtype);
        EXPECT_LE(relative_error(actual.at(name), values), is_exact ? 0 : tolerance) << name;
      }
    }
  }

  std::unique_ptr<Device> reference_ = open_device("reference");
};

TEST_P(Parity, Rows) { check(row_cases()); }
TEST_P(Parity, Primitives) { check(primitive_cases()); }
TEST_P(Parity, Activations) { check(activation_cases()); }
TEST_P(Parity, Conversions) { check(conversion_cases()); }
TEST_P(Parity, Matmul) { check(matmul_cases()); }
TEST_P(Parity, Embedding) { check(embedding_cases()); }
TEST_P(Parity, Attention) { check(attention_cases()); }
TEST_P(Parity, DocumentAttention) { check_briefly(document_attention_cases()); }
TEST_P(Parity, CachedAttention) { check(cached_attention_cases()); }
TEST_P(Parity, Convolution) { check(convolution_cases()); }
TEST_P(Parity, DeltaRule) { check(delta_rule_cases()); }
TEST_P(Parity, CachedDeltaRule) { check(cached_delta_rule_cases()); }
TEST_P(Parity, LargeDeltaRule) { check_briefly(large_delta_rule_cases()); }
TEST_P(Parity, Loss) { check(loss_cases()); }
TEST_P(Parity, Clip) { check(clip_cases()); }
TEST_P(Parity, Optimizer) { check(optimizer_cases()); }
TEST_P(Parity, Neurons) { check(neuron_cases()); }
TEST_P(Parity, Projections) { check(projection_cases()); }
TEST_P(Parity, Codes) { check(code_cases()); }
TEST_P(Parity, ScaledCodes) { check(scaled_code_cases()); }
TEST_P(Parity, Gemv) { check(gemv_cases()); }
TEST_P(Parity, Sample) { check(sample_cases()); }
TEST_P(Parity, Routes) { check(route_cases()); }
TEST_P(Parity, ExpertMatmuls) { check(expert_matmul_cases()); }
TEST_P(Parity, ExpertLayers) { check(expert_layer_cases()); }
TEST_P(Parity, Blocks) { check_blocks(block_cases()); }
TEST_P(Parity, BlockMatmuls) { check_blocks(block_matmul_cases(block_types())); }
// Rounding to 8 bits moves normal inputs by 0.7%, and the products of a gate by twice that.
TEST_P(Parity, FusedBlockMatmuls) { check_blocks(fused_block_cases(block_types()), 2e-2); }
TEST_P(Parity, StackedSwiGlu) { check_stacked(swiglu_cases()); }
TEST_P(Parity, StackedQkRotary) { check_stacked(qk_rotary_cases()); }
TEST_P(Parity, StackedLora) { check_stacked(lora_cases()); }
TEST_P(Parity, GatedNorm) { check_stacked(gated_norm_cases()); }
TEST_P(Parity, StackedMlps) { check_stacked(stacked_mlp_cases()); }

TEST_P(Parity, LargeBlockMatmul) {
  if (GetParam().device != "cuda" || GetParam().options.portable)
    GTEST_SKIP() << "only CUDA dequantizes slabs this large";
  check_in(DType::bf16, large_block_cases());
}

TEST_P(Parity, FrozenFp8) {
  if (!device().info().has_fp8) GTEST_SKIP() << "this device has no fp8";
  for (const Case& test : frozen_fp8_cases()) compare(test, DType::bf16, 3e-3);
}

TEST_P(Parity, Fp8) {
  if (!device().info().has_fp8) GTEST_SKIP() << "this device has no fp8";
  // What is left is one rounding to bf16.
  for (const Case& test : fp8_matmul_cases()) compare(test, DType::bf16, 3e-3);
  for (const Case& test : fp8_block_cases()) compare(test, DType::bf16, 1.5 * cost_of_bf16(test));
}

/// Blocks that are over long before their inputs have been copied.
Case blocks_case(int64_t rows) {
  return {"blocks", [=](Trial& t) {
            Value x = checkpoint(t.computed({rows, 1024}));
            for (int block = 0; block < 6; ++block) x = checkpoint(x + gelu(x * 0.5F));
            return x;
          }};
}

constexpr PlanOptions kOffloading{.checkpointing = {GradientCheckpointing::kAllBlocks, true}};

void expect_offloading_to_keep_every_bit(Device& device, int64_t rows) {
  Trial trial(blocks_case(rows), {DType::f32, DType::f32});
  EXPECT_TRUE(trial.run(device, true, kOffloading) == trial.run(device, true));
}

TEST_P(Parity, Offloading) {
  if (device().info().rates.offload_bytes_per_second == 0) GTEST_SKIP() << "this device does not offload";
  for (const int64_t rows : {3, 4099}) expect_offloading_to_keep_every_bit(device(), rows);
}

TEST(Offloading, KeepsEveryBitWhenCopiesComeLate) { expect_offloading_to_keep_every_bit(*open_device("reference"), 3); }

WHELP_RUN_ON_EVERY_TARGET(Parity);

/// Two stored values in buckets of their own, of which the first is read again after the second is computed.
Case reduction_case() {
  return {"reductions", [](Trial& trial) {
            const TensorType type{DType::f32, {3}};
            const Value x = trial.input(type, {1, 2, 3});
            const std::array stored{x + x, x * x};
            for (const Value value : stored) x.graph().store(trial.variable(type, {0, 0, 0}), value);
            trial.observe(stored[0] + x);
            add_reductions(stored, 1);
            return Value{};
          }};
}

void expect_sums_over(Device& device, int ranks) {
  device.link(0, ranks, [](std::span<std::byte>) {});
  const Results results = Trial(reduction_case(), {}).run(device, true);
  const double n = ranks;
  EXPECT_EQ(results.at("t2"), std::vector({2 * n, 4 * n, 6 * n}));
  EXPECT_EQ(results.at("t3"), std::vector({n, 4 * n, 9 * n}));
  EXPECT_EQ(results.at("observed0"), std::vector({3.0, 6.0, 9.0}));
}

TEST(Reductions, SumOverMirroredRanks) { expect_sums_over(*open_device("reference"), 3); }

TEST(Reductions, RunWithOneRankOnCuda) {
  const auto device = Target{"cuda", "cuda", {}}.open();
  if (!device) GTEST_SKIP() << "this machine has no cuda device";
  expect_sums_over(*device, 1);
}

TEST(Cases, CoverEveryOperation) {
  std::set<size_t> seen;
  Cases cases = all_cases();
  std::ranges::move(fp8_block_cases(), std::back_inserter(cases));
  std::ranges::move(frozen_fp8_cases(), std::back_inserter(cases));
  cases.push_back(reduction_case());
  const Plan offloading(*open_device("reference"), Trial(blocks_case(1), {}).graph(), kOffloading);
  for (const Node& node : offloading.graph.nodes) seen.insert(node.op.index());
  for (const Case& test : cases) {
    Graph graph = Trial(test, {DType::bf16, DType::bf16}).graph();
    for (const Node& node : graph.nodes) seen.insert(node.op.index());
    fuse(graph, all_fusions());
    for (const Node& node : graph.nodes) seen.insert(node.op.index());
  }
  EXPECT_EQ(seen.size(), Operation::kKinds);
}

}  // namespace
}  // namespace whelp::testing
