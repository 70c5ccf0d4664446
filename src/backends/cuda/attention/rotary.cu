#include "backends/cuda/runtime/spans.cuh"
#include "core/rotation.h"

// RoPE. Bound by memory. A thread takes a vector from each half of one head, on its way into or out of the packed rows.

namespace whelp::cuda {
namespace {

template <typename T>
struct Arguments {
  T* queries;
  T* keys;
  T* values;
  T* packed;
  const int32_t* positions;
  int64_t tokens;
  int heads, kv_heads, half;
};

template <typename T, int N, bool kGradient>
__global__ void rotary_kernel(const uint64_t* turns_per_position, const Arguments<T> p) {
  const int all_heads = p.heads + 2 * p.kv_heads;
  const int per_head = p.half / N;
  const int64_t token = thread_in_grid() / (all_heads * per_head);
  if (token >= p.tokens) return;
  const auto within = static_cast<int>(thread_in_grid() - token * all_heads * per_head);
  const int head = within / per_head;
  const int pair = within % per_head * N;
  const bool is_value = head >= p.heads + p.kv_heads;
  const int64_t kv_head = token * p.kv_heads + head - p.heads;
  T* const part = head < p.heads ? p.queries + (token * p.heads + head) * 2 * p.half
                  : is_value     ? p.values + (kv_head - p.kv_heads) * 2 * p.half
                                 : p.keys + kv_head * 2 * p.half;
  T* const packed = p.packed + (token * all_heads + head) * 2 * p.half;

  const T* source = (kGradient ? packed : part) + pair;
  Floats<N> first = load<N>(source);
  Floats<N> second = load<N>(source + p.half);
  if (!is_value) {
    const int32_t position = max(p.positions[token], 0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float2 cos_sin = cosine_and_sine(turns_per_position[pair + i], position, kGradient ? -1 : 1);
      const float rotated = first[i] * cos_sin.x - second[i] * cos_sin.y;
      second[i] = second[i] * cos_sin.x + first[i] * cos_sin.y;
      first[i] = rotated;
    }
  }
  T* target = (kGradient ? part : packed) + pair;
  store(target, first);
  store(target + p.half, second);
}

template <bool kGradient>
Launch rotate(const Context& context, const op::Rotary& rotary, std::span<const Operand> parts, const Operand& packed,
              const Operand& positions) {
  const auto half = static_cast<int>(rotary.frequencies.size());
  const auto heads_in = [&](const Operand& part) { return static_cast<int>(part.columns() / (2 * half)); };
  return with_vectors(packed.dtype, half, [&]<typename T, int N>() {
    const Arguments<T> arguments{pointer<T>(parts[0]), pointer<T>(parts[1]),        pointer<T>(parts[2]),
                                 pointer<T>(packed),   pointer<int32_t>(positions), packed.rows(),
                                 heads_in(parts[0]),   heads_in(parts[1]),          half};
    return with_table(context, rotary_kernel<T, N, kGradient>, threads_for(packed.elements() / (2 * N)),
                      turns_per_position(rotary.frequencies), arguments);
  });
}

}  // namespace

Launch compile(Context& context, const op::Rotary& rotary, const Instruction& call) {
  return rotate<false>(context, rotary, call.inputs, call.outputs[0], call.inputs[op::Rotary::kPositions]);
}

Launch compile(Context& context, const op::RotaryGrad& grad, const Instruction& call) {
  return rotate<true>(context, grad.rotary, call.outputs, call.inputs[0], call.inputs[1]);
}

}  // namespace whelp::cuda
