#pragma once

namespace whelp::webgpu {

/// How shaders/matmul.wgsl cuts a matmul. Every tile adds in the same order, so the choice changes only the speed.
struct Tile {
  /// Of a workgroup.
  int rows;
  int columns;
  /// Of an invocation, in multiples of 4.
  int own_rows;
  int own_columns;
};

/// For matmuls too small to fill a GPU with larger ones.
constexpr Tile kSmallTile{32, 32, 4, 4};

/// A fair choice on most GPUs.
constexpr Tile default_tile() { return {64, 64, 8, 8}; }

}  // namespace whelp::webgpu
