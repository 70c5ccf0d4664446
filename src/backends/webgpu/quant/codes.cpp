#include <algorithm>
#include <limits>

#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"
#include "core/error.h"

// Between floats and codes.

namespace whelp::webgpu {
namespace {

constexpr int64_t kThreads = 256;
/// Of a Tally in shaders/weight_scales.wgsl.
constexpr int64_t kTallyWords = 4;

/// Values, their codes and their scales.
struct Coded {
  const Operand& values;
  const Operand& codes;
  const Operand& scales;
};

/// Appends a copy of `kernel` for each run of rows, with the arguments of shaders/coded.wgsl.
void for_rows(Lowering& out, Kernel kernel, const Coded& x) {
  const int64_t row_words = x.codes.columns() / kWordBytes;
  for (const Run& rows : runs(x.values.rows(), {&x.values, &x.codes})) {
    bind_piece(kernel, "values", x.values, rows.first * x.values.columns());
    bind_piece(kernel, "codes", x.codes, rows.first * x.codes.columns());
    kernel.buffers["scales"] = whole(x.scales);
    kernel.workgroups = ceil_div(rows.count * row_words, kThreads);
    out.kernels.emplace_back(kernel).parameters.insert({{"rows", rows.count},
                                                        {"columns", x.values.columns()},
                                                        {"scales_start", 0},
                                                        {"pads_rows", true},
                                                        {"first_row", rows.first},
                                                        {"rows_per_scale", rows.total / x.scales.elements()},
                                                        {"columns_per_scale", x.values.columns()}});
  }
}

/// The same for runs of whole blocks, each taken as one row.
void for_blocks(Lowering& out, Kernel kernel, const Coded& x, int64_t block, int64_t values_per_thread) {
  const int64_t total = x.values.elements();
  for (int64_t first = 0, count = 0; first < total; first += count) {
    if (first % block != 0) fail("device webgpu would cut a block of {} in {}", block, format_as(x.values));
    count = std::min({total - first, left_in_piece(x.values, first), left_in_piece(x.codes, first),
                      left_in_piece(x.scales, first / block) * block});
    bind_piece(kernel, "values", x.values, first);
    bind_piece(kernel, "codes", x.codes, first);
    bind_piece(kernel, "scales", x.scales, first / block);
    kernel.workgroups = ceil_div(count, values_per_thread * kThreads);
    out.kernels.emplace_back(kernel).parameters.insert({{"rows", 1},
                                                        {"columns", count},
                                                        {"pads_rows", false},
                                                        {"first_row", 0},
                                                        {"rows_per_scale", 1},
                                                        {"columns_per_scale", std::min(block, count)}});
  }
}

Kernel encoder(CodeRange range, bool signs_only = false) {
  return {.shader = "encode",
          .parameters = {{"lowest", range.lowest()},
                         {"highest", range.qmax},
                         {"offset", range.offset()},
                         {"to_even", range.as_in_bitnet},
                         {"signs_only", signs_only}}};
}

Kernel decoder(int offset) { return {.shader = "decode", .parameters = {{"offset", offset}}}; }

}  // namespace

void lower(Lowering& out, const op::Quantize& quantize, const Instruction& call) {
  using Op = op::Quantize;
  const Operand& x = call.inputs[Op::kX];
  const Operand& scales = call.outputs[Op::kScales];
  if (scales) {
    for (const Run& rows : runs(x.rows(), {&x, &scales})) {
      Kernel& kernel = out.kernels.emplace_back(row_kernel("row_scales", rows, x.columns()));
      kernel.buffers = {{"values", rows.of(x)}, {"scales", rows.of(scales)}};
      kernel.parameters["qmax"] = quantize.range.qmax;
      kernel.parameters["least_scale"] = quantize.range.least_scale();
    }
  }
  for_rows(out, encoder(quantize.range),
           {x, call.outputs[Op::kCodes], scales ? scales : call.inputs[Op::kGivenScales]});
}

void lower(Lowering& out, const op::QuantizeWeights& quantize, const Instruction& call) {
  using Op = op::QuantizeWeights;
  const Operand& weights = call.inputs[0];
  const Operand& scales = call.outputs[Op::kScales];
  const int64_t size = weights.elements() / scales.elements();
  if (size > std::numeric_limits<int32_t>::max()) fail("device webgpu cannot quantize {}", format_as(weights));
  const CodeRange range = range_of(quantize.format);
  const Slice tallies = out.scratch(weights.rows() * kTallyWords);
  for (const Run& rows : runs(weights.rows(), {&weights})) {
    out.kernels.push_back({.shader = "weight_scales",
                           .buffers = {{"weights", rows.of(weights)}, {"tallies", tallies}},
                           .parameters = {{"count", weights.columns()}, {"first_row", rows.first}},
                           .workgroups = rows.count});
  }
  out.kernels.push_back({.shader = "weight_scales",
                         .buffers = {{"tallies", tallies}, {"scales", whole(scales)}},
                         .parameters = {{"count", weights.rows() / scales.elements()},
                                        {"size", size},
                                        {"from_largest", quantize.format == WeightFormat::int8},
                                        {"least_scale", range.least_scale()}},
                         .workgroups = scales.elements()});
  for_rows(out, encoder(range, quantize.format == WeightFormat::binary), {weights, call.outputs[Op::kCodes], scales});
}

void lower(Lowering& out, const op::Dequantize& dequantize, const Instruction& call) {
  for_rows(out, decoder(dequantize.offset), {call.outputs[0], call.inputs[0], call.inputs[1]});
}

void lower(Lowering& out, const op::DequantizeBlocks&, const Instruction& call) {
  const Operand& result = call.outputs[0];
  int64_t done = 0;
  for (const Operand& matrix : call.inputs) {
    for (int64_t first = 0, count = 0; first < matrix.elements(); first += count, done += count) {
      count = std::min({matrix.elements() - first, left_in_piece(matrix, first), left_in_piece(result, done)});
      Kernel& kernel = out.kernels.emplace_back(Kernel{.shader = "dequantize_blocks",
                                                       .constants = {{"VECTORIZED", true}},
                                                       .parameters = {{"vectors", count / 4}},
                                                       .workgroups = ceil_div(count / 4, kThreads)});
      bind_piece(kernel, "matrix", matrix, first);
      bind_piece(kernel, "result", result, done);
    }
  }
}

void lower(Lowering& out, const op::PackState& pack, const Instruction& call) {
  using Op = op::PackState;
  const Coded state{call.inputs[0], call.outputs[Op::kCodes], call.outputs[Op::kScales]};
  for_blocks(out, {.shader = "block_scales"}, state, pack.block, pack.block);
  for_blocks(out, encoder({}), state, pack.block, kWordBytes);
}

void lower(Lowering& out, const op::UnpackState& unpack, const Instruction& call) {
  for_blocks(out, decoder(0), {call.outputs[0], call.inputs[0], call.inputs[1]}, unpack.block, kWordBytes);
}

void lower(Lowering& out, const op::UnpackCodes& unpack, const Instruction& call) {
  const Operand& packed = call.inputs[0];
  const Operand& codes = call.outputs[0];
  for (const Run& rows : runs(codes.rows(), {&packed, &codes})) {
    out.kernels.push_back({.shader = "unpack_codes",
                           .buffers = {{"matrix", rows.of(packed)}, {"codes", rows.of(codes)}},
                           .parameters = {{"rows", rows.count},
                                          {"columns", unpack.columns},
                                          {"bits", unpack.bits},
                                          {"row_bytes", packed.columns()}},
                           .workgroups = ceil_div(rows.count * codes.columns() / kWordBytes, kThreads)});
  }
}

}  // namespace whelp::webgpu
