#include <numeric>

#include "backends/cuda/attention/token_rope.cuh"
#include "backends/cuda/runtime/spans.cuh"

// RoPE. Bound by memory. A thread takes a few neighbouring pairs of one head, on their way into or out of the packed
// rows.

namespace whelp::cuda {
namespace {

template <typename T>
struct Arguments {
  T* queries;
  T* keys;
  T* values;
  T* packed;
  int64_t tokens;
  int heads, kv_heads;
  RopeArguments rope;
};

template <typename T, int N, bool kGradient>
__global__ void rotary_kernel(const uint64_t* turns_per_position, const Arguments<T> p) {
  const int all_heads = p.heads + 2 * p.kv_heads;
  const int per_head = p.rope.pairs.all / N;
  const int64_t token = thread_in_grid() / (all_heads * per_head);
  if (token >= p.tokens) return;
  const auto within = static_cast<int>(thread_in_grid() - token * all_heads * per_head);
  const int head = within / per_head;
  const int pair = within % per_head * N;
  const bool is_value = head >= p.heads + p.kv_heads;
  const int64_t kv_head = token * p.kv_heads + head - p.heads;
  T* const part = head < p.heads ? p.queries + (token * p.heads + head) * 2 * p.rope.pairs.all
                  : is_value     ? p.values + (kv_head - p.kv_heads) * 2 * p.rope.pairs.all
                                 : p.keys + kv_head * 2 * p.rope.pairs.all;
  T* const packed = p.packed + (token * all_heads + head) * 2 * p.rope.pairs.all;

  const T* source = kGradient ? packed : part;
  Floats<N> first = load<N>(source + p.rope.pairs.column(pair, 0));
  Floats<N> second = load<N>(source + p.rope.pairs.column(pair, 1));
  if (!is_value && pair < p.rope.pairs.rotated) {
    const TokenRope rope = p.rope.at(turns_per_position, token, p.rope.positions[token], head < p.heads);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float2 cos_sin = rope.cosine_and_sine_of(pair + i, kGradient ? -1 : 1);
      const float rotated = first[i] * cos_sin.x - second[i] * cos_sin.y;
      second[i] = second[i] * cos_sin.x + first[i] * cos_sin.y;
      first[i] = rotated;
    }
  }
  T* target = kGradient ? part : packed;
  store(target + p.rope.pairs.column(pair, 0), first);
  store(target + p.rope.pairs.column(pair, 1), second);
}

template <bool kGradient>
Launch rotate(const Context& context, const op::Rotary& rotary, std::span<const Operand> parts, const Operand& packed,
              const Operand& positions, const Operand& lengths) {
  const op::HeadPairs pairs(rotary);
  const auto heads_in = [&](const Operand& part) { return static_cast<int>(part.columns() / rotary.head_size); };
  return with_vectors(packed.dtype, std::gcd(pairs.all, pairs.rotated), [&]<typename T, int N>() {
    const Arguments<T> arguments{
        pointer<T>(parts[0]), pointer<T>(parts[1]), pointer<T>(parts[2]), pointer<T>(packed),
        packed.rows(),        heads_in(parts[0]),   heads_in(parts[1]),   {rotary, pairs.all, positions, lengths}};
    return with_table(context, rotary_kernel<T, N, kGradient>, threads_for(packed.elements() / (2 * N)),
                      rope_turns(rotary, pairs.all), arguments);
  });
}

}  // namespace

Launch compile(Context& context, const op::Rotary& rotary, const Instruction& call) {
  using Op = op::Rotary;
  return rotate<false>(context, rotary, call.inputs, call.outputs[0], call.inputs[Op::kPositions],
                       call.inputs[Op::kLengths]);
}

Launch compile(Context& context, const op::RotaryGrad& grad, const Instruction& call) {
  using Op = op::RotaryGrad;
  return rotate<true>(context, grad.rotary, call.outputs, call.inputs[Op::kDqkv], call.inputs[Op::kPositions],
                      call.inputs[Op::kLengths]);
}

}  // namespace whelp::cuda
