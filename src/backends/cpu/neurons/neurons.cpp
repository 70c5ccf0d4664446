#include <numeric>

#include "backends/cpu/attention/rope_table.h"
#include "backends/cpu/gemm/local_gemm.h"
#include "core/rotation.h"

// The passes over neuron tensors are memory-bound, and the matmuls compute-bound.

namespace whelp::cpu {
namespace {

/// Of a head's neurons. Their cosines and sines stay in the L1 cache while every head uses them.
constexpr int64_t kPieceNeurons = 1024;

/// Goes through a neuron tensor by tokens and by pieces of a head, and works out the angles once for all heads.
class Rotation {
 public:
  Rotation(const op::ReluRotate& rotation, const Operand& tensor, Scratch& scratch, Machine machine)
      : pieces(machine.threads, tensor.rows(), tensor.columns() / rotation.heads, kPieceNeurons, rotation.heads + 1),
        heads_(rotation.heads),
        table_(turns_per_position(pieces.columns / 2, rotation.base), machine),
        cosines_(scratch.reserve(pieces.split.parts(), kPieceNeurons)),
        sines_(scratch.reserve(pieces.split.parts(), kPieceNeurons)) {}

  /// Calls visit(piece, its first column in one head, cos_sin) for each head.
  template <typename Visitor>
  void for_each(const Instruction& call, const int32_t* positions, Visitor visit) const {
    pieces.for_each([&](int part, const Piece& piece) {
      const CosSin cos_sin{cosines_.of(call, part), sines_.of(call, part)};
      table_.at(positions[piece.row], {piece.columns.begin / 2, piece.columns.end / 2}, cos_sin);
      for (int64_t head = 0; head < heads_; ++head) visit(piece, head * pieces.columns + piece.columns.begin, cos_sin);
    });
  }

  RowPieces pieces;

