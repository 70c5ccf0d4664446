#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/dtype.h"
#include "core/small_floats.h"
#include "quant/levels.h"

// The three steps from floats to GGUF's blocks: choose a block's scales, round its weights with them, and pack both.
// They take the types of the mixes: q4_0, q5_0, q5_1, q8_0, q4_k, q5_k, q6_k and tq2_0. An adapter is right only for
// the blocks that it was trained on, so the result is the same on every chip, and must stay so in every release.

namespace whelp {

/// All of a block but its codes. A group's step and offset are multiples of the block's two units.
struct BlockScales {
  F16 step_unit, offset_unit;
  std::array<int8_t, 16> steps, offsets;
};

/// For each block of these finite weights, searches for the scales with the least squared error. `importance` weighs
/// the errors; it is empty, or whole blocks that repeat along the weights. Fewer than 16 groups take as long as 16.
std::vector<BlockScales> choose_scales(DType type, std::span<const float> weights,
                                       std::span<const float> importance = {});

/// Of the group that holds this weight of the block.
Levels levels_of(DType type, const BlockScales& scales, int weight);

/// Writes size_of(type) bytes, from a block's codes as Levels gives them.
void pack_block(DType type, const BlockScales& scales, std::span<const int8_t> codes, std::byte* block);

}  // namespace whelp
