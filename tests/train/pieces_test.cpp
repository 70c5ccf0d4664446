#include <gtest/gtest.h>

#include <array>
#include <bit>

#include "core/sampling.h"
#include "graph/neuron_functions.h"
#include "graph/passes/autodiff.h"
#include "infer/decoding_graph.h"
#include "support/devices.h"
#include "support/forwarding_device.h"
#include "train/trainee.h"

// WebGPU takes large tensors in pieces, and must still train and decode as the CPU does.

namespace whelp::testing {
namespace {

Batch random_batch(const PassShape& shape, int64_t vocabulary, uint64_t seed) {
  Random random(seed);
  Batch batch = Batch::blank(shape.sequences, shape.length);
  for (auto* ids : {&batch.tokens, &batch.targets}) {
    std::ranges::generate(*ids, [&] { return static_cast<int32_t>(random.below(vocabulary)); });
  }
  return batch;
}

void expect_steps_like_the_cpus(Device& device, const Gpt2Config& sizes, const StepConfig& config) {
  const auto cpu = open_device("cpu");
  Trainee expected(*cpu, config, sizes);
  Trainee actual(device, config, sizes);
  EXPECT_GT(actual.runtime().variables().at({Role::weight, "transformer.wte.weight"}).pieces.size(), 1U);
  for (int step = 0; step < 2; ++step) {
    const PassShape whole{config.micro_batch.sequences * config.micro_batches, sizes.context};
    const Batch batch = random_batch(whole, sizes.vocabulary, step);
    const StepFigures wanted = expected.step(batch);
    const StepFigures figures = actual.step(batch);
    EXPECT_NEAR(figures.loss, wanted.loss, 1e-5 * wanted.loss);
    EXPECT_NEAR(figures.gradient_norm, wanted.gradient_norm, 1e-4 * wanted.gradient_norm);
    EXPECT_LE(relative_error(actual.all(Role::gradient), expected.all(Role::gradient)), 1e-4);
  }
  EXPECT_LE(relative_error(actual.all(Role::weight), expected.all(Role::weight)), 1e-4);
}

/// As far as rounding to f16 allows.
void expect_f16_steps_like_f32(Device& device, const Gpt2Config& sizes, StepConfig config, int steps) {
  const auto cpu = open_device("cpu");
  Trainee expected(*cpu, config, sizes);
  config.micro_batch.precision = DType::f16;
  config.settings.loss_scale = 1024;
  Trainee actual(device, config, sizes);
  for (int step = 0; step < steps; ++step) {
    const PassShape whole{config.micro_batch.sequences * config.micro_batches, sizes.context};
    const Batch batch = random_batch(whole, sizes.vocabulary, step % 2);
    const StepFigures wanted = expected.step(batch);
    const StepFigures figures = actual.step(batch);
    EXPECT_NEAR(figures.loss, wanted.loss, 1e-3 * wanted.loss) << step;
    EXPECT_NEAR(figures.gradient_norm, wanted.gradient_norm, 1e-2 * wanted.gradient_norm) << step;
    if (step > 0) continue;
    std::vector<double> gradients = actual.all(Role::gradient);
    for (double& gradient : gradients) gradient /= figures.loss_scale;
    EXPECT_LE(relative_error(gradients, expected.all(Role::gradient)), 2e-3);
  }
}

class SmallBindings : public ::testing::Test {
 protected:
  SmallBindings() {
    device_.claimed.max_tensor_bytes = 160 << 10;
    device_.claimed.max_buffer_bytes = 320 << 10;
  }
  Device& device() { return device_; }

