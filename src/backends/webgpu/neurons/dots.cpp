#include <algorithm>

#include "backends/webgpu/runtime/boxes.h"
#include "core/arithmetic.h"

// Vectors, one for each token or head, times the rows of a matrix: all of them, or only those of neurons that fired.

namespace whelp::webgpu {
namespace {

/// As in shaders/integer_matmul.wgsl.
constexpr int64_t kTile = 64;
/// As in shaders/neuron_dots.wgsl.
constexpr int64_t kDotsPerWorkgroup = 32;

/// The operands of [tokens or tokens · heads, k] · [heads · n, k]ᵀ → [tokens, heads · n]
struct Dots {
  Dots(const Instruction& call, int64_t heads)
      : box(box_of({1, heads, call.outputs[0].rows(), call.inputs[1].rows() / heads, call.inputs[0].columns()})),
        x_heads(call.inputs[0].rows() / box[kM].total),
        x{call.inputs[0], {0, x_heads > 1 ? box[kK].total : 0, x_heads * box[kK].total}},
        matrix{call.inputs[1], {0, box[kN].total * call.inputs[1].columns(), 0, call.inputs[1].columns()}},
        result{call.outputs[0], {0, box[kN].total, call.outputs[0].columns(), 1}},
        x_scales(call.inputs[2]),
        matrix_scales(call.inputs[3]) {}

  /// With the arguments of shaders/dots.wgsl.
  [[nodiscard]] Kernel kernel(const char* shader, const Box& part) const {
    Kernel kernel{.shader = shader,
                  .buffers = {{"x_scales", whole(x_scales)}, {"matrix_scales", whole(matrix_scales)}},
                  .parameters = {{"m", part[kM].count},
                                 {"n", part[kN].count},
                                 {"k", part[kK].count},
                                 {"first_token", part[kM].first},
                                 {"first_head", part[kHead].first},
                                 {"x_heads", x_heads}},
                  .flops = flops_of(part)};
    if (x_scales) {
      kernel.parameters.insert({{"rows_per_scale", x.tensor.rows() / x_scales.elements()},
                                {"heads_per_scale", box[kHead].total / matrix_scales.elements()}});
    }
    bind_view(kernel, "x", x, part);
    bind_view(kernel, "matrix", matrix, part);
    bind_view(kernel, "result", result, part);
    return kernel;
  }

  Box box;
  int64_t x_heads;
  View x, matrix, result;
  const Operand& x_scales;
  const Operand& matrix_scales;
};

}  // namespace

void lower(Lowering& out, const op::IntegerMatmul& matmul, const Instruction& call) {
  const Dots dots(call, matmul.heads);
  for (Box box : cut(dots.box, {dots.matrix, dots.x, dots.result})) {
    for (const Run& terms : runs(box[kK].total, {}, op::IntegerMatmul::kExactTerms)) {
      box[kK] = terms;
      Kernel& kernel = out.kernels.emplace_back(dots.kernel("integer_matmul", box));
      kernel.parameters.insert({{"first_term", terms.first}, {"offset", matmul.a_offset}});
      kernel.workgroups = box[kHead].count * ceil_div(box[kM].count, kTile) * ceil_div(box[kN].count, kTile);
    }
  }
}

void lower(Lowering& out, const op::NeuronDots& matmul, const Instruction& call) {
  const Dots dots(call, matmul.heads);
  const View gate{call.inputs[op::NeuronDots::kWhere], dots.result.strides};
  for (const Box& box : cut(dots.box, {dots.matrix, dots.x, dots.result, gate})) {
    Kernel& kernel = out.kernels.emplace_back(dots.kernel("neuron_dots", box));
    bind_view(kernel, "gate", gate, box);
    kernel.parameters["bits"] = matmul.bits;
    kernel.workgroups = box[kHead].count * box[kM].count * ceil_div(box[kN].count, kDotsPerWorkgroup);
  }
}

}  // namespace whelp::webgpu
