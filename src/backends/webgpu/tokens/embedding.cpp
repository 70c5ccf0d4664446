#include <algorithm>

#include "backends/webgpu/elementwise/column_sums.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/passes/pieces.h"

namespace whelp::webgpu {
namespace {

/// As in shaders/embedding_grad.wgsl.
constexpr int64_t kThreads = 64;
constexpr int64_t kEntriesPerWorkgroup = 16;

Kernel table_kernel(const char* shader, const Run& entries, const Run& tokens, int64_t width) {
  return {.shader = shader,
          .constants = {{"VECTORIZED", lanes_for(width) > 1}},
          .parameters = {{"first_id", entries.first},
                         {"entries", entries.count},
                         {"tokens", tokens.count},
                         {"vectors", width / lanes_for(width)}}};
}

}  // namespace

void lower(Lowering& out, const op::Embedding&, const Instruction& call) {
  const Operand& table = call.inputs[0];
  const Operand& ids = call.inputs[1];
  const Operand& y = call.outputs[0];
  const bool moves_words = y.dtype == DType::bf16;
  if (moves_words && y.columns() % 2 != 0) fail("WebGPU looks up only rows of bf16 that have an even length");
  const int64_t vectors = y.columns() / (moves_words ? 2 : lanes_for(y.columns()));
  for (const Run& entries : runs(table.rows(), {&table})) {
    for (const Run& tokens : runs(y.rows(), {&ids, &y})) {
      Kernel& kernel = out.kernels.emplace_back(table_kernel("embedding", entries, tokens, y.columns()));
      kernel.buffers = {{"entries", entries.of(table)}, {"ids", tokens.of(ids)}, {"y", tokens.of(y)}};
      kernel.constants["WORDS"] = moves_words;
      kernel.parameters["vectors"] = vectors;
      kernel.workgroups = ceil_div(tokens.count * vectors, 256);
    }
  }
}

void lower(Lowering& out, const op::EmbeddingGrad&, const Instruction& call) {
  const Operand& dy = call.inputs[0];
  const Operand& ids = call.inputs[1];
  const Operand& dtable = call.outputs[0];
  const int64_t width = dy.columns();
  // Sums are kept in f32, so those of a table in f16 are made in the scratch, where they take twice the room.
  const bool is_half = dtable.dtype == DType::f16;
  const int64_t most_entries = out.limits.binding_bytes / (width * kFloatBytes) / kPieceRows * kPieceRows;
  for (const Run& entries :
       runs(dtable.rows(), {&dtable}, is_half ? std::max(most_entries, kPieceRows) : dtable.rows())) {
    if (!dtable.accumulate && !is_half) out.kernels.push_back(fill(entries.of(dtable), 0));
    const int64_t owners = ceil_div(entries.count, kEntriesPerWorkgroup) * ceil_div(width / lanes_for(width), kThreads);
    for (const Run& tokens : runs(dy.rows(), {&dy, &ids})) {
      // A small table has too few owners to fill a GPU, so parts of the tokens each get a table of their own.
      const int64_t parts = std::max<int64_t>(std::min(512 / owners, tokens.count / 256), 1);
      const bool in_scratch = parts > 1 || is_half;
      const bool accumulate = !is_half || dtable.accumulate || tokens.first > 0;
      const Slice sums = in_scratch ? out.scratch(parts * entries.count * width) : entries.of(dtable);
      Kernel kernel = table_kernel("embedding_grad", entries, tokens, width);
      kernel.buffers = {{"dy", tokens.of(dy)}, {"ids", tokens.of(ids)}, {"sums", sums}};
      kernel.parameters["parts"] = parts;
      kernel.workgroups = owners * parts;
      if (in_scratch) out.kernels.push_back(fill(sums, 0));
      out.kernels.push_back(kernel);
      if (in_scratch) out.kernels.push_back(add_parts(sums, entries.of(dtable), accumulate));
    }
  }
}

}  // namespace whelp::webgpu
