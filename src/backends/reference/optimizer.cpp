#include <cmath>
#include <limits>

#include "backends/reference/kernels.h"

namespace whelp::reference {

void run(const op::GradientClip& clip, const Instruction& call) {
  double squares = 0;
  for (const Operand& gradient : call.inputs) {
    for (const double g : load(gradient).values) squares += g * g;
  }
  const bool found_inf = !(squares <= std::numeric_limits<float>::max());
  const double norm = found_inf ? std::numeric_limits<double>::infinity() : std::sqrt(squares);
  const bool clipped = clip.max_norm > 0 && !found_inf && norm > clip.max_norm;
  Array verdict(call.outputs[0]);
  verdict.values = {clipped ? clip.max_norm / (norm + 1e-6) : 1, norm, found_inf ? 1.0 : 0.0};
  store(verdict, call.outputs[0]);
}

void run(const op::AdamW& adamw, const Instruction& call) {
  using Op = op::AdamW;
  const auto verdict = *reinterpret_cast<const op::ClipVerdict*>(host_pointer(call.inputs[Op::kVerdict].address()));
  if (verdict.found_inf != 0) return;
  const double rate = load(call.inputs[Op::kRate])[0];
  Array count = load(call.inputs[Op::kCount]);
  const double t = ++count[0];
  store(count, call.inputs[Op::kCount]);

  for (size_t index = 0; index < adamw.weight_decay.size(); ++index) {
    const auto tensor = std::span(call.inputs).subspan(Op::kFirstTensor + index * Op::kInputsPerTensor);
    const Array gradient = load(tensor[Op::kGradient]);
    Array weight = load(tensor[Op::kWeight]);
    Array m = load(tensor[Op::kM]);
    Array v = load(tensor[Op::kV]);
    for (int64_t i = 0; i < weight.size(); ++i) {
      const double g = verdict.factor * gradient[i];
      m[i] = adamw.beta1 * m[i] + (1 - adamw.beta1) * g;
      v[i] = adamw.beta2 * v[i] + (1 - adamw.beta2) * g * g;
      const double m_hat = m[i] / (1 - std::pow(adamw.beta1, t));
      const double v_hat = v[i] / (1 - std::pow(adamw.beta2, t));
      weight[i] =
          weight[i] * (1 - rate * adamw.weight_decay[index]) - rate * m_hat / (std::sqrt(v_hat) + adamw.epsilon);
    }
    store(weight, tensor[Op::kWeight]);
    store(weight, tensor[Op::kCopy]);
    store(m, tensor[Op::kM]);
    store(v, tensor[Op::kV]);
  }
}

}  // namespace whelp::reference
