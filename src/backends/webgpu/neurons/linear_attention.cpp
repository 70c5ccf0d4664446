#include <algorithm>

#include "backends/webgpu/gemm/gemm.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"

// BDH's matmuls for each head. Scores lie as head vectors do: a row for each token and head, which is 0 wherever the
// token does not look.

namespace whelp::webgpu {
namespace {

using Triangle = Gemm::Triangle;

constexpr op::Matmul kTransposeA{.transpose_a = true};
constexpr op::Matmul kTransposeB{.transpose_b = true};

/// Some sequences, and how each kind of tensor holds a matrix for each of their heads.
struct Heads {
  Heads(const Operand& neuron_tensor, int64_t head_count, int64_t tokens)
      : sequences{0, neuron_tensor.rows() / tokens, neuron_tensor.rows() / tokens},
        count(head_count),
        length(tokens),
        neurons(neuron_tensor.columns() / head_count) {}

  [[nodiscard]] Box box(int64_t m, int64_t n, int64_t k) const {
    Box result = box_of({1, count, m, n, k});
    result[kSequence] = sequences;
    return result;
  }

  /// A neuron tensor, head vectors or scores, with a row for each token. A head has `size` columns.
  [[nodiscard]] Matrices side_by_side(const Operand& tensor, int64_t size) const {
    return {tensor, length * count * size, size, count * size};
  }
  [[nodiscard]] Matrices neuron_tensor(const Operand& tensor) const { return side_by_side(tensor, neurons); }
  [[nodiscard]] Matrices vectors(const Operand& tensor) const { return side_by_side(tensor, tensor.columns()); }
  [[nodiscard]] Matrices values(const Operand& tensor) const { return {tensor, length * tensor.columns()}; }
  /// Or a neuron matrix, if all the tokens are one sequence.
  [[nodiscard]] Matrices state(const Operand& tensor) const {
    return {tensor, count * neurons * tensor.columns(), neurons * tensor.columns()};
  }

