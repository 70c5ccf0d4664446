#include <algorithm>

#include "backends/webgpu/runtime/windows.h"

namespace whelp::webgpu {
namespace {

Worklist all_elements(std::span<const Operand> tensors) {
  Worklist work({"values"});
  for (const Operand& tensor : tensors) work.add(std::array{Worklist::Cursor{tensor}}, tensor.elements());
  return work;
}

}  // namespace

void lower(Lowering& out, const op::GradientClip& clip, const Instruction& call) {
  using Op = op::GradientClip;
  const Worklist work = all_elements(std::span(call.inputs).subspan(Op::kFirstGradient));
  const Slice loss_scale = whole(call.inputs[Op::kLossScale]);
  const Slice squares = out.scratch(std::max<int64_t>(work.workgroups(), 1));
  work.lower(out, {.shader = "squares", .buffers = {{"loss_scale", loss_scale}, {"squares", squares}}});
  out.kernels.push_back({.shader = "clip_factor",
                         .buffers = {{"loss_scale", loss_scale},
                                     {"squares", squares},
                                     {"factor", whole(call.outputs[Op::kFactor])},
                                     {"norm", whole(call.outputs[Op::kNorm])},
                                     {"found_inf", whole(call.outputs[Op::kFoundInf])}},
                         .parameters = {{"count", work.workgroups()}, {"max_norm", clip.max_norm}}});
}

void lower(Lowering& out, const op::ScaleInPlace&, const Instruction& call) {
  using Op = op::ScaleInPlace;
  all_elements(std::span(call.inputs).subspan(Op::kFirstTensor))
      .lower(out, {.shader = "scale", .buffers = {{"factor", whole(call.inputs[Op::kFactor])}}});
}

void lower(Lowering& out, const op::UpdateLossScale& policy, const Instruction& call) {
  using Op = op::UpdateLossScale;
  out.kernels.push_back({.shader = "update_loss_scale",
                         .buffers = {{"found_inf", whole(call.inputs[Op::kFoundInf])},
                                     {"scale", whole(call.inputs[Op::kScale])},
                                     {"tracker", whole(call.inputs[Op::kTracker])}},
                         .parameters = {{"growth_interval", policy.growth_interval},
                                        {"backoff", policy.backoff},
                                        {"lowest", policy.lowest},
                                        {"highest", policy.highest}}});
}

}  // namespace whelp::webgpu