 private:
  std::unique_ptr<Device> gpu_ = open_device("webgpu", {.deterministic = true, .portable = true});
  ForwardingDevice device_{*gpu_};
};

TEST_F(SmallBindings, EveryKindOfTensorIsCut) {
  const Gpt2Config sizes{.vocabulary = 500, .context = 32, .layers = 1, .heads = 4, .width = 128, .dropout = 0.1F};
  expect_steps_like_the_cpus(device(), sizes, {.micro_batch = {11, 32}});
  expect_steps_like_the_cpus(
      device(), sizes,
      {.micro_batch = {11, 32}, .micro_batches = 2, .checkpointing = {GradientCheckpointing::kAllBlocks}});
}

TEST_F(SmallBindings, ASequenceThatWouldBeCutIsRefusedWhilePlanning) {
  const Gpt2 model({.vocabulary = 50, .context = 35, .layers = 1, .heads = 4, .width = 128});
  EXPECT_THROW(plan_step(device(), model, {.micro_batch = {4, 35}}), InputError);
  EXPECT_NO_THROW(plan_step(device(), model, {.micro_batch = {3, 35}}));
}

TEST_F(SmallBindings, EveryOptimizerTakesPieces) {
  const Gpt2Config sizes{.vocabulary = 500, .context = 32, .layers = 1, .heads = 4, .width = 128, .dropout = 0.1F};
  for (const UpdateRule& rule : std::vector<UpdateRule>{SgdRule{0.9}, AdagradRule{1e-4}, LambRule{}, MuonRule{}}) {
    SCOPED_TRACE(rule.index());
    expect_steps_like_the_cpus(device(), sizes, {.micro_batch = {2, 32}, .rule = rule});
  }
}

/// Its matrices are cut within a head, as are states, and a neuron tensor after every 64 tokens.
constexpr BdhConfig kBdh{
    .vocabulary = 50, .context = 32, .layers = 2, .heads = 3, .width = 96, .neurons = 160, .dropout = 0.1F};

BdhConfig ternary(BdhConfig sizes) {
  sizes.encoder = sizes.encoder_v = {WeightFormat::ternary};
  sizes.decoder = {WeightFormat::ternary, {255, true}};
  return sizes;
}

/// The second step goes on with the text of the first, for all sequences but one. The oracle computes in f32.
void expect_bdh_steps_like(Device& oracle, Device& device, const BdhConfig& sizes, StepConfig config,
                           double loss_tolerance, double gradient_tolerance) {
  config.rule = AdagradRule{1};  // it barely moves the weights, where Adam would turn rounding into whole steps
  config.settings.loss_scale = 1024;
  Trainee actual(device, config, sizes);
  config.micro_batch.precision = DType::f32;
  Trainee expected(oracle, config, sizes);
  for (int step = 0; step < 2; ++step) {
    Batch batch = random_batch(config.micro_batch, sizes.vocabulary, step);
    for (int32_t& position : std::span(batch.positions).subspan(sizes.context)) {
      position += step * static_cast<int32_t>(sizes.context);
    }
    const StepFigures wanted = expected.step(batch);
    const StepFigures figures = actual.step(batch);
    EXPECT_NEAR(figures.loss, wanted.loss, loss_tolerance * wanted.loss) << step;
    std::vector<double> gradients = actual.all(Role::gradient);
    for (double& gradient : gradients) gradient /= std::max(figures.loss_scale, 1.0F);
    EXPECT_LE(relative_error(gradients, expected.all(Role::gradient)), gradient_tolerance) << step;
  }
}

TEST_F(SmallBindings, BdhIsCut) {
  const auto reference = open_device("reference");
  expect_bdh_steps_like(*reference, device(), kBdh, {.micro_batch = {5, 32}}, 1e-5, 1e-4);
  expect_bdh_steps_like(*reference, device(), kBdh,
                        {.micro_batch = {.sequences = 5, .length = 32, .state = StateForm::f32},
                         .checkpointing = {GradientCheckpointing::kAllBlocks}},
                        1e-5, 1e-4);
}

/// Rounding flips some codes.
TEST_F(SmallBindings, BdhInLowBitsIsCut) {
  const auto reference = open_device("reference");
  expect_bdh_steps_like(*reference, device(), ternary(kBdh),
                        {.micro_batch = {.sequences = 5, .length = 32, .state = StateForm::int8}}, 1e-3, 5e-2);
}

class WebGpuInF16 : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu_->info().precisions.back() != DType::f16) GTEST_SKIP() << "this adapter has no f16";
  }
  Device& device() { return *gpu_; }

 private:
  std::unique_ptr<Device> gpu_ = open_device("webgpu", {.deterministic = true});
};

