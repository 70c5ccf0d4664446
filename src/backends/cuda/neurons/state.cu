#include "backends/cuda/quant/codes.cuh"

// Whole passes over a recurrent state. Bound by memory.

namespace whelp::cuda {
namespace {

/// In place, a sequence that goes on costs no traffic.
template <int N>
__global__ void forget_kernel(const float* state, const int32_t* positions, float* result, int64_t length, int64_t size,
                              int64_t count) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  if (positions[at / size * length] == 0) {
    store(result + at, filled<N>(0));
  } else if (result != state) {
    store(result + at, load<N>(state + at));
  }
}

/// kLanes threads share a block of the state, N elements at a time.
template <int N, int kLanes>
__global__ void pack_kernel(const float* values, int8_t* codes, float* scales, int64_t block, int64_t count) {
  const int64_t index = thread_in_grid() / kLanes;
  const int64_t first = index * block + threadIdx.x % kLanes * N;
  const int64_t end = min(index * block + block, count);
  float largest = 0;
  for (int64_t at = first; at < end; at += kLanes * N) {
    const Floats<N> own = load<N>(values + at);
#pragma unroll
    for (int i = 0; i < N; ++i) largest = larger_magnitude(largest, own[i]);
  }
  const float scale = CodeRange{}.scale_for(lanes_magnitude<kLanes>(largest));
  if (first < end && threadIdx.x % kLanes == 0) scales[index] = scale;
  const Coder coder(scale, {});
  for (int64_t at = first; at < end; at += kLanes * N) {
    const Floats<N> own = load<N>(values + at);
    Vector<int8_t, N> rounded;
#pragma unroll
    for (int i = 0; i < N; ++i) rounded[i] = static_cast<int8_t>(coder(own[i]));
    copy_words<int8_t, N>(codes + at, &rounded);
  }
}

template <int N>
__global__ void unpack_kernel(const int8_t* codes, const float* scales, float* values, int64_t block, int64_t count) {
  const int64_t at = thread_in_grid() * N;
  if (at >= count) return;
  const float scale = scales[at / block];
  Floats<N> own = load<N>(codes + at);
#pragma unroll
  for (int i = 0; i < N; ++i) own[i] *= scale;
  store(values + at, own);
}

/// Calls `make<N>()`, with as many elements at a time as both sizes allow.
template <typename Make>
Launch with_length(const Operand& state, int64_t part, Make make) {
  if (state.dtype != DType::f32) throw Error("device cuda keeps a state only in f32");
  return state.elements() % 8 == 0 && part % 8 == 0 ? make.template operator()<8>() : make.template operator()<1>();
}

}  // namespace

Launch compile(Context&, const op::ForgetState& forget, const Instruction& call) {
  const Operand& state = call.inputs[0];
  const int64_t size = state.elements() / (call.inputs[1].elements() / forget.length);
  return with_length(state, size, [&]<int N>() {
    return launcher(forget_kernel<N>, threads_for(state.elements() / N), pointer<float>(state),
                    pointer<int32_t>(call.inputs[1]), pointer<float>(call.outputs[0]), forget.length, size,
                    state.elements());
  });
}

Launch compile(Context&, const op::PackState& pack, const Instruction& call) {
  const Operand& values = call.inputs[0];
  const Operand& scales = call.outputs[op::PackState::kScales];
  return with_length(values, pack.block, [&]<int N>() {
    constexpr int kLanes = kWarp / N;
    return launcher(pack_kernel<N, kLanes>, threads_for(scales.elements() * kLanes), pointer<float>(values),
                    pointer<int8_t>(call.outputs[op::PackState::kCodes]), pointer<float>(scales), pack.block,
                    values.elements());
  });
}

Launch compile(Context&, const op::UnpackState& unpack, const Instruction& call) {
  const Operand& values = call.outputs[0];
  return with_length(values, unpack.block, [&]<int N>() {
    return launcher(unpack_kernel<N>, threads_for(values.elements() / N), pointer<int8_t>(call.inputs[0]),
                    pointer<float>(call.inputs[1]), pointer<float>(values), unpack.block, values.elements());
  });
}

}  // namespace whelp::cuda
