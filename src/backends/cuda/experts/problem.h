#pragma once

#include <algorithm>

#include "backends/cuda/quant/blocks.h"
#include "backends/cuda/runtime/kernels.h"

// What the kernels of a mixture of experts are given; graph/ops/experts.h has the words.

namespace whelp::cuda {

struct Routes {
  explicit Routes(const Instruction& call)
      : offsets(pointer<int32_t>(call.inputs[op::Routes::kOffsets])),
        choices(pointer<int32_t>(call.inputs[op::Routes::kChoices])),
        slots(pointer<int32_t>(call.inputs[op::Routes::kSlots])),
        experts(static_cast<int>(call.inputs[op::Routes::kOffsets].elements() - 1)),
        slot_count(static_cast<int>(call.inputs[op::Routes::kSlots].elements())),
        top_k(static_cast<int>(call.inputs[op::Routes::kSlots].columns())) {}

  const int32_t* offsets;
  const int32_t* choices;
  const int32_t* slots;
  int experts, slot_count, top_k;
};

/// A matrix from which each slot reads a row: its own, or its token's.
struct SlotRows {
  SlotRows() = default;
  SlotRows(const Operand& matrix, const Routes& routes, bool of_tokens)
      : start(pointer(matrix)),
        choices(of_tokens ? routes.choices : nullptr),
        top_k(routes.top_k),
        columns(matrix ? static_cast<int>(matrix.columns()) : 0) {}

  [[nodiscard]] constexpr bool are_gathered() const { return choices != nullptr; }
  [[nodiscard]] constexpr int number(int slot) const {
    return are_gathered() ? static_cast<int>(static_cast<uint32_t>(choices[slot]) / top_k) : slot;
  }
  template <typename T>
  [[nodiscard]] constexpr const T* numbered(int number) const {
    return static_cast<const T*>(start) + int64_t{number} * columns;
  }
  template <typename T>
  [[nodiscard]] constexpr const T* of(int slot) const {
    return numbered<T>(number(slot));
  }

  void* start = nullptr;
  const int32_t* choices = nullptr;
  uint32_t top_k = 1;
  int columns = 0;
};

/// Neighbouring slots of one expert, which a block multiplies together.
struct alignas(16) SlotTile {
  static constexpr int kMostSlots = 128;

  int expert, first, end;
};

/// y [slots, n] = factor · (scales · the first product + LoRA's)
struct GroupedMatmul {
  struct Product {
    SlotRows x;
    void* matrices;
  };

  /// How many tiles there can be, however the tokens choose. In `tiles`, empty ones follow those that there are.
  [[nodiscard]] constexpr int most_tiles() const {
    return routes.slot_count / SlotTile::kMostSlots + std::min(routes.experts, routes.slot_count);
  }
  [[nodiscard]] constexpr bool has_lora() const { return lora.x.columns > 0; }
  [[nodiscard]] constexpr bool has_blocks() const { return is_blocks(blocks.type); }
  /// Whether all rows are whole vectors of 8 elements.
  [[nodiscard]] constexpr bool is_aligned() const { return n % 8 == 0 && first.x.columns % 8 == 0; }

  DType dtype;
  Routes routes;
  Product first, lora;
  /// If not null, the first matrices are codes.
  const float* scales;
  /// The first matrices again, if they are blocks.
  BlockMatrix blocks;
  bool transposed;
  float factor;
  int n;
  SlotTile* tiles = nullptr;
  void* y = nullptr;
  bool accumulate = false;
};

/// For each expert, result [dy.columns, x.columns] = factor · the sum over its slots of dyᵀ · x
struct GroupedOuterProducts {
  DType dtype;
  Routes routes;
  SlotRows dy, x;
  float factor;
  float* result;
  bool accumulate;
};

/// Fills in `tiles`, which all kernels but the GEMV need.
Launch cut_into_tiles(const GroupedMatmul& problem);

/// For few slots, aligned, and not transposed.
Launch grouped_gemv(const Context& context, const GroupedMatmul& problem);

/// For any type and size.
Launch grouped_matmul_on_cuda_cores(const GroupedMatmul& problem);
Launch outer_products_on_cuda_cores(const GroupedOuterProducts& problem);

/// Gives each token the sum of its slots' rows.
Launch sum_over_slots(const Context& context, const Routes& routes, const void* rows, const Operand& y);

/// Gives each choice the sum of its slot's column of f32 [parts, slots].
Launch sum_for_choices(const Routes& routes, const float* partial_sums, int parts, const Operand& sums);

/// For whole vectors of 8 elements.
Launch scale_into(const Operand& x, float factor, void* scaled);

}  // namespace whelp::cuda