TEST_F(WebGpuInF16, TwentyStepsFollowF32) {
  const Gpt2Config sizes{.vocabulary = 50, .context = 32, .layers = 2, .heads = 2, .width = 32, .dropout = 0.1F};
  expect_f16_steps_like_f32(device(), sizes, {.micro_batch = {4, 32}}, 20);
}

/// qkv is cut after 192 rows, and as many rows of an odd width end where no binding can start.
TEST_F(WebGpuInF16, TensorsOfAnOddWidthAreCut) {
  ForwardingDevice small(device());
  small.claimed.max_tensor_bytes = 88 << 10;
  small.claimed.max_buffer_bytes = 176 << 10;
  const Gpt2Config sizes{.vocabulary = 600, .context = 32, .layers = 1, .heads = 3, .width = 75, .dropout = 0.1F};
  expect_f16_steps_like_f32(small, sizes, {.micro_batch = {19, 32}, .micro_batches = 2}, 2);
}

TEST_F(WebGpuInF16, BdhIsCut) {
  ForwardingDevice small(device());
  small.claimed.max_tensor_bytes = 128 << 10;
  expect_bdh_steps_like(*open_device("reference"), small, kBdh, {.micro_batch = {5, 32, DType::f16}}, 1e-3, 5e-2);
}

/// A graph whose variables hold seeded numbers.
class SeededGraph {
 public:
  explicit SeededGraph(DType dtype) : dtype_(dtype) {}

  Value given(const TensorType& type, const std::vector<double>& values) {
    return variable(HostTensor::from(type, values));
  }
  Value drawn(const Shape& shape, float mean = 0, float deviation = 1) {
    return normal({dtype_, shape}, mean, deviation);
  }
  Value wide_vector(int64_t size, float mean, float deviation) { return normal({DType::f32, {size}}, mean, deviation); }
  Value codes(const Shape& shape) { return normal({DType::i8, shape}, 0, 16); }
  void observe(Value value) { graph_.output(std::to_string(graph_.outputs.size()), value); }

  /// After a second run, which sees what the first has stored.
  void expect_like_the_reference(Device& device) {
    const auto expected = run(*open_device("reference"));
    for (const auto& [name, values] : run(device)) {
      EXPECT_LE(relative_error(values, expected.at(name)), dtype_ == DType::f32 ? 2e-5 : 2e-3) << name;
    }
  }

 private:
  Value variable(HostTensor tensor) {
    const VariableName name{Role::weight, std::to_string(data_.size())};
    return graph_.variable(name, data_.emplace(name, std::move(tensor)).first->second.type);
  }

  Value normal(const TensorType& type, float mean, float deviation) {
    HostTensor tensor = HostTensor::zeros({DType::f32, type.shape});
    Random(data_.size()).fill_normal(tensor.as<float>(), mean, deviation);
    return variable(tensor.to(type.dtype));
  }

  std::map<std::string, std::vector<double>> run(Device& device) {
    Runtime runtime(device);
    Executable executable = runtime.load(Plan(device, graph_));
    for (const auto& [name, tensor] : data_) runtime.write(name, tensor);
    executable.run();
    executable.run();
    std::map<std::string, std::vector<double>> results;
    for (const auto& [name, id] : graph_.outputs) results[name] = executable.read(name).wait().values();
    return results;
  }

  DType dtype_;
  Graph graph_;
  std::map<VariableName, HostTensor> data_;
};

/// The head of a decoding step, from floats and from codes, and that of a prompt.
void expect_heads_like_the_reference(Device& device, DType dtype, int64_t rows, int64_t width, int64_t entries) {
  SeededGraph d(dtype);
  const Value x = d.drawn({rows, width}, 1);
  const Value normed = layer_norm(x, d.wide_vector(width, 1, 0.3F), d.wide_vector(width, 0, 0.3F));
  const Codes table{d.codes({entries, width}), d.wide_vector(entries, 0.02F, 0.004F)};
  d.observe(gemv(normed, d.drawn({entries, width}), {.upcast = true}));
  d.observe(gemv(normed, table.codes, {.scales = table.scales, .upcast = true}));
  d.observe(matmul(x, dequantize(table, 0, dtype, width), {.transpose_b = true, .upcast = true}));
  d.expect_like_the_reference(device);
}

