#include <algorithm>

#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"
#include "core/sampling.h"
#include "graph/passes/pieces.h"

namespace whelp::webgpu {
namespace {

/// The tokens that a workgroup of shaders/sample.wgsl takes at a time.
constexpr int64_t kBatch = 4096;

}  // namespace

void lower(Lowering& out, const op::Sample& sample, const Instruction& call) {
  using Op = op::Sample;
  const Operand& logits = call.inputs[Op::kLogits];
  const Operand& settings = call.inputs[Op::kSettings];
  const Operand& positions = call.inputs[Op::kPositions];
  const Operand& seen = call.inputs[Op::kSeen];
  const Operand& tokens = call.outputs[0];
  const int64_t ranks = round_up(sample.classes, kBatch);
  const int64_t most_rows = out.limits.binding_bytes / (ranks * kWordBytes) / kPieceRows * kPieceRows;
  for (const Run& rows :
       runs(logits.rows(), {&logits, &settings, &positions, &seen, &tokens}, std::max(most_rows, kPieceRows))) {
    out.kernels.push_back(
        {.shader = "sample",
         .buffers = {{"logits", rows.of(logits)},
                     {"settings", rows.of(settings)},
                     {"positions", rows.of(positions)},
                     {"seen", rows.of(seen)},
                     {"tokens", rows.of(tokens)},
                     {"ranks", out.scratch(rows.count * ranks)}},
         .parameters = {{"classes", sample.classes}, {"columns", logits.columns()}, {"spread", GumbelNoise::kSpread}},
         .workgroups = rows.count});
  }
}

}  // namespace whelp::webgpu
