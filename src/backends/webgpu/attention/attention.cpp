#include <algorithm>
#include <cmath>

#include "backends/webgpu/runtime/lowering.h"
#include "backends/webgpu/runtime/program.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"

namespace whelp::webgpu {
namespace {

/// Tokens in a tile, and columns of a head that are staged at a time; as in shaders/attention_tiles.wgsl.
constexpr int64_t kTile = 32;

int64_t head_size_of(const HeadSizes& sizes) {
  if (sizes.head_size > op::Attention::kMaxHeadSize)
    fail("device webgpu has no attention for heads of {}", sizes.head_size);
  return sizes.head_size;
}

/// Of the most costly kernel: four matmuls over half the scores.
int64_t flops_per_token(const op::Attention& attention, const Instruction& call) {
  return 4 * attention.length * HeadSizes(attention, call).width();
}

/// Each is short enough for one submission.
std::vector<Run> sequence_runs(const op::Attention& attention, const Instruction& call,
                               std::initializer_list<const Operand*> operands) {
  return webgpu::sequence_runs(attention.length, operands,
                               static_cast<int64_t>(kFlopsPerSubmission) / flops_per_token(attention, call));
}

/// A workgroup owns a tile of one head, among `heads` of queries or of keys.
Kernel tiled_kernel(const char* shader, int heads, const op::Attention& attention, const Instruction& call,
                    const Run& tokens) {
  using Op = op::Attention;
  const Operand& qkv = call.inputs[Op::kQkv];
  const int64_t head_size = head_size_of({attention, call});
  const int64_t chunks = head_size > kTile ? 2 : 1;  // more would spill registers
  Kernel kernel{.shader = shader,
                .constants = {{"VECTORIZED", lanes_for(head_size) > 1}, {"CHUNKS", chunks}},
                .buffers = {{"qkv", tokens.of(qkv)}, {"positions", tokens.of(call.inputs[Op::kPositions])}},
                .parameters = {{"heads", attention.heads},
                               {"kv_heads", attention.heads / attention.group},
                               {"length", attention.length},
                               {"window", std::min<int64_t>(attention.window, attention.length)},
                               {"head_size", head_size},
                               {"scale", 1 / std::sqrt(head_size)}},
                .workgroups = tokens.count / attention.length * heads * ceil_div(attention.length, kTile) *
                              ceil_div(head_size, chunks * kTile),
                .flops = static_cast<double>(tokens.count * flops_per_token(attention, call))};
  add_dropout(kernel, attention.dropout, call.inputs[Op::kKey], tokens);
  return kernel;
}

}  // namespace

void lower(Lowering& out, const op::Attention& attention, const Instruction& call) {
  using Op = op::Attention;
  const Operand& y = call.outputs[Op::kY];
  for (const Run& tokens : sequence_runs(attention, call, {&call.inputs[Op::kQkv], &y})) {
    Kernel& kernel = out.kernels.emplace_back(tiled_kernel("attention", attention.heads, attention, call, tokens));
    kernel.buffers.insert({{"y", tokens.of(y)}, {"log_sums", tokens.of(call.outputs[Op::kLogSums])}});
  }
}

void lower(Lowering& out, const op::AttentionGrad& grad, const Instruction& call) {
  using Op = op::AttentionGrad;
  const Operand& y = call.inputs[Op::kY];
  const Operand& dy = call.inputs[Op::kDy];
  const Operand& dqkv = call.outputs[0];
  for (const Run& tokens : sequence_runs(grad.attention, call, {&call.inputs[Op::kQkv], &y, &dy, &dqkv})) {
    for (const auto& [shader, heads] : {std::pair{"attention_query_grad", grad.attention.heads},
                                        std::pair{"attention_key_grad", grad.attention.heads / grad.attention.group}}) {
      Kernel& kernel = out.kernels.emplace_back(tiled_kernel(shader, heads, grad.attention, call, tokens));
      kernel.buffers.insert({{"y", tokens.of(y)},
                             {"log_sums", tokens.of(call.inputs[Op::kLogSums])},
                             {"dy", tokens.of(dy)},
                             {"dqkv", tokens.of(dqkv)},
                             {"mean_dps", out.scratch(tokens.count * grad.attention.heads)}});
    }
  }
}

void lower(Lowering& out, const op::CachedAttention& attention, const Instruction& call) {
  using Op = op::CachedAttention;
  static_assert(Op::kBlockTokens == 64, "as in shaders/cached_attention.wgsl");
  const Operand& qkv = call.inputs[Op::kQkv];
  const Operand& tables = call.inputs[Op::kBlockTables];
  const Operand& pool = call.inputs[Op::kPool];
  const int64_t head_size = head_size_of({attention, call});
  const int64_t lanes = lanes_for(head_size);
  // The shader has a thread for each vector of a head.
  if (head_size / lanes > 256) refuse("on WebGPU, a head's size above 256 must be a multiple of 4, not {}", head_size);
  const int64_t length = qkv.rows() / tables.rows();
  const int64_t workgroups = qkv.rows() * attention.heads;
  const std::vector<Run> pieces = runs(pool.rows(), {&pool});
  const Slice carried = pieces.size() > 1 ? out.scratch(workgroups * (head_size + 2 * lanes)) : Slice{};
  for (const Run& piece : pieces) {
    Kernel kernel{.shader = "cached_attention",
                  .constants = {{"VECTORIZED", lanes > 1}},
                  .buffers = {{"qkv", whole(qkv)},
                              {"positions", whole(call.inputs[Op::kPositions])},
                              {"block_tables", whole(tables)},
                              {"pool", piece.of(pool)},
                              {"carried", carried},
                              {"y", whole(call.outputs[0])}},
                  .parameters = {{"first_row", piece.first},
                                 {"piece_rows", piece.count},
                                 {"pool_rows", pool.rows()},
                                 {"heads", attention.heads},
                                 {"kv_heads", attention.heads / attention.group},
                                 {"vectors", head_size / lanes},
                                 {"scale", 1 / std::sqrt(head_size)},
                                 {"length", length},
                                 {"window", attention.window},
                                 {"table_blocks", tables.columns()}},
                  .workgroups = workgroups};
    // The tokens of a longer sequence read what the others append.
    if (length > 1) out.kernels.emplace_back(kernel).parameters.insert({{"appends", true}, {"attends", false}});
    out.kernels.emplace_back(kernel).parameters.insert({{"appends", length == 1}, {"attends", true}});
  }
}

}  // namespace whelp::webgpu
