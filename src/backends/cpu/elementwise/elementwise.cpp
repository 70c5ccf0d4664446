#include "backends/cpu/runtime/kernels.h"

// Memory bounds all of these but GELU, which an exp and a division bound.

namespace whelp::cpu {
namespace {

/// Applies a routine to the whole of two inputs and an output, as if each were one long row.
Kernel binary(void (*routine)(const void*, const void*, void*, int64_t), const Instruction& plan, Machine machine) {
  const Split split(machine.threads, plan.outputs[0].elements(), 1, kLineFloats);
  return {[=](const Instruction& call) {
    const Matrix a(call.inputs[0]);
    const Matrix b(call.inputs[1]);
    const Matrix y(call.outputs[0]);
    split.run(
        [&](int, Range own) { routine(a.element(own.begin), b.element(own.begin), y.element(own.begin), own.size()); });
  }};
}

}  // namespace

Kernel prepare(const op::Zeros&, const Instruction& plan, Machine machine) {
  const Split split(machine.threads, plan.outputs[0].elements(), 1, kLineFloats);
  return {[=](const Instruction& call) {
    const Matrix y(call.outputs[0]);
    split.run([&](int, Range own) { y.zero(0, own.begin, own.size()); });
  }};
}

Kernel prepare(const op::Add&, const Instruction& plan, Machine machine) {
  return binary(machine.simd->rows(plan.outputs[0].dtype).add, plan, machine);
}

Kernel prepare(const op::GeluGrad&, const Instruction& plan, Machine machine) {
  return binary(machine.simd->rows(plan.outputs[0].dtype).gelu_grad, plan, machine);
}

Kernel prepare(const op::Gelu&, const Instruction& plan, Machine machine) {
  const auto gelu = machine.simd->rows(plan.outputs[0].dtype).gelu;
  const Split split(machine.threads, plan.outputs[0].elements(), 1, kLineFloats);
  return {[=](const Instruction& call) {
    const Matrix x(call.inputs[0]);
    const Matrix y(call.outputs[0]);
    split.run([&](int, Range own) { gelu(x.element(own.begin), y.element(own.begin), own.size()); });
  }};
}

Kernel prepare(const op::Dropout& dropout, const Instruction& plan, Machine machine) {
  const auto drop = machine.simd->rows(plan.outputs[0].dtype).dropout;
  const Split split(machine.threads, plan.outputs[0].rows(), plan.outputs[0].columns());
  return {[=, site = dropout.site](const Instruction& call) {
    const Matrix x(call.inputs[0]);
    const Matrix y(call.outputs[0]);
    const DropoutKey key = *data<DropoutKey>(call.inputs[1]);
    split.for_each(
        [&](int, int64_t r) { drop(x.at(r), site.row(key, r), site.scale(), nullptr, y.at(r), y.columns()); });
  }};
}

Kernel prepare(const op::SumRows&, const Instruction& plan, Machine machine) {
  const auto add_to = machine.simd->rows(plan.inputs[0].dtype).add_to;
  const Split split(machine.threads, plan.inputs[0].rows(), plan.inputs[0].columns());
  Scratch scratch;
  const ColumnSums sums(scratch, split.parts(), plan.inputs[0].columns());
  const auto run = [=](const Instruction& call) {
    const Matrix x(call.inputs[0]);
    split.run([&](int part, Range rows) {
      float* own = sums.start(call, part);
      for (int64_t r = rows.begin; r < rows.end; ++r) add_to(x.at(r), own, x.columns());
    });
    sums.finish(call, *machine.simd, call.outputs[0]);
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
