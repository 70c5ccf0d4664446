#include "infer/gram_matrices.h"

#include <algorithm>
#include <limits>

#include "core/arithmetic.h"
#include "graph/functions.h"
#include "infer/layerwise.h"

namespace whelp {
namespace {

constexpr int64_t kChunkRows = 1024;
/// Of a row, over the geometric mean in its chunk.
constexpr double kMostLength = 4;

/// A few tokens, such as a text's first, have activations thousands of times those of the rest. A norm soon divides
/// their errors by as much, so error feedback must not spoil all other tokens for their sake.
Value without_massive_rows(Value x) {
  const Value wide = cast(x, DType::f32);
  const Value squares = row_sum(wide * wide);
  const Value is_text = greater(squares, 0);
  const Value logs = log(maximum(squares, std::numeric_limits<float>::min()));
  const Value usual = sum_rows(logs * is_text) / maximum(sum_rows(is_text), 1);
  return x * minimum(kMostLength * exp((usual - logs) * is_text / 2), 1);
}

}  // namespace

HostTensor GramMatrices::of(const MatrixInputs& inputs) {
  Executable& executable = executable_for(inputs.row);
  const int64_t row_bytes = inputs.row.bytes();
  const int64_t chunks = ceil_div(std::ssize(inputs.rows), kChunkRows);
  std::vector<std::byte> chunk(kChunkRows * row_bytes);
  executable.run_stage(0);
  for (int64_t index = 0; index < chunks; ++index) {
    // The chunks take rows in turn, so that each is like the whole.
    auto end = chunk.begin();
    for (int64_t row = index; row < std::ssize(inputs.rows); row += chunks) {
      end = std::copy_n(inputs.rows[row], row_bytes, end);
    }
    std::fill(end, chunk.end(), std::byte{0});
    executable.write("x", chunk);
    executable.run_stage(1);
  }
  return executable.read("gram").wait();
}

Executable& GramMatrices::executable_for(const TensorType& row) {
  const std::pair key(row.dtype, row.columns());
  if (const auto found = executables_.find(key); found != executables_.end()) return found->second;
  Graph graph;
  const Value sum = zeros(graph, {DType::f32, {row.columns(), row.columns()}});
  graph.append(op::NextStage{.repeats = true}, {}, {});
  const Value x = without_massive_rows(graph.input("x", {row.dtype, {kChunkRows, row.columns()}}));
  graph.output("gram", accumulate_into(sum, matmul(x, x, {.transpose_a = true, .upcast = true})));
  return executables_.emplace(key, load_graph(runtime_, std::move(graph), {})).first->second;
}

}  // namespace whelp
