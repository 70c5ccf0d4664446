#include "backends/cuda/runtime/resources.h"

#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"

namespace whelp::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

DeviceMemory allocate_device(int64_t bytes) {
  void* memory = nullptr;
  // Blocks are read in aligned chunks of 16 bytes, of which the last may be partly theirs.
  check(cudaMalloc(&memory, round_up(bytes, 16)), fmt::format("allocating {} bytes", bytes).c_str());
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "allocating pinned memory");
  return PinnedMemory(static_cast<std::byte*>(memory));
}

double seconds_between(const Event& start, const Event& stop) {
  float milliseconds = 0;
  check(cudaEventSynchronize(stop.get()), "waiting for the device");
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "reading a time");
  return milliseconds / 1e3;
}

void order_streams(cudaStream_t earlier, cudaStream_t later, const Event& event) {
  check(cudaEventRecord(event.get(), earlier), "marking a stream");
  check(cudaStreamWaitEvent(later, event.get(), 0), "ordering two streams");
}

Launch in_order(std::vector<Launch> launches) {
  return [launches = std::move(launches)](cudaStream_t stream) {
    for (const Launch& launch : launches) {
      if (launch) launch(stream);
    }
  };
}

CudaGraph::CudaGraph(cudaStream_t stream, const Launch& launch) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t captured = nullptr;
  try {
    launch(stream);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &captured) == cudaSuccess) cudaGraphDestroy(captured);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &captured), "ending a capture");
  const Owner<cudaGraph_t, cudaGraphDestroy> owner(captured);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, captured), "instantiating a graph");
  graph_.reset(graph);
}

void CudaGraph::replay(cudaStream_t stream) const { check(cudaGraphLaunch(graph_.get(), stream), "launching a graph"); }

}  // namespace whelp::cuda
