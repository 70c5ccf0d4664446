#include "backends/cpu/gemm/local_gemm.h"

// Compute-bound. The scores have a row for each head vector, with zeros for the tokens that it does not see.

namespace whelp::cpu {
namespace {

/// The most tokens in a task. Its matmul with the values leaves out the later ones.
constexpr int64_t kBandTokens = 256;

struct Sizes {
  Sizes(int head_count, int64_t sequence_length, const Instruction& plan)
      : heads(head_count),
        length(sequence_length),
        sequences(plan.inputs[0].rows() / length),
        neurons(plan.inputs[0].columns() / heads),
        width(plan.inputs[1].columns()) {}

  /// The tokens in a task, such that `walks` walks along a sequence give every thread one.
  [[nodiscard]] int64_t band(int64_t walks, int threads) const {
    return std::min(kBandTokens, round_up(ceil_div(length, ceil_div(threads, walks)), kLineFloats));
  }

  int64_t heads, length, sequences, neurons, width;
};

/// Finds one head of one sequence in each kind of tensor.
struct Head {
  Head(const Sizes& all, int64_t task) : sizes(all), sequence(task / all.heads), index(task % all.heads) {}

  [[nodiscard]] int64_t first_token() const { return sequence * sizes.length; }
  [[nodiscard]] View neurons(const Operand& x) const { return View(x).from(first_token(), index * sizes.neurons); }
  [[nodiscard]] View values(const Operand& x) const { return View(x).from(first_token()); }
  [[nodiscard]] View vectors(const Operand& x) const { return View(x).of_head(index, sizes.heads).from(first_token()); }
  [[nodiscard]] View state(const Operand& x) const {
    return View(x).from((sequence * sizes.heads + index) * sizes.neurons);
  }

  /// Zeroes the scores of the tokens that some rows do not see.
  void mask(const View& scores, Range rows, const Operand& positions) const {
    for (int64_t t = rows.begin; t < rows.end; ++t) {
      const int64_t seen = positions ? std::clamp<int64_t>(data<int32_t>(positions)[first_token() + t], 0, t) : t;
      std::fill(scores.from(t).data, scores.from(t, t - seen).data, std::byte{0});
      std::fill(scores.from(t, t).data, scores.from(t, sizes.length).data, std::byte{0});
    }
  }

  const Sizes& sizes;
  int64_t sequence, index;
};

/// Copies what is below the diagonal above it.
void mirror(Floats square, int64_t side) {
  Range{0, side}.for_each_piece(kLineFloats, [&](Range rows) {
    for (int64_t s = 0; s < rows.end; ++s) {
      for (int64_t t = std::max(rows.begin, s + 1); t < rows.end; ++t) square[s][t] = square[t][s];
    }
  });
}

}  // namespace

Kernel prepare(const op::LinearAttention& attention, const Instruction& plan, Machine machine) {
  using Op = op::LinearAttention;
  const Sizes s(attention.heads, attention.length, plan);
  const int64_t walks = s.sequences * s.heads;
  const RowPieces bands(machine.threads, walks, s.length, s.band(walks, machine.threads),
                        s.neurons * (s.length + s.width) / 16);
  Scratch scratch;
  const LocalGemm multiply(scratch, bands.split.parts(), machine);

  const auto run = [=](const Instruction& call) {
    bands.for_each_in_turn([&](int part, const Piece& band) {
      const Head head(s, band.row);
      const auto [first, end] = band.columns;
      const int64_t count = end - first;
      const View keys = head.neurons(call.inputs[Op::kKeys]);
      const View scores = head.vectors(call.outputs[Op::kScores]);
      const View o = head.vectors(call.outputs[Op::kO]).from(first);
      multiply(call, part,
               {keys.from(first), keys.transposed(), scores.from(first), count, end, s.neurons, false, first});
      head.mask(scores, band.columns, call.inputs[Op::kPositions]);
      multiply(call, part, {scores.from(first), head.values(call.inputs[Op::kValues]), o, count, s.width, end});
      if (const Operand& state = call.inputs[Op::kState]) {
        multiply(call, part, {keys.from(first), head.state(state), o, count, s.width, s.neurons, true});
      }
    });
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::LinearAttentionGrad& grad, const Instruction& plan, Machine machine) {
  using Op = op::LinearAttentionGrad;
  const Sizes s(grad.attention.heads, grad.attention.length, plan);
  const Split heads(machine.threads, s.sequences * s.heads, s.length * s.neurons * (s.length + s.width) / 16);
  const RowPieces bands(machine.threads, s.sequences, s.length, s.band(s.sequences, machine.threads),
                        s.heads * s.length * s.width / 16);
  const int64_t stride = round_up(s.length, 2 * kLineFloats) + kLineFloats;  // an odd number of cache lines
  Scratch scratch;
  const LocalGemm multiply(scratch, std::max(heads.parts(), bands.split.parts()), machine);
  const Scratch::Arrays score_gradients = scratch.reserve(heads.parts(), s.length * stride);

  const auto run = [=](const Instruction& call) {
    // A key is a query too, so one matmul with the scores' gradient and its transpose gives both its parts.
    heads.for_each_in_turn([&](int part, int64_t task) {
      const Head head(s, task);
      const View d_o = head.vectors(call.inputs[Op::kDo]);
      const View dkeys = head.neurons(call.outputs[Op::kDkeys]);
      const View dscores(Floats{score_gradients.of(call, part), stride});
      const View values = head.values(call.inputs[Op::kValues]);
      multiply(call, part, {d_o, values.transposed(), dscores, s.length, s.length, s.width, false, 0});
      head.mask(dscores, {0, s.length}, call.inputs[Op::kPositions]);
      mirror(dscores.floats(), s.length);
      multiply(call, part, {dscores, head.neurons(call.inputs[Op::kKeys]), dkeys, s.length, s.neurons, s.length});
      if (const Operand& state = call.inputs[Op::kState]) {
        multiply(call, part, {d_o, head.state(state).transposed(), dkeys, s.length, s.neurons, s.width, true});
      }
    });
    // All heads of all later tokens are consecutive rows, so one matmul sums over them.
    bands.for_each_in_turn([&](int part, const Piece& band) {
      const int64_t first = band.columns.begin;
      const int64_t token = band.row * s.length + first;
      multiply(call, part,
               {View(call.inputs[Op::kScores]).from(token * s.heads, first).transposed(),
                View(call.inputs[Op::kDo]).from(token * s.heads), View(call.outputs[Op::kDvalues]).from(token),
                band.columns.size(), s.width, (s.length - first) * s.heads});
    });
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::KeyValueSums& sums, const Instruction& plan, Machine machine) {
  const Sizes s(sums.heads, sums.length, plan);
  const auto describe = [=](const Instruction& call, int64_t task) {
    const Head head(s, task);
    return Operands{head.neurons(call.inputs[0]).transposed(), head.values(call.inputs[1]),
                    head.state(call.outputs[0])};
  };
  return batched_gemm(s.sequences * s.heads, s.neurons, s.width, s.length, machine, describe);
}

}  // namespace whelp::cpu
