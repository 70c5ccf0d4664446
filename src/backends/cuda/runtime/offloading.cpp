#include "backends/cuda/runtime/offloading.h"

namespace whelp::cuda {

Launch Offloading::start_copy(const Operand& source, const Operand& target, cudaMemcpyKind direction) const {
  return [this, from = pointer(source), to = pointer(target), bytes = source.bytes(), direction](cudaStream_t stream) {
    order_streams(stream, stream_.get(), forked_);
    check(cudaMemcpyAsync(to, from, bytes, direction, stream_.get()), "copying beside the kernels");
  };
}

Launch Offloading::compile(const op::StartOffload&, const Instruction& call) const {
  return start_copy(call.inputs[0], call.inputs[1], cudaMemcpyDeviceToHost);
}

Launch Offloading::compile(const op::StartReload&, const Instruction& call) const {
  return start_copy(call.inputs[0], call.outputs[0], cudaMemcpyHostToDevice);
}

/// In a profile, this takes what the overlap did not hide.
Launch Offloading::compile(const op::AwaitCopies&, const Instruction&) const {
  return [this](cudaStream_t stream) {
    // Until a copy has begun, the other stream is no part of the capture, which then may not wait for it.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream_.get(), &capture), "looking for copies");
    if (capture != cudaStreamCaptureStatusNone) order_streams(stream_.get(), stream, joined_);
  };
}

}  // namespace whelp::cuda
