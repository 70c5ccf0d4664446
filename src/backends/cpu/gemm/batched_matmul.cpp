#include "backends/cpu/runtime/kernels.h"

// The matrices take turns. All the threads compute one matmul in f32, and then round it with its addend.

namespace whelp::cpu {
namespace {

using Op = op::BatchedMatmul;

Operand matrix_at(Address address, DType dtype, const Operand& batch) {
  Operand matrix;
  static_cast<TensorType&>(matrix) = {dtype, {batch.shape[1], batch.shape[2]}};
  matrix.pieces = {address};
  matrix.present = true;
  return matrix;
}

/// The matmul of the first two matrices, into a place in the scratch.
Instruction first_matmul(const Op& batched, const Instruction& call, int64_t sums_offset) {
  const Operand& a = call.inputs[Op::kA];
  const Operand& b = call.inputs[Op::kB];
  const Address sums{call.scratch.buffer, call.scratch.offset + sums_offset};
  return {.op = batched.layout,
          .inputs = {matrix_at(a.address(), a.dtype, a), matrix_at(b.address(), b.dtype, b), {}},
          .outputs = {matrix_at(sums, DType::f32, call.outputs[0])},
          .scratch = call.scratch};
}

void move_to_next(Operand& matrix) { matrix.pieces.front().offset += matrix.elements() * size_of(matrix.dtype); }

}  // namespace

Kernel prepare(const op::BatchedMatmul& batched, const Instruction& plan, Machine machine) {
  const int64_t size = plan.outputs[0].shape[1] * plan.outputs[0].shape[2];
  const Kernel gemm = prepare(batched.layout, first_matmul(batched, plan, 0), machine);
  const auto blend = machine.simd->rows(plan.outputs[0].dtype).blend;
  const Split split(machine.threads, size, 1, kLineFloats);
  Scratch scratch;
  scratch.reserve<std::byte>(1, gemm.scratch_bytes);  // at the start, where it looks for them
  const Scratch::Arrays sums = scratch.reserve(1, size);

  const auto run = [=](const Instruction& call) {
    const Matrix addend(call.inputs[Op::kAddend]);
    const Matrix y(call.outputs[0]);
    Instruction current = first_matmul(batched, call, sums.offset);
    for (int64_t first = 0; first < call.outputs[0].elements(); first += size) {
      gemm.run(current);
      split.run([&](int, Range own) {
        blend(sums.of(call) + own.begin, batched.factor, addend ? addend.element(first + own.begin) : nullptr,
              batched.addend_factor, y.element(first + own.begin), own.size());
      });
      move_to_next(current.inputs[op::Matmul::kA]);
      move_to_next(current.inputs[op::Matmul::kB]);
    }
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
