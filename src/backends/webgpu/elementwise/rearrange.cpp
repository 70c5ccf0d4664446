#include <limits>

#include "backends/webgpu/runtime/lowering.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace whelp::webgpu {

/// Each piece of the result takes its elements from one piece of the source after another.
void lower(Lowering& out, const op::Rearrange& rearrange, const Instruction& call) {
  const Operand& x = call.inputs[0];
  const Operand& y = call.outputs[0];
  for (const Operand* tensor : {&x, &y}) {
    if (tensor->elements() > std::numeric_limits<uint32_t>::max()) {
      refuse("{} has too many elements for device webgpu to rearrange", format_as(*tensor));
    }
  }
  for (const Run& targets : runs(y.elements(), {&y})) {
    for (const Run& sources : runs(x.elements(), {&x})) {
      Kernel kernel{.shader = "rearrange",
                    .buffers = {{"x", sources.of(x)}, {"y", targets.of(y)}},
                    .parameters = {{"bits", 8 * size_of(x.dtype)},
                                   {"first_target", targets.first},
                                   {"targets", targets.count},
                                   {"first_source", sources.first},
                                   {"sources", sources.count}},
                    .workgroups = ceil_div(targets.count * size_of(y.dtype), 256 * kWordBytes)};
      for (int i = 0; const auto& [size, stride, taken] : rearrange.axes) {
        const std::string number = std::to_string(i++);
        kernel.parameters.insert({{"size_" + number, size}, {"stride_" + number, stride}, {"taken_" + number, taken}});
      }
      out.kernels.push_back(kernel);
    }
  }
}

}  // namespace whelp::webgpu