  Run sequences;
  int64_t count, length, neurons;
};

/// `scores` starts with the first of the sequences.
void mask(Lowering& out, const Heads& heads, const Operand& scores, const Operand& positions) {
  for (const Run& rows : runs(scores.rows(), {&scores})) {
    out.kernels.push_back(
        {.shader = "mask_scores",
         .buffers = {{"scores", rows.of(scores)}, {"positions", whole(positions)}},
         .parameters = {{"count", rows.count * heads.length},
                        {"first_row", heads.sequences.first * heads.length * heads.count + rows.first},
                        {"heads", heads.count},
                        {"length", heads.length}},
         .workgroups = ceil_div(rows.count * heads.length, 256)});
  }
}

/// Through the gradients of the scores, which the scratch holds for these sequences.
void find_key_gradients(Lowering& out, const Heads& heads, const Instruction& call) {
  using Op = op::LinearAttentionGrad;
  const Operand& values = call.inputs[Op::kValues];
  const int64_t length = heads.length;
  const TensorType type{DType::f32, {heads.sequences.count * length * heads.count, length}};
  const Operand scratch{{type, type.bytes(), {out.scratch(type.elements()).address}}, true};
  Matrices dscores = heads.vectors(scratch);
  dscores.start = -heads.sequences.first * dscores.sequence_stride;

  multiply(out, {heads.box(length, length, values.columns()), kTransposeB, heads.vectors(call.inputs[Op::kDo]),
                 heads.values(values), dscores, Triangle::lower_result});
  mask(out, heads, scratch, call.inputs[Op::kPositions]);

  // A key is both the query of its own token and the key of later ones.
  const Box box = heads.box(length, heads.neurons, length);
  const Matrices keys = heads.neuron_tensor(call.inputs[Op::kKeys]);
  const Matrices dkeys = heads.neuron_tensor(call.outputs[Op::kDkeys]);
  multiply(out, {box, {}, dscores, keys, dkeys, Triangle::lower_a});
  multiply(out, {box, kTransposeA, dscores, keys, dkeys, Triangle::upper_a, true});
}

}  // namespace

void lower(Lowering& out, const op::HeadMatmul& matmul, const Instruction& call) {
  using Result = op::HeadMatmul::Result;
  const Operand& a = call.inputs[0];
  const Operand& b = call.inputs[1];
  const Operand& result = call.outputs[0];
  const Operand& neuron_tensor = matmul.result == Result::neurons ? result : a;
  const int64_t tokens = neuron_tensor.rows();
  const int64_t width = b.columns();
  const Heads heads(neuron_tensor, matmul.heads, tokens);
  const Matrices neurons = heads.neuron_tensor(neuron_tensor);
  if (matmul.result == Result::neurons) {
    multiply(out, {heads.box(tokens, heads.neurons, width), kTransposeB, heads.vectors(a), heads.state(b), neurons});
  } else if (matmul.result == Result::vectors) {
    multiply(out, {heads.box(tokens, width, heads.neurons), {}, neurons, heads.state(b), heads.vectors(result)});
  } else {
    multiply(out,
             {heads.box(heads.neurons, width, tokens), kTransposeA, neurons, heads.vectors(b), heads.state(result)});
  }
}

void lower(Lowering& out, const op::LinearAttention& attention, const Instruction& call) {
  using Op = op::LinearAttention;
  const Operand& values = call.inputs[Op::kValues];
  const int64_t length = attention.length;
  const Heads heads(call.inputs[Op::kKeys], attention.heads, length);
  const Matrices keys = heads.neuron_tensor(call.inputs[Op::kKeys]);
  const Matrices scores = heads.vectors(call.outputs[Op::kScores]);
  const Matrices o = heads.vectors(call.outputs[Op::kO]);
  multiply(out, {heads.box(length, length, heads.neurons), kTransposeB, keys, keys, scores, Triangle::lower_result});
  mask(out, heads, scores.tensor, call.inputs[Op::kPositions]);
  multiply(out, {heads.box(length, values.columns(), length), {}, scores, heads.values(values), o, Triangle::lower_a});
  if (const Operand& state = call.inputs[Op::kState]) {
    multiply(out, {.box = heads.box(length, values.columns(), heads.neurons),
                   .a = keys,
                   .b = heads.state(state),
                   .result = o,
                   .accumulate = true});
  }
}

void lower(Lowering& out, const op::LinearAttentionGrad& grad, const Instruction& call) {
  using Op = op::LinearAttentionGrad;
  const Operand& scores = call.inputs[Op::kScores];
  const Operand& d_o = call.inputs[Op::kDo];
  const int64_t length = grad.attention.length;
  const int64_t width = d_o.columns();
  const Heads heads(call.inputs[Op::kKeys], grad.attention.heads, length);

  const int64_t sequence_bytes = scores.bytes() / heads.sequences.total;
  if (sequence_bytes > out.limits.binding_bytes) {
    refuse("a sequence of {} tokens is too long for this GPU's bindings: lower {}", length, option("context"));
  }
  Heads some = heads;
  for (const Run& run : runs(heads.sequences.total, {}, std::max<int64_t>(scores.piece_bytes / sequence_bytes, 1))) {
    some.sequences = run;
    find_key_gradients(out, some, call);
  }
  if (const Operand& state = call.inputs[Op::kState]) {
    multiply(out, {heads.box(length, heads.neurons, width), kTransposeB, heads.vectors(d_o), heads.state(state),
                   heads.neuron_tensor(call.outputs[Op::kDkeys]), Triangle::none, true});
  }

  // The heads share the values, so this sum runs over all of a sequence's rows.
  const int64_t rows = length * heads.count;
  multiply(out, {.box = box_of({heads.sequences.total, 1, length, width, rows}),
                 .layout = kTransposeA,
                 .a = {scores, rows * length},
                 .b = {d_o, rows * width},
                 .result = heads.values(call.outputs[Op::kDvalues])});
}

void lower(Lowering& out, const op::KeyValueSums& sums, const Instruction& call) {
  const Operand& values = call.inputs[1];
  const Heads heads(call.inputs[0], sums.heads, sums.length);
  multiply(out, {heads.box(heads.neurons, values.columns(), sums.length), kTransposeA,
                 heads.neuron_tensor(call.inputs[0]), heads.values(values), heads.state(call.outputs[0])});
}

}  // namespace whelp::webgpu
