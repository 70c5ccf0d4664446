#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "graph/ops/traits.h"

// The small operations of which any activation or loss is a formula. A back end never sees the first three:
// graph/fusion/elementwise.h turns them into Elementwise, for which it generates a kernel.

namespace whelp {

/// A function of one to three numbers; graph/primitives.h has their names and meanings.
enum class Scalar : uint8_t {
  identity,
  stop_gradient,
  add,
  subtract,
  multiply,
  divide,
  pow,
  maximum,
  minimum,
  greater,
  where,
  abs,
  exp,
  log,
  sqrt,
  rsqrt,
  tanh,
  sigmoid,
  erf,
  sin,
  cos,
};

/// What one kernel computes, in f32, for each row and each of `columns` columns. Its values are numbered: the reads,
/// then the constants, then the steps.
struct Formula {
  /// Where a column of the formula is in an operand. An operand of one row or one column is broadcast.
  struct Window {
    int operand = 0;
    int64_t first_column = 0;

    bool operator==(const Window&) const = default;
  };
  /// It is neither the identity nor stop_gradient.
  struct Step {
    Scalar function{};
    /// Earlier values.
    std::vector<int> arguments;
  };
  struct Write : Window {
    int value = 0;
  };

  /// Of the tensors that it reads and writes: the storage buffers that WebGPU promises a shader.
  static constexpr int kMostOperands = 8;

  int64_t columns = 0;
  std::vector<Window> reads;
  std::vector<double> constants;
  std::vector<Step> steps;
  std::vector<Write> writes;

  [[nodiscard]] int first_constant() const { return static_cast<int>(reads.size()); }
  [[nodiscard]] int first_step() const { return static_cast<int>(reads.size() + constants.size()); }
  [[nodiscard]] int values() const { return first_step() + static_cast<int>(steps.size()); }
};

}  // namespace whelp

namespace whelp::op {

/// An input for each argument, of any float type → the function of each element
struct Primitive {
  static constexpr Traits kTraits{.name = "primitive"};
  Scalar function{};
  /// Each stands for its argument where that input is absent.
  std::array<double, 3> constants{};
  /// Of its input, for one part of a Split.
  int64_t first_column = 0;
};

/// x → its columns, as several tensors
struct Split {
  static constexpr Traits kTraits{.name = "split", .gradient_outputs = true};
};

/// tensors of as many rows → their columns side by side
struct Concat {
  static constexpr Traits kTraits{.name = "concat"};
};

/// x [rows, columns] → f32 [rows, 1]: the sum of each row, or its largest element
struct RowReduce {
  static constexpr Traits kTraits{.name = "row_reduce"};
  bool is_max = false;
};

/// The formulas' inputs → their outputs, all of as many rows. A formula reads all its elements before it writes any.
/// Input 0 is absent unless it is read only at the place where output 0 is written.
struct Elementwise {
  static constexpr Traits kTraits{.name = "elementwise", .reuses_input = 0};
  /// There are several only where they write the parts of a Concat.
  std::vector<Formula> formulas;
};

}  // namespace whelp::op
