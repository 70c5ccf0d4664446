#include <algorithm>

#include "backends/cuda/attention/cudnn_attention.h"
#include "backends/cuda/attention/tiled_attention.h"
#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/mma/attention.h"
#include "backends/cuda/runtime/vectors.cuh"
#include "graph/memory_planner.h"

// Sends attention to the fastest kernels that take it.

namespace whelp::cuda {
namespace {

/// The scratch holds the seed, the offset and the lengths, each aligned, and then cuDNN's workspace.
int64_t workspace_offset(int64_t sequences) {
  return 2 * kTensorAlignment + round_up(sequences * size_of(DType::i32), kTensorAlignment);
}

/// Each step, site and micro-batch gets a seed of its own.
__global__ void extras_kernel(CudnnAttention::Extras extras, Mask mask, int64_t sequences, int32_t length) {
  if (thread_in_grid() < sequences) extras.lengths[thread_in_grid()] = length;
  if (thread_in_grid() > 0 || !mask.site.active()) return;
  const DropoutRow row = mask.site.row(*mask.key, 0);
  *extras.seed = static_cast<int64_t>(uint64_t{row.offset} << 32 | row.salt);
  *extras.offset = 0;
}

std::optional<int64_t> cudnn_scratch_bytes(Context& context, const op::Attention& attention, const Instruction& call) {
  const auto bytes = context.options.portable ? std::nullopt : context.cudnn.workspace_bytes(attention, call);
  return bytes ? std::optional(workspace_offset(call.inputs[0].rows() / attention.length) + *bytes) : std::nullopt;
}

Launch through_cudnn(Context& context, const op::Attention& attention, const Instruction& call) {
  const int64_t sequences = call.inputs[0].rows() / attention.length;
  std::byte* scratch = pointer(call.scratch);
  const CudnnAttention::Extras extras{
      reinterpret_cast<int64_t*>(scratch), reinterpret_cast<int64_t*>(scratch + kTensorAlignment),
      reinterpret_cast<int32_t*>(scratch + 2 * kTensorAlignment), scratch + workspace_offset(sequences)};
  Launch fused = context.cudnn.compile(attention, call, extras);
  if (!attention.dropout.active() && !CudnnAttention::needs_lengths(attention.length)) return fused;
  const Mask mask{attention.dropout, pointer<DropoutKey>(call.inputs[op::Attention::kKey])};
  return in_order(
      {launcher(extras_kernel, threads_for(sequences), extras, mask, sequences, static_cast<int32_t>(attention.length)),
       fused});
}

Instruction without_sums(const op::AttentionGradWithSums& fused, const Instruction& call) {
  return {fused.grad, call.inputs, {call.outputs[0]}, call.scratch};
}

enum class Path : uint8_t { hopper, cudnn, mma, tiled };

/// cuDNN gets neither documents nor sliding windows. Without those, its gradient of large heads is the fastest: it
/// takes five matmuls where the others take seven.
Path path_for(Context& context, const op::Attention& attention, const Instruction& call) {
  const bool suits_hopper = hopper::takes_attention(context, attention, call);
  if (suits_hopper && HeadSizes(attention, call).head_size <= 64) return Path::hopper;
  if (cudnn_scratch_bytes(context, attention, call)) return Path::cudnn;
  if (suits_hopper) return Path::hopper;
  return mma::takes(attention, call) ? Path::mma : Path::tiled;
}

}  // namespace

int64_t scratch_bytes(Context& context, const op::Attention& attention, const Instruction& call) {
  const Path path = path_for(context, attention, call);
  if (path == Path::hopper) return hopper::attention_scratch_bytes(attention, call);
  return cudnn_scratch_bytes(context, attention, call).value_or(0);
}

Launch compile(Context& context, const op::Attention& attention, const Instruction& call) {
  const Path path = path_for(context, attention, call);
  if (path == Path::hopper) return hopper::attention(context, attention, call);
  if (path == Path::cudnn) return through_cudnn(context, attention, call);
  return path == Path::mma ? mma::attention_forward(attention, call) : tiled_attention(attention, call);
}

int64_t scratch_bytes(Context& context, const op::AttentionGrad& grad, const Instruction& call) {
  const Path path = path_for(context, grad.attention, call);
  if (path == Path::hopper) return hopper::attention_grad_scratch_bytes(grad.attention, call);
  if (path == Path::mma) return mma::attention_backward_scratch_bytes(grad.attention, call);
  return cudnn_scratch_bytes(context, grad.attention, call).value_or(call.inputs[op::AttentionGrad::kLogSums].bytes());
}

Launch compile(Context& context, const op::AttentionGrad& grad, const Instruction& call) {
  const Path path = path_for(context, grad.attention, call);
  if (path == Path::hopper) return hopper::attention_grad(context, grad.attention, call);
  if (path == Path::cudnn) return through_cudnn(context, grad.attention, call);
  return path == Path::mma ? mma::attention_backward(grad.attention, call)
                           : tiled_attention_grad(context, grad.attention, call);
}

int64_t scratch_bytes(Context& context, const op::AttentionGradWithSums& fused, const Instruction& call) {
  const op::Attention& attention = fused.grad.attention;
  if (path_for(context, attention, call) == Path::hopper) return hopper::attention_grad_scratch_bytes(attention, call);
  return std::max(scratch_bytes(context, fused.grad, without_sums(fused, call)),
                  column_sums_scratch_bytes(context, call.outputs[0]));
}

Launch compile(Context& context, const op::AttentionGradWithSums& fused, const Instruction& call) {
  const op::Attention& attention = fused.grad.attention;
  if (path_for(context, attention, call) == Path::hopper) return hopper::attention_grad(context, attention, call);
  return in_order(
      {compile(context, fused.grad, without_sums(fused, call)),
       sum_columns(context, call.outputs[0], call.outputs[op::AttentionGradWithSums::kSums], call.scratch)});
}

}  // namespace whelp::cuda
