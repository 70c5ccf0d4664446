#include "backends/webgpu/gemm/tuning.h"

#include <algorithm>

#include "backends/webgpu/runtime/lowering.h"
#include "backends/webgpu/runtime/program.h"
#include "core/error.h"

namespace whelp::webgpu {
namespace {

constexpr std::array<Tile, 4> kTiles{{default_tile(), {128, 128, 8, 8}, {64, 64, 8, 4}, {64, 64, 4, 4}}};

/// A layer's matmul and its weight's gradient, which favour different tiles.
class Layer {
 public:
  Layer(Gpu& gpu, int64_t tokens)
      : gpu_(gpu),
        x_(matrix(tokens, tokens / 16)),
        weight_(matrix(tokens / 16, tokens / 4)),
        y_(matrix(tokens, tokens / 4)) {
    scratch_ = matrix(1, lowered(default_tile()).scratch_bytes / kFloatBytes + 1).address();
  }

  [[nodiscard]] std::unique_ptr<Program> program(Tile tile, int repeats) const {
    const std::vector<Kernel> once = lowered(tile).kernels;
    std::vector<Kernel> kernels;
    for (int i = 0; i < repeats; ++i) kernels.insert(kernels.end(), once.begin(), once.end());
    return std::make_unique<WebGpuProgram>(gpu_, std::vector<std::vector<Kernel>>{kernels});
  }

 private:
  Operand matrix(int64_t rows, int64_t columns) {
    const TensorType type{DType::f32, {rows, columns}};
    const Address address{buffers_.emplace_back(gpu_.create_buffer(type.bytes())).get(), 0};
    // Small enough that repeating the pair stays finite.
    WebGpuProgram(gpu_, {{fill({address, type.bytes()}, std::bit_cast<uint32_t>(4e-4F))}}).run();
    return {{type, type.bytes(), {address}}, true};
  }

  [[nodiscard]] Lowering lowered(Tile tile) const {
    Lowering out{gpu_.limits(), [=] { return tile; }, scratch_};
    lower(out, op::Matmul{}, {.inputs = {x_, weight_, {}}, .outputs = {y_}});
    lower(out, op::Matmul{.transpose_a = true}, {.inputs = {x_, y_, {}}, .outputs = {weight_}});
    return out;
  }

  Gpu& gpu_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  Operand x_, weight_, y_;
  Address scratch_;
};

/// The tiles take turns, and only once all are compiled: a GPU that has waited for a compiler runs slowly at first.
size_t race(Gpu& gpu) {
  constexpr double kSecondsPerTurn = 0.015;
  constexpr int kRounds = 3;
  const auto seconds_for = [&](int64_t tokens) {
    const Layer layer(gpu, tokens);
    const auto program = layer.program(default_tile(), 1);
    return std::min(program->profile().front(), program->profile().front());
  };
  // Large enough to fill a fast GPU, and small enough not to keep a slow one busy.
  int64_t tokens = 2048;
  double seconds = seconds_for(tokens);
  while (tokens < 8192 && seconds < kSecondsPerTurn) seconds = seconds_for(tokens *= 2);

  const Layer layer(gpu, tokens);
  const int repeats = static_cast<int>(std::clamp(kSecondsPerTurn / seconds, 1.0, 16.0));
  std::array<std::unique_ptr<Program>, kTiles.size()> programs;
  std::ranges::transform(kTiles, programs.begin(), [&](Tile tile) { return layer.program(tile, repeats); });
  std::array<double, kTiles.size()> best{};
  best.fill(std::numeric_limits<double>::infinity());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < kTiles.size(); ++i) best[i] = std::min(best[i], programs[i]->profile().front());
  }
  return std::ranges::min_element(best) - best.begin();
}

}  // namespace

Tile fastest_tile(Gpu& gpu, Tuning& tuning) {
  std::array<std::string, kTiles.size()> names;
  std::ranges::transform(kTiles, names.begin(), [](Tile tile) {
    return fmt::format("{}x{} in {}x{}", tile.rows, tile.columns, tile.own_rows, tile.own_columns);
  });
  const Adapter& adapter = gpu.adapter();
  const std::string problem = fmt::format("{}, {} {}, matmul tile", adapter.name, adapter.api, adapter.driver);
  return kTiles[tuning.pick(problem, names, [&] { return race(gpu); })];
}

}  // namespace whelp::webgpu
