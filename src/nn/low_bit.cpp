#include "nn/low_bit.h"

#include "graph/functions.h"
#include "nn/call.h"

namespace whelp::nn {

Value low_bit_linear(const Scope& scope, const Value& x, int64_t outputs, const Quantization& quantization) {
  Call call("low_bit_linear", scope, x);
  call.require_size("outputs", outputs, kMaxOutputs / call.rows().count);
  const Parameter matrix{.shape = {outputs, call.rows().width},
                         .init = {.deviation = LinearOptions{}.deviation},
                         .hidden = HiddenLayout::outputs_by_inputs,
                         .quantization = quantization,
                         .trainable = quantization.stored == Quantization::Stored::floats};
  call.claim(fmt::format("a low-bit linear layer from {} to {}", call.rows().width, outputs));
  call.label(call.step.scope);
  return call.gives({call.rows().count, outputs}, [=](const Site& site) {
    return matmul(site[0], (site.scope / "weight").parameter(matrix), {.transpose_b = true});
  });
}

}  // namespace whelp::nn
