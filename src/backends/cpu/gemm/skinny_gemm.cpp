#include "backends/cpu/gemm/gemm.h"

namespace whelp::cpu {

/// Reading b bounds it, so each thread takes consecutive rows of b, which give it a part of every sum.
Kernel skinny_gemm(const Gemm& gemm, const Instruction& plan, Machine machine) {
  const int64_t m = gemm.m;
  const int64_t n = gemm.n;
  const int64_t k = gemm.k;
  const Operand& weights = plan.inputs[op::Matmul::kB];
  const RowRoutines& in = machine.simd->rows(weights.dtype);
  const RowRoutines& out = machine.simd->rows(plan.outputs[gemm.result].dtype);
  const Split multiplying(machine.threads, weights.rows(), weights.columns(), kLineFloats);
  const int terms = multiplying.parts();
  const Split finishing(machine.threads, n, m * terms, kLineFloats);
  Scratch scratch;
  const Scratch::Arrays f32_a = scratch.reserve(1, m * k);
  const Scratch::Arrays partial = scratch.reserve(terms, m * n);

  const auto run = [=, &in, &out](const Instruction& call) {
    const Matrix b(call.inputs[op::Matmul::kB]);
    const Matrix bias(call.inputs[op::Matmul::kBias]);
    const Matrix result(call.outputs[gemm.result]);
    float* a = f32_a.of(call);
    in.widen(data<void>(call.inputs[op::Matmul::kA]), a, m * k);

    multiplying.run([&](int part, Range own) {
      std::fill_n(partial.of(call, part), m * n, 0.F);
      in.mix_rows({{a + own.begin, k}, b.at(own.begin), n, {partial.of(call, part), n}, m, n, own.size()});
    });
    finishing.run([&](int, Range own) {
      for (int64_t r = 0; r < m; ++r) {
        const auto term = [&](int index) { return partial.of(call, index) + r * n + own.begin; };
        for (int index = 1; index < terms; ++index) machine.simd->f32.add_to(term(index), term(0), own.size());
        if (gemm.biased) out.add_to(bias.element(own.begin), term(0), own.size());
        if (call.outputs[gemm.result].accumulate) out.add_to(result.at(r, own.begin), term(0), own.size());
        out.narrow(term(0), 1, result.at(r, own.begin), own.size());
      }
    });
  };
  return {run, scratch.bytes()};
}

}  // namespace whelp::cpu
