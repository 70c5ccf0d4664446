#include "backends/webgpu/runtime/boxes.h"
#include "core/arithmetic.h"

// Sums of the rows of a matrix or a state, each times its neuron's activity. There are too few sums to fill a GPU, so
// groups of neurons leave parts of them in the scratch, as [sequences · heads, parts, width].

namespace whelp::webgpu {
namespace {

/// As in shaders/weighted_rows.wgsl.
constexpr int64_t kNeuronsPerPart = 256;
constexpr int64_t kColumnsPerWorkgroup = 32;

class Parts {
 public:
  /// The box's k counts neurons. Another kernel fills the last `extra` parts of each sum.
  Parts(Lowering& out, const Box& box, int64_t extra)
      : heads_(box[kHead].total),
        width_(box[kN].total),
        count_(ceil_div(box[kK].total, kNeuronsPerPart) + extra),
        scratch_(out.scratch(box[kSequence].total * heads_ * count_ * width_)) {}

  /// With the arguments of shaders/parts.wgsl.
  [[nodiscard]] Kernel kernel(const char* shader, const Box& box) const {
    return {.shader = shader,
            .buffers = {{"parts", scratch_}},
            .parameters = {{"first_sequence", box[kSequence].first},
                           {"first_head", box[kHead].first},
                           {"heads", box[kHead].count},
                           {"all_heads", heads_},
                           {"part_count", count_},
                           {"width", width_}},
            .flops = flops_of(box)};
  }

  /// And those of shaders/weighted_rows.wgsl.
  [[nodiscard]] Kernel rows_kernel(const char* shader, const Box& box, const View& weights, const View& matrix) const {
    const Run& neurons = box[kK];
    const int64_t parts = ceil_div(neurons.first + neurons.count, kNeuronsPerPart) - neurons.first / kNeuronsPerPart;
    Kernel result = kernel(shader, box);
    result.parameters.insert({{"first_neuron", neurons.first}, {"neurons", neurons.count}, {"own_parts", parts}});
    result.workgroups = box[kSequence].count * box[kHead].count * parts * ceil_div(width_, kColumnsPerWorkgroup);
    bind_view(result, "weights", weights, box);
    bind_view(result, "matrix", matrix, box);
    return result;
  }

  /// Parts are integers if there are scales.
  [[nodiscard]] Kernel add_up(const Operand& result, const Operand& scales, const Operand& matrix_scale) const {
    return {.shader = "weighted_totals",
            .buffers = {{"parts", scratch_},
                        {"scales", whole(scales)},
                        {"matrix_scale", whole(matrix_scale)},
                        {"result", whole(result)}},
            .parameters = {{"count", result.elements()},
                           {"part_count", count_},
                           {"width", width_},
                           {"exact_parts", op::IntegerMatmul::kExactTerms / kNeuronsPerPart},
                           {"rows_per_scale", scales ? result.rows() / scales.elements() : 1}},
            .workgroups = ceil_div(result.elements(), 64)};
  }

 private:
  int64_t heads_, width_, count_;
  Slice scratch_;
};

}  // namespace

void lower(Lowering& out, const op::NeuronSum& sum, const Instruction& call) {
  using Op = op::NeuronSum;
  const Operand& result = call.outputs[0];
  const View y{call.inputs[Op::kY], {call.inputs[Op::kY].columns(), 0, 0, 0, 1}};
  const View matrix{call.inputs[Op::kMatrix], {0, 0, 0, 0, call.inputs[Op::kMatrix].columns()}};
  const Box all = box_of({result.rows(), 1, 1, result.columns(), matrix.tensor.rows()});
  const Parts parts(out, all, 0);
  for (const Box& box : cut(all, {matrix, y})) {
    Kernel& kernel = out.kernels.emplace_back(parts.rows_kernel("neuron_sum", box, y, matrix));
    kernel.constants["PACKED"] = sum.bits > 0;
    kernel.parameters.insert({{"bits", sum.bits}, {"offset", sum.offset}});
  }
  out.kernels.push_back(parts.add_up(result, call.inputs[Op::kYScales], call.inputs[Op::kMatrixScale]));
}

void lower(Lowering& out, const op::RecurrentStep& step, const Instruction& call) {
  using Op = op::RecurrentStep;
  const Operand& values = call.inputs[Op::kValues];
  const Operand& scales = call.inputs[Op::kScales];
  const int64_t sequences = values.rows();
  const int64_t width = values.columns();
  const int64_t columns = call.inputs[Op::kKeys].columns();
  const int64_t neurons = columns / step.heads;
  const int64_t window = scales ? call.inputs[Op::kRecentKeys].rows() / sequences : 0;
  const View keys{call.inputs[Op::kKeys], {columns, neurons, 0, 0, 1}};
  const View state{call.inputs[Op::kState], {columns * width, neurons * width, 0, 0, width}};
  const Box all = box_of({sequences, step.heads, 1, width, neurons});
  const Parts parts(out, all, window);

  for (const Box& box : cut(all, {state, keys})) {
    Kernel& kernel = out.kernels.emplace_back(parts.rows_kernel("recurrent_step", box, keys, state));
    kernel.buffers.insert({{"scales", whole(scales)}, {"values", scales ? Slice{} : whole(values)}});
    kernel.parameters.insert({{"block", step.block},
                              {"first_block", state.first_in(box) / step.block},
                              {"within_block", state.first_in(box) % step.block}});
  }
  if (scales) {
    const View recent_keys{call.inputs[Op::kRecentKeys], {window * columns, neurons, columns}};
    for (const Box& box : cut(box_of({sequences, step.heads, window, 1, neurons}), {recent_keys, keys})) {
      Kernel& kernel = out.kernels.emplace_back(parts.kernel("recent_tokens", box));
      bind_view(kernel, "keys", keys, box);
      bind_view(kernel, "recent_keys", recent_keys, box);
      kernel.buffers.insert({{"values", whole(values)},
                             {"recent_values", whole(call.inputs[Op::kRecentValues])},
                             {"recent_count", whole(call.inputs[Op::kRecentCount])}});
      kernel.parameters.insert(
          {{"neurons", neurons}, {"window", window}, {"first_row", box[kM].first}, {"rows", box[kM].count}});
      kernel.workgroups = box[kSequence].count * box[kHead].count * box[kM].count;
    }
  }
  out.kernels.push_back(parts.add_up(call.outputs[0], {}, {}));
}

}  // namespace whelp::webgpu
