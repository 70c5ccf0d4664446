#include <cmath>

#include "backends/cpu/attention/rope_table.h"

// RoPE, which is memory-bound. A token's angles are worked out once for all its heads.

namespace whelp::cpu {
namespace {

enum class Direction : uint8_t { forward, back };

/// Forward it packs queries, keys and values into rows of qkv, and on the way back it takes such rows apart.
Kernel rotate(const op::Rotary& rotary, Direction direction, const Operand& qkv, Machine machine) {
  using Op = op::Rotary;
  const bool packs = direction == Direction::forward;
  const int64_t pairs = std::ssize(rotary.frequencies);
  const int64_t element_bytes = size_of(qkv.dtype);
  const auto rotate_head = machine.simd->rows(qkv.dtype).rotate_halves;
  const int64_t entries = round_up(rotary.head_size / 2, kMostLanes);
  const RopeTable table(rope_turns(rotary, entries), machine);
  const Split split(machine.threads, qkv.rows(), qkv.columns());
  Scratch scratch;
  const Scratch::Arrays cosines = scratch.reserve(split.parts(), 2 * entries);
  const Scratch::Arrays sines = scratch.reserve(split.parts(), 2 * entries);

  const auto run = [=](const Instruction& call) {
    const auto& operands = packs ? call.inputs : call.outputs;
    const std::array parts{Matrix(operands[Op::kQueries]), Matrix(operands[Op::kKeys]), Matrix(operands[Op::kValues])};
    const Matrix packed(packs ? call.outputs[0] : call.inputs[0]);
    const int32_t* positions = data<int32_t>(call.inputs.end()[-2]);
    const int32_t* lengths = data<int32_t>(call.inputs.back());
    split.for_each([&](int thread, int64_t t) {
      const CosSin cos_sin{cosines.of(call, thread), sines.of(call, thread)};
      const int32_t position = std::max(positions[t], 0);
      const bool is_long =
          position >= rotary.original_context || (lengths != nullptr && lengths[t] > rotary.original_context);
      const int64_t first = is_long ? entries : 0;
      table.at(position, {first, first + pairs}, cos_sin);
      // The table gives each pair twice, first with the sine that rotates back.
      for (int64_t j = 0; j < pairs; ++j) {
        cos_sin.cosines[j] = rotary.scale * cos_sin.cosines[2 * j];
        cos_sin.sines[j] = rotary.scale * cos_sin.sines[2 * j + (packs ? 1 : 0)];
      }
      const auto move = [&](int part, int64_t start, bool rotates) {
        std::byte* source = parts[part].at(t);
        std::byte* target = packed.at(t, start);
        if (!packs) std::swap(source, target);
        const int64_t bytes = parts[part].columns() * element_bytes;
        if (!rotates || 2 * pairs < rotary.head_size) std::copy_n(source, bytes, target);
        for (int64_t head = 0; rotates && head < bytes; head += rotary.head_size * element_bytes) {
          rotate_head(source + head, cos_sin.cosines, cos_sin.sines, target + head, pairs);
        }
      };
      const int64_t width = parts[Op::kQueries].columns();
      move(Op::kValues, width + parts[Op::kKeys].columns(), false);
      move(Op::kKeys, width, true);
      if (const int32_t contexts = position / rotary.original_context; contexts > 0) {
        const float growth = 1 + rotary.query_growth * std::log1p(static_cast<float>(contexts));
        for (int64_t j = 0; j < pairs; ++j) {
          cos_sin.cosines[j] *= growth;
          cos_sin.sines[j] *= growth;
        }
      }
      move(Op::kQueries, 0, true);
    });
  };
  return {run, scratch.bytes()};
}

}  // namespace

Kernel prepare(const op::Rotary& rotary, const Instruction& plan, Machine machine) {
  return rotate(rotary, Direction::forward, plan.outputs[0], machine);
}

Kernel prepare(const op::RotaryGrad& grad, const Instruction& plan, Machine machine) {
  return rotate(grad.rotary, Direction::back, plan.inputs[0], machine);
}

}  // namespace whelp::cpu