 private:
  int heads_;
  RopeTable table_;
  Scratch::Arrays cosines_, sines_;
};

}  // namespace

Kernel prepare(const op::HeadMatmul& matmul, const Instruction& plan, Machine machine) {
  using Result = op::HeadMatmul::Result;
  const int heads = matmul.heads;
  const Operand& tensor = matmul.result == Result::neurons ? plan.outputs[0] : plan.inputs[0];
  const int64_t tokens = tensor.rows();
  const int64_t neurons = tensor.columns() / heads;
  const int64_t width = plan.inputs[1].columns();

  if (matmul.result == Result::neurons) {
    return batched_gemm(heads, tokens, neurons, width, machine, [=](const Instruction& call, int64_t head) {
      return Operands{View(call.inputs[0]).of_head(head, heads), View(call.inputs[1]).from(head * neurons).transposed(),
                      View(call.outputs[0]).from(0, head * neurons)};
    });
  }
  if (matmul.result == Result::vectors) {
    return batched_gemm(heads, tokens, width, neurons, machine, [=](const Instruction& call, int64_t head) {
      return Operands{View(call.inputs[0]).from(0, head * neurons), View(call.inputs[1]).from(head * neurons),
                      View(call.outputs[0]).of_head(head, heads)};
    });
  }
  return batched_gemm(heads, neurons, width, tokens, machine, [=](const Instruction& call, int64_t head) {
    return Operands{View(call.inputs[0]).from(0, head * neurons).transposed(),
                    View(call.inputs[1]).of_head(head, heads), View(call.outputs[0]).from(head * neurons)};
  });
}

Kernel prepare(const op::ReluRotate& rotation, const Instruction& plan, Machine machine) {
  using Op = op::ReluRotate;
  const auto rotate = machine.neurons->rows(plan.inputs[Op::kU].dtype).relu_rotate;
  Scratch scratch;
  const Rotation walk(rotation, plan.inputs[Op::kU], scratch, machine);
  const Scratch::Arrays piece_counts = scratch.reserve<int64_t>(1, walk.pieces.count);

  const auto run = [=](const Instruction& call) {
    const Matrix u(call.inputs[Op::kU]);
    const Matrix keys(call.outputs[Op::kKeys]);
    const int32_t* positions = data<int32_t>(call.inputs[Op::kPositions]);
    float* fired = data<float>(call.outputs[Op::kFired]);
    int64_t* counts = piece_counts.of<int64_t>(call);
    if (fired != nullptr) std::fill_n(counts, walk.pieces.count, 0);

    walk.for_each(call, positions, [&](const Piece& piece, int64_t column, CosSin cos_sin) {
      const int64_t count = rotate(u.at(piece.row, column), cos_sin, keys.at(piece.row, column), piece.columns.size());
      if (fired != nullptr) counts[piece.index] += count;
      if (positions[piece.row] < 0) keys.zero(piece.row, column, piece.columns.size());
    });
    for (int64_t t = 0; fired != nullptr && t < call.inputs[Op::kU].rows(); ++t, counts += walk.pieces.per_row) {
      fired[t] =
          static_cast<float>(std::reduce(counts, counts + walk.pieces.per_row)) / static_cast<float>(u.columns());
    }
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::ReluRotateGrad& grad, const Instruction& plan, Machine machine) {
  using Op = op::ReluRotateGrad;
  const auto rotate_back = machine.neurons->rows(plan.inputs[Op::kU].dtype).relu_rotate_grad;
  Scratch scratch;
  const Rotation walk(grad.rotation, plan.inputs[Op::kU], scratch, machine);

  const auto run = [=](const Instruction& call) {
    const Matrix dkeys(call.inputs[Op::kDkeys]);
    const Matrix u(call.inputs[Op::kU]);
    const Matrix du(call.outputs[0]);
    const int32_t* positions = data<int32_t>(call.inputs[Op::kPositions]);
    const bool adds = call.outputs[0].accumulate;
    walk.for_each(call, positions, [&](const Piece& piece, int64_t column, CosSin cos_sin) {
      const int64_t t = piece.row;
      if (positions[t] >= 0) {
        rotate_back(dkeys.at(t, column), u.at(t, column), cos_sin, adds, du.at(t, column), piece.columns.size());
      } else if (!adds) {
        du.zero(t, column, piece.columns.size());
      }
    });
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::ReluGate& gate, const Instruction& plan, Machine machine) {
  using Op = op::ReluGate;
  const auto apply = machine.neurons->rows(plan.outputs[0].dtype).relu_gate;
  const RowPieces pieces(machine.threads, plan.outputs[0].rows(), plan.outputs[0].columns(), 4 * kPieceNeurons);
  return {[=, site = gate.dropout](const Instruction& call) {
    const Matrix v(call.inputs[Op::kV]);
    const Matrix u(call.inputs[Op::kU]);
    const Matrix y(call.outputs[0]);
    const DropoutKey* key = data<DropoutKey>(call.inputs[Op::kKey]);
    pieces.for_each([&](int, const Piece& piece) {
      const auto& [index, t, columns] = piece;
      DropoutRow mask = site.active() ? site.row(*key, t) : DropoutRow{};
      mask.offset += static_cast<uint32_t>(columns.begin / 2);
      apply(v.at(t, columns.begin), u.at(t, columns.begin), mask, site.scale(), y.at(t, columns.begin), columns.size());
    });
  }};
}

Kernel prepare(const op::ReluGateGrad& grad, const Instruction& plan, Machine machine) {
  using Op = op::ReluGateGrad;
  const auto apply = machine.neurons->rows(plan.inputs[Op::kY].dtype).relu_gate_grad;
  const Split split(machine.threads, plan.inputs[Op::kY].elements(), 1, kLineFloats);
  return {[=](const Instruction& call) {
    split.run([&](int, Range own) {
      const auto of = [&](const Operand& operand) { return Matrix(operand).element(own.begin); };
      apply(of(call.inputs[Op::kDy]), of(call.inputs[Op::kU]), of(call.inputs[Op::kY]), grad.dropout_scale,
            of(call.outputs[Op::kDu]), of(call.outputs[Op::kDv]), own.size());
    });
  }};
}

}  // namespace whelp::cpu
