#include "backends/cpu/attention/rope_table.h"
#include "core/rotation.h"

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
  const RopeTable table(turns_per_position(rotary.frequencies), machine);
  const Split split(machine.threads, qkv.rows(), qkv.columns());
  Scratch scratch;
  const Scratch::Arrays cosines = scratch.reserve(split.parts(), 2 * round_up(pairs, kMostLanes));
  const Scratch::Arrays sines = scratch.reserve(split.parts(), 2 * round_up(pairs, kMostLanes));

  const auto run = [=](const Instruction& call) {
    const auto& operands = packs ? call.inputs : call.outputs;
    const std::array parts{Matrix(operands[Op::kQueries]), Matrix(operands[Op::kKeys]), Matrix(operands[Op::kValues])};
    const Matrix packed(packs ? call.outputs[0] : call.inputs[0]);
    const int32_t* positions = data<int32_t>(call.inputs.back());
    split.for_each([&](int thread, int64_t t) {
      const CosSin cos_sin{cosines.of(call, thread), sines.of(call, thread)};
      table.at(std::max(positions[t], 0), {0, pairs}, cos_sin);
      // The table gives each pair twice, first with the sine that rotates back.
      for (int64_t j = 0; j < pairs; ++j) {
        cos_sin.cosines[j] = cos_sin.cosines[2 * j];
        cos_sin.sines[j] = cos_sin.sines[2 * j + (packs ? 1 : 0)];
      }
      int64_t start = 0;
      for (const int part : {Op::kQueries, Op::kKeys, Op::kValues}) {
        std::byte* source = parts[part].at(t);
        std::byte* target = packed.at(t, start);
        if (!packs) std::swap(source, target);
        const int64_t bytes = parts[part].columns() * element_bytes;
        start += parts[part].columns();
        if (part == Op::kValues) {
          std::copy_n(source, bytes, target);
          continue;
        }
        for (int64_t head = 0; head < bytes; head += 2 * pairs * element_bytes) {
          rotate_head(source + head, cos_sin.cosines, cos_sin.sines, target + head, pairs);
        }
      }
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
