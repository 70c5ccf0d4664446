#include "backends/webgpu/elementwise/column_sums.h"
#include "backends/webgpu/recurrent/slots.h"
#include "core/arithmetic.h"

namespace whelp::webgpu {
namespace {

/// As in the shader.
constexpr int64_t kThreads = 64;
static_assert(op::Convolution::kMaxTaps == 4, "the shader has them in a vec4");
/// The tokens of a thread.
constexpr int64_t kSpan = 32;

int64_t threads_of(const op::Convolution& convolution, const Instruction& call, const Run& tokens) {
  return tokens.count / convolution.length * ceil_div(convolution.length, kSpan) * call.outputs[0].columns();
}

Kernel convolution_kernel(const op::Convolution& convolution, const Instruction& call, const Run& tokens) {
  using Op = op::Convolution;
  return {.shader = "convolution",
          .constants = {{"SPAN", kSpan}},
          .buffers = {{"x", tokens.of(call.inputs[Op::kX])},
                      {"weight", whole(call.inputs[Op::kWeight])},
                      {"bias", whole(call.inputs[Op::kBias])},
                      {"positions", tokens.of(call.inputs[Op::kPositions])},
                      {"result", tokens.of(call.outputs[0])}},
          .parameters = {{"sequences", tokens.count / convolution.length},
                         {"length", convolution.length},
                         {"channels", call.outputs[0].columns()},
                         {"taps", convolution.taps},
                         {"silu", convolution.silu}},
          .workgroups = ceil_div(threads_of(convolution, call, tokens), kThreads)};
}

}  // namespace

void lower(Lowering& out, const op::Convolution& convolution, const Instruction& call) {
  for (const Run& tokens : sequence_runs(convolution.length, {&call.inputs[op::Convolution::kX], &call.outputs[0]})) {
    out.kernels.push_back(convolution_kernel(convolution, call, tokens));
  }
}

void lower(Lowering& out, const op::ConvolutionGrad& grad, const Instruction& call) {
  using Op = op::ConvolutionGrad;
  const Operand& dy = call.inputs[Op::kDy];
  const Operand& dweight = call.outputs[Op::kDweight];
  const Operand& dbias = call.outputs[Op::kDbias];
  for (const Run& tokens :
       sequence_runs(grad.convolution.length, {&call.inputs[Op::kX], &dy, &call.outputs[Op::kDx]})) {
    const int64_t threads = threads_of(grad.convolution, call, tokens);
    const int64_t weight_bytes = dweight ? threads * grad.convolution.taps * kFloatBytes : 0;
    const int64_t bias_bytes = dbias ? threads * kFloatBytes : 0;
    const int64_t bias_offset = round_up(weight_bytes, kTensorAlignment);
    const Address scratch = out.scratch((bias_offset + bias_bytes) / kFloatBytes).address;
    const Slice weight_parts{scratch, weight_bytes};
    const Slice bias_parts{{scratch.buffer, scratch.offset + bias_offset}, bias_bytes};
    out.kernels.emplace_back(convolution_kernel(grad.convolution, call, tokens))
        .buffers.insert({{"dy", tokens.of(dy)}, {"weight_parts", weight_parts}, {"bias_parts", bias_parts}});
    if (dweight) out.kernels.push_back(add_parts(weight_parts, whole(dweight), dweight.accumulate || tokens.first > 0));
    if (dbias) out.kernels.push_back(add_parts(bias_parts, whole(dbias), dbias.accumulate || tokens.first > 0));
  }
}

void lower(Lowering& out, const op::CachedConvolution& cached, const Instruction& call) {
  const int64_t tokens = call.outputs[0].rows();
  add_slots<op::CachedConvolution>(
      out.kernels.emplace_back(convolution_kernel(cached.convolution, call, {0, tokens, tokens})), call);
}

}  // namespace whelp::webgpu