TEST_F(SmallBindings, HeadsAreCut) {
  expect_heads_like_the_reference(device(), DType::f32, 1, 520, 640);
  expect_heads_like_the_reference(device(), DType::f32, 70, 520, 601);
}

TEST_F(WebGpuInF16, HeadsAreCut) {
  ForwardingDevice small(device());
  small.claimed.max_tensor_bytes = 160 << 10;
  expect_heads_like_the_reference(small, DType::f16, 6, 520, 640);
}

TEST_F(SmallBindings, FusedThinProductsAreCut) {
  constexpr int64_t kWidth = 420;
  SeededGraph d(DType::f32);
  const Value x = d.drawn({5, kWidth});
  const auto product = [&](Value input) {
    return gemv(input, d.codes({kWidth, kWidth}),
                {.scales = d.wide_vector(kWidth, 0.003F, 0.001F), .bias = d.drawn({kWidth})});
  };
  const Value hidden = gelu(product(x));
  const Value normed = layer_norm(hidden, d.wide_vector(kWidth, 1, 0.3F), d.wide_vector(kWidth, 0, 0.3F));
  const Value sum = hidden + product(normed);
  d.observe(silu_gate(x, product(sum)));
  d.expect_like_the_reference(device());
}

/// Its tensors have rows of different lengths, so each is cut at other rows. Even a number for each short row is cut.
void expect_formulas_like_the_reference(Device& gpu, DType dtype, int64_t width) {
  constexpr int64_t kRows = 700;
  ForwardingDevice small(gpu);
  small.claimed.max_tensor_bytes = 32 << 10;
  SeededGraph d(dtype);
  const std::array sources{d.drawn({kRows, 3 * width}), d.drawn({kRows, 1}), d.wide_vector(width, 1, 0.3F),
                           d.wide_vector(1, 2, 0.1F)};
  const auto [x, column, row, scalar] = sources;
  const Value gated = silu_gate(slice(x, 0, width), slice(x, 2 * width, width)) * row + column;
  const Value triples = reshape(tanh(x), {kRows * width, 3});
  const Value centered = reshape(triples - row_mean(triples), x.type().shape);
  const Value y = concat(std::array{gated * scalar, slice(centered, width, width), slice(x, 4, 4) - row_max(x)});
  d.observe(y);
  for (const Value gradient : differentiate(y, d.drawn(y.type().shape, 1), sources)) d.observe(gradient);
  d.expect_like_the_reference(small);
}

TEST_F(SmallBindings, FormulasAreCut) {
  expect_formulas_like_the_reference(device(), DType::f32, 24);
  expect_formulas_like_the_reference(device(), DType::f32, 25);
}

TEST_F(WebGpuInF16, FormulasAreCut) {
  expect_formulas_like_the_reference(device(), DType::f16, 28);
  expect_formulas_like_the_reference(device(), DType::f16, 25);
}

/// A piece holds 5 blocks, so the long sequences have blocks in all three.
TEST_F(SmallBindings, ASequencesBlocksLieInSeveralPieces) {
  const std::vector<double> tables{7, 1, 12, 0, -1, -1, 13, 5, 2, 4, 10, 9, -1, -1, -1};
  for (const auto& [length, window] : {std::pair{1, 1000}, {3, 1000}, {3, 40}}) {
    SeededGraph d(DType::f32);
    std::vector<double> positions;
    for (const int start : {127, 0, 180, 150, 4}) {
      for (int i = 0; i < length; ++i) positions.push_back(start + i);
    }
    const Value pool = d.drawn({int64_t{14} * op::CachedAttention::kBlockTokens, 128});
    const auto attend = [&, window = window] {
      const Value qkv = d.drawn({std::ssize(positions), 256});
      d.observe(cached_attention({4, 2, window}, qkv, d.given({DType::i32, {qkv.rows()}}, positions),
                                 d.given({DType::i32, {5, 3}}, tables), pool));
    };
    attend();
    for (double& position : positions) position += length;
    attend();
    d.expect_like_the_reference(device());
  }
}

