#include <cstring>

#include "backends/cpu/runtime/kernels.h"

namespace whelp::cpu {
namespace {

using Axis = op::Rearrange::Axis;

/// The two inner axes are copied in tiles, so that a transposition uses all of each cache line that it reads.
constexpr int64_t kTileRows = 64;
constexpr int64_t kTileColumns = 256;

template <size_t kBytes>
void gather(const std::byte* source, int64_t stride, std::byte* target, int64_t count) {
  if (stride == 1) {
    std::memcpy(target, source, count * kBytes);
    return;
  }
  for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * kBytes, source + i * stride * kBytes, kBytes);
}

}  // namespace

Kernel prepare(const op::Cast&, const Instruction& plan, Machine machine) {
  constexpr int64_t kPiece = 1024;
  const auto widen = machine.simd->widen(plan.inputs[0].dtype);
  const auto narrow = machine.simd->narrow(plan.outputs[0].dtype);
  const Split split(machine.threads, plan.outputs[0].elements(), 1, kLineFloats);
  return {[=](const Instruction& call) {
    const Matrix x(call.inputs[0]);
    const Matrix y(call.outputs[0]);
    split.run([&](int, Range own) {
      std::array<float, kPiece> in_f32;
      own.for_each_piece(kPiece, [&](Range piece) {
        widen(x.element(piece.begin), in_f32.data(), piece.size());
        narrow(in_f32.data(), 1, y.element(piece.begin), piece.size());
      });
    });
  }};
}

Kernel prepare(const op::Rearrange& rearrange, const Instruction& plan, Machine machine) {
  std::array<Axis, 4> axes = rearrange.axes;
  std::ranges::stable_partition(axes, [](const Axis& axis) { return axis.size == 1; });
  const int64_t bytes = size_of(plan.inputs[0].dtype);
  const auto copy = bytes == 1 ? gather<1> : bytes == 2 ? gather<2> : bytes == 4 ? gather<4> : gather<8>;
  const int64_t bands = ceil_div(axes[2].size, kTileRows);
  const RowPieces tiles(machine.threads, axes[0].size * axes[1].size * bands, axes[3].size, kTileColumns,
                        std::min(axes[2].size, kTileRows));

  return {[=](const Instruction& call) {
    const Matrix x(call.inputs[0]);
    const Matrix y(call.outputs[0]);
    tiles.for_each([&](int, const Piece& tile) {
      const auto& [outer, middle, down, across] = axes;
      const int64_t plane = tile.row / bands;
      const int64_t i = plane / middle.size;
      const int64_t j = plane % middle.size;
      const int64_t top = tile.row % bands * kTileRows;
      const auto [begin, end] = tile.columns;
      for (int64_t r = top; r < std::min(top + kTileRows, down.size); ++r) {
        const bool is_taken = i < outer.taken && j < middle.taken && r < down.taken;
        const int64_t count = is_taken ? std::clamp(across.taken, begin, end) - begin : 0;
        const int64_t source = i * outer.stride + j * middle.stride + r * down.stride + begin * across.stride;
        std::byte* target = y.element((plane * down.size + r) * across.size + begin);
        if (count > 0) copy(x.element(source), across.stride, target, count);
        std::fill(target + count * bytes, target + (end - begin) * bytes, std::byte{0});
      }
    });
  }};
}

}  // namespace whelp::cpu
