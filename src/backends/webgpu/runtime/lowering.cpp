#include "backends/webgpu/runtime/lowering.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "graph/passes/pieces.h"

namespace whelp::webgpu {

Slice Lowering::scratch(int64_t floats) {
  if (floats * kFloatBytes > limits.binding_bytes) {
    refuse("this GPU cannot bind {} MiB of partial sums at once: lower {}", floats * kFloatBytes >> 20,
           option("batch_size"));
  }
  scratch_bytes = std::max(scratch_bytes, floats * kFloatBytes);
  return {scratch_address, floats * kFloatBytes};
}

Slice Run::of(const Operand& operand) const {
  if (!operand) return {};
  const int64_t share = operand.bytes() / total;
  const int64_t within = first * share % operand.piece_bytes;
  if (within + count * share > operand.piece_bytes) {
    fail("device webgpu cannot bind all of {} at once", format_as(operand));
  }
  const Address piece = operand.pieces[first * share / operand.piece_bytes];
  return {{piece.buffer, piece.offset + within}, count * share, operand.dtype};
}

std::vector<Run> runs(int64_t total, const std::vector<const Operand*>& operands, int64_t longest) {
  std::vector<Run> result;
  for (int64_t first = 0; first < total; first += result.back().count) {
    int64_t count = std::min(total - first, longest);
    for (const Operand* operand : operands) {
      if (operand == nullptr || !*operand) continue;
      const int64_t per_piece = operand->piece_bytes / (operand->bytes() / total);
      count = std::min(count, per_piece - first % per_piece);
    }
    result.push_back({first, count, total});
  }
  return result;
}

std::vector<Run> sequence_runs(int64_t length, const std::vector<const Operand*>& operands, int64_t longest) {
  const Operand& widest = *operands.front();
  const int64_t unit = std::lcm(length, kPieceRows);
  std::vector<Run> result = runs(widest.rows(), operands, std::max(longest / unit * unit, unit));
  if (std::ranges::all_of(result, [&](const Run& tokens) { return tokens.count % length == 0; })) return result;
  if (length * widest.columns() * size_of(widest.dtype) > widest.piece_bytes) {
    refuse("a sequence of {} tokens is too long for this GPU's bindings: lower {}", length, option("context"));
  }
  refuse("this GPU's bindings would cut a sequence of {} tokens: lower {}, or make {} a multiple of {}", length,
         option("batch_size"), option("context"), kPieceRows);
}

Slice whole(const Operand& operand) { return Run{0, 1, 1}.of(operand); }

int64_t left_in_piece(const Operand& operand, int64_t element) {
  const int64_t per_piece = operand.piece_bytes / size_of(operand.dtype) * block_of(operand.dtype);
  return per_piece - element % per_piece;
}

void bind_piece(Kernel& kernel, const std::string& name, const Operand& operand, int64_t element) {
  if (!operand) return;
  const int64_t per_piece = left_in_piece(operand, 0);
  const int64_t first = bytes_of(operand.dtype, element / per_piece * per_piece);
  kernel.buffers[name] =
      Run{first, std::min(operand.piece_bytes, operand.bytes() - first), operand.bytes()}.of(operand);
  kernel.parameters[name + "_start"] = element % per_piece;
}

Kernel row_kernel(std::string shader, const Run& rows, int64_t columns) {
  const int64_t lanes = lanes_for(columns);
  return {.shader = std::move(shader),
          .constants = {{"VECTORIZED", lanes > 1}, {"THREADS", columns / lanes > 1024 ? 256 : 32}},
          .parameters = {{"vectors", columns / lanes}},
          .workgroups = rows.count};
}

Kernel fill(Slice target, uint32_t word) {
  const int64_t count = ceil_div(target.bytes, kWordBytes);
  return {.shader = "fill",
          .buffers = {{"words", target}},
          .parameters = {{"count", count}, {"word", word}},
          .workgroups = ceil_div(count, 256)};
}

std::vector<uint32_t> rope_table(const std::vector<uint64_t>& turns) {
  std::vector<uint32_t> table;
  for (const uint64_t turn : turns) {
    table.insert(table.end(), {static_cast<uint32_t>(turn), static_cast<uint32_t>(turn >> 32)});
  }
  return table;
}

void add_dropout(Kernel& kernel, const DropoutSite& site, const Operand& key, const Run& tokens) {
  kernel.buffers["dropout_key"] = whole(key);
  kernel.parameters.insert({{"dropout_stream", site.stream()},
                            {"dropout_threshold", site.threshold()},
                            {"dropout_scale", site.scale()},
                            {"first_token", tokens.first}});
}

}  // namespace whelp::webgpu
