#include "backends/cuda/elementwise/column_sums.h"
#include "backends/cuda/elementwise/swiglu.cuh"
#include "backends/cuda/runtime/overlap.cuh"

// Bound by memory. Half a warp holds a head, so the gradient finds its statistics again at no cost.

namespace whelp::cuda {
namespace {

constexpr int kRun = 8;
constexpr int kLanes = 16;
constexpr int kThreads = 256;
constexpr int kTeams = kThreads / kLanes;
/// The heads that a team takes in turn in the backward pass, so that the weight has few partial sums.
constexpr int kTurns = 8;
static_assert(!op::GatedNorm::takes((kLanes + 1) * kRun));

template <typename T>
struct Problem {
  Problem(const op::GatedNorm& norm, const Instruction& call)
      : x(pointer<T>(call.inputs[op::GatedNorm::kX])),
        gate(pointer<T>(call.inputs[op::GatedNorm::kGate])),
        weight(pointer<float>(call.inputs[op::GatedNorm::kWeight])),
        result(pointer<T>(call.outputs[0])),
        elements(call.outputs[0].elements()),
        size(static_cast<int>(call.inputs[op::GatedNorm::kWeight].elements())),
        epsilon(norm.epsilon) {}

  const T* x;
  const T* gate;
  const float* weight;
  /// y, or dx.
  T* result;
  int64_t elements;
  int size;
  float epsilon;
};

/// A thread's vector of a head. One past the head's end, or past the last head, holds zeros.
struct Share {
  template <typename T>
  __device__ Share(const Problem<T>& p, int64_t head)
      : column(threadIdx.x % kLanes * kRun), at(head * p.size + column), exists(column < p.size && at < p.elements) {}

  template <typename T>
  [[nodiscard]] __device__ Floats<kRun> of(const T* tensor) const {
    return exists ? load<kRun>(tensor + at) : Floats<kRun>{};
  }
  [[nodiscard]] __device__ Floats<kRun> of_weight(const float* weight) const {
    return exists ? load<kRun>(weight + column) : Floats<kRun>{};
  }

  int column;
  int64_t at;
  bool exists;
};

/// Over a head.
__device__ float mean_product(const Floats<kRun>& a, const Floats<kRun>& b, int size) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) sum += a[i] * b[i];
  return __fdividef(lanes_sum<kLanes>(sum), static_cast<float>(size));
}

template <typename T>
__global__ void forward_kernel(const Problem<T> p) {
  await_earlier_kernels();
  const Share share(p, thread_in_grid() / kLanes);
  Floats<kRun> values = share.of(p.x);
  const Floats<kRun> gate = share.of(p.gate);
  const Floats<kRun> weight = share.of_weight(p.weight);
  const float scale = rsqrtf(mean_product(values, values, p.size) + p.epsilon);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = silu_gate(gate[i], values[i] * scale * weight[i]);
  if (share.exists) store(p.result + share.at, values);
}

template <typename T>
__global__ void backward_kernel(const Problem<T> p, const T* dy, T* dgate, float* weight_parts) {
  const unsigned team = threadIdx.x / kLanes;
  Floats<kRun> dweight{};
#pragma unroll 1
  for (int turn = 0; turn < kTurns; ++turn) {
    const Share share(p, (int64_t{blockIdx.x} * kTurns + turn) * kTeams + team);
    Floats<kRun> normal = share.of(p.x);
    Floats<kRun> gate = share.of(p.gate);
    Floats<kRun> gradient = share.of(dy);
    const Floats<kRun> weight = share.of_weight(p.weight);
    const float scale = rsqrtf(mean_product(normal, normal, p.size) + p.epsilon);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      normal[i] *= share.exists ? scale : 0;
      const SiluGateGradients both = silu_gate_gradients(gradient[i], gate[i], normal[i] * weight[i]);
      gate[i] = both.dgate;
      gradient[i] = both.dup * weight[i];
      dweight[i] += both.dup * normal[i];
    }
    const float along = mean_product(gradient, normal, p.size);
#pragma unroll
    for (int i = 0; i < kRun; ++i) gradient[i] = scale * (gradient[i] - along * normal[i]);
    if (!share.exists) continue;
    store(p.result + share.at, gradient);
    store(dgate + share.at, gate);
  }
  if (weight_parts == nullptr) return;

  __shared__ Floats<kRun> of_teams[kTeams][kLanes];
  of_teams[team][threadIdx.x % kLanes] = dweight;
  __syncthreads();
  if (threadIdx.x >= p.size) return;
  float sum = 0;
  for (const auto& sums : of_teams) sum += sums[threadIdx.x / kRun][threadIdx.x % kRun];
  weight_parts[int64_t{blockIdx.x} * p.size + threadIdx.x] = sum;
}

int64_t heads_of(const Instruction& call) {
  return call.outputs[0].elements() / call.inputs[op::GatedNorm::kWeight].elements();
}

int backward_blocks(const Instruction& call) { return static_cast<int>(ceil_div(heads_of(call), kTeams * kTurns)); }

}  // namespace

Launch compile(Context& context, const op::GatedNorm& norm, const Instruction& call) {
  return with_type(call.outputs[0].dtype, [&]<typename T>() {
    return overlapping_launcher(context, forward_kernel<T>, threads_for(heads_of(call) * kLanes),
                                Problem<T>(norm, call));
  });
}

int64_t scratch_bytes(Context&, const op::GatedNormGrad&, const Instruction& call) {
  const Operand& dweight = call.outputs[op::GatedNormGrad::kDweight];
  return dweight ? backward_blocks(call) * dweight.bytes() : 0;
}

Launch compile(Context&, const op::GatedNormGrad& grad, const Instruction& call) {
  using Op = op::GatedNormGrad;
  const Operand& dy = call.inputs[Op::kDy];
  const Operand& dweight = call.outputs[Op::kDweight];
  const int blocks = backward_blocks(call);
  float* parts = dweight ? pointer<float>(call.scratch) : nullptr;
  const Launch pass = with_type(dy.dtype, [&]<typename T>() {
    return launcher(backward_kernel<T>, {static_cast<unsigned>(blocks), kThreads}, Problem<T>(grad.norm, call),
                    pointer<T>(dy), pointer<T>(call.outputs[Op::kDgate]), parts);
  });
  return dweight ? in_order({pass, finish_column_sums(parts, blocks, dweight.elements(), {&dweight, 1})}) : pass;
}

}  // namespace whelp::cuda