TEST_F(SmallBindings, LogitsToDrawFromAreCut) {
  constexpr int64_t kRows = 70;
  SeededGraph d(DType::f32);
  std::vector<double> settings;
  for (uint32_t row = 0; row < kRows; ++row) {
    const Sampling sampling{1.5F, static_cast<int32_t>(row * 8), 0.9F, 0, 1.3F, row};
    const auto words = std::bit_cast<std::array<int32_t, kSamplingWords>>(sampling);
    settings.insert(settings.end(), words.begin(), words.end());
  }
  d.observe(sample(d.drawn({kRows, 608}), d.given({DType::i32, {kRows, kSamplingWords}}, settings),
                   d.given({DType::i32, {kRows}}, std::vector<double>(kRows)),
                   d.given({DType::i32, {kRows, 19}}, std::vector<double>(kRows * 19)), 600));
  ForwardingDevice roomy(device());
  roomy.claimed.max_buffer_bytes = 2 << 20;  // for the scratch
  d.expect_like_the_reference(roomy);
}

constexpr const char* kTooSlow = "it takes minutes on a GPU in software: set WHELP_TEST_HUGE=1";

bool is_too_slow(const Device& gpu) {
  return gpu.info().is_slow && std::getenv("WHELP_TEST_HUGE") == nullptr;  // NOLINT(concurrency-mt-unsafe)
}

TEST(DefaultLimits, EveryPassOfBdh25mCanBePlanned) {
  const auto gpu = open_device("webgpu", {.portable = true});
  for (const BdhConfig& sizes : {BdhConfig{}, ternary({})}) {
    const Bdh model(sizes);
    for (const StateForm state : {StateForm::none, StateForm::f32, StateForm::int8}) {
      const PassShape batch{.sequences = 32, .length = 512, .state = state};
      EXPECT_NO_THROW(plan_step(*gpu, model, {.micro_batch = batch}));
      EXPECT_NO_THROW(Plan(*gpu, evaluation_graph(model, batch, WeightForm::trained)));
      if (state == StateForm::none) continue;
      const Decoding step{.kind = Decoding::Kind::step, .classes = sizes.vocabulary, .sparse = true};
      EXPECT_NO_THROW(Plan(*gpu, decoding_graph(model, {.sequences = 32, .state = state}, step)));
    }
  }
  EXPECT_THROW(plan_step(*gpu, Bdh({.context = 4096}), {.micro_batch = {1, 4096}}), InputError);
}

TEST(DefaultLimits, Bdh25msLayerTrains) {
  const auto gpu = open_device("webgpu", {.deterministic = true, .portable = true});
  if (is_too_slow(*gpu)) GTEST_SKIP() << kTooSlow;
  const auto cpu = open_device("cpu");
  const StepConfig config{.micro_batch = {.sequences = 5, .length = 512, .state = StateForm::f32}};
  expect_bdh_steps_like(*cpu, *gpu, {.layers = 1}, config, 1e-5, 1e-3);
  expect_bdh_steps_like(*cpu, *gpu, ternary({.layers = 1}), config, 1e-3, 5e-2);
}

TEST(DefaultLimits, Gpt2sEmbeddingTrains) {
  const auto gpu = open_device("webgpu", {.deterministic = true, .portable = true});
  if (is_too_slow(*gpu)) GTEST_SKIP() << kTooSlow;
  EXPECT_EQ(gpu->info().max_tensor_bytes, 128 << 20);
  expect_steps_like_the_cpus(*gpu, {.layers = 1}, {.micro_batch = {1, 1024}});
}

TEST(DefaultLimits, Gpt2sHeadDecodes) {
  const auto gpu = open_device("webgpu", {.deterministic = true, .portable = true});
  if (is_too_slow(*gpu)) GTEST_SKIP() << kTooSlow;
  expect_heads_like_the_reference(*gpu, DType::f32, 2, 768, 50304);
}

}  // namespace
}  // namespace whelp::testing
