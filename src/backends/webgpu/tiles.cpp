#include "backends/webgpu/tiles.h"

#include <algorithm>

#include "backends/webgpu/lowering.h"
#include "backends/webgpu/program.h"
#include "core/error.h"

namespace whelp::webgpu {
namespace {

constexpr std::array<Tile, 4> kTiles{{default_tile(), {128, 128, 8, 8}, {64, 64, 8, 4}, {64, 64, 4, 4}}};

/// The best of three runs of a layer's product and of its weight's gradient, which favour different tiles.
double seconds_with(Gpu& gpu, Tile tile, int64_t tokens) {
  const int64_t width = tokens / 16;
  std::vector<std::unique_ptr<Buffer>> buffers;
  std::vector<Kernel> fills;
  const auto matrix = [&](int64_t rows, int64_t columns) {
    const TensorType type{DType::f32, {rows, columns}};
    const Address address{buffers.emplace_back(gpu.create_buffer(type.bytes())).get(), 0};
    fills.push_back(fill({address, type.bytes()}, std::bit_cast<uint32_t>(0.1F)));
    return Operand{{type, type.bytes(), {address}}, true};
  };
  const Operand x = matrix(tokens, width);
  const Operand weight = matrix(width, 4 * width);
  const Operand y = matrix(tokens, 4 * width);
  const auto lowered = [&](Address scratch) {
    Lowering out{gpu.limits(), [=] { return tile; }, scratch};
    lower(out, op::Matmul{}, {.inputs = {x, weight, {}}, .outputs = {y}});
    lower(out, op::Matmul{.transpose_a = true}, {.inputs = {x, y, {}}, .outputs = {weight}});
    return out;
  };
  const Operand scratch = matrix(1, lowered({}).scratch_bytes / kFloatBytes + 1);
  const std::vector<Kernel> products = lowered(scratch.address()).kernels;
  double best = std::numeric_limits<double>::infinity();
  WebGpuProgram program(gpu, {fills, products});
  for (int run = 0; run < 3; ++run) best = std::min(best, program.profile().back());
  return best;
}

size_t race(Gpu& gpu) {
  // Large enough to fill the GPU, and small enough not to keep a slow one busy.
  constexpr double kLongEnough = 0.01;
  int64_t tokens = 2048;
  while (tokens < 8192 && seconds_with(gpu, kTiles.front(), tokens) < kLongEnough) tokens *= 2;
  std::array<double, kTiles.size()> seconds{};
  std::ranges::transform(kTiles, seconds.begin(), [&](Tile tile) { return seconds_with(gpu, tile, tokens); });
  return std::ranges::min_element(seconds) - seconds.begin();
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
