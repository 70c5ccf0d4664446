#include <cmath>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/runtime/tensor_list.h"

// Every rule is memory-bound. A piece of the weights is rounded into the copy while it is still in cache.

namespace whelp::cpu {
namespace {

using Op = op::Update;

/// About how many arrays a rule goes through.
constexpr int64_t kWorkPerElement = 4;

TensorList weights_of(const op::Update& update, const Instruction& plan, Machine machine) {
  std::vector<int64_t> sizes(update.weight_decay.size());
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = updated_tensor(plan, i)[Op::kWeight].elements();
  return {sizes, machine.threads, kWorkPerElement};
}

bool is_skipped(const Instruction& call) { return *data<float>(call.inputs[Op::kFoundInf]) != 0; }

int32_t count_step(const Instruction& call) { return ++*data<int32_t>(call.inputs[Op::kCount]); }

UpdateRow row_of(const op::Update& update, const Instruction& call, size_t index, Range piece) {
  const auto tensor = updated_tensor(call, index);
  const auto at = [&](Op::TensorInput input) {
    return tensor[input] ? data<float>(tensor[input]) + piece.begin : nullptr;
  };
  return {.gradient = at(Op::kGradient),
          .weight = at(Op::kWeight),
          .m = at(Op::kM),
          .v = at(Op::kV),
          .count = piece.size(),
          .gradient_factor = *data<float>(call.inputs[Op::kFactor]),
          .lr = *data<float>(call.inputs[Op::kLearningRate]) * update.lr_factor,
          .decay = update.weight_decay[index]};
}

/// The pass that changes the weights.
class WeightPass {
 public:
  WeightPass(const op::Update& update, const Instruction& plan, Machine machine)
      : update_(update), weights_(weights_of(update, plan, machine)), simd_(machine.simd) {}

  [[nodiscard]] const TensorList& weights() const { return weights_; }

  /// Calls rule(row, tensor's index, the row's place among the elements of all the tensors).
  template <typename Rule>
  void run(const Instruction& call, Rule rule) const {
    weights_.for_each_piece([&](int, size_t index, Range piece) {
      const UpdateRow row = row_of(update_, call, index, piece);
      rule(row, index, weights_.start(index) + piece.begin);
      if (const Operand& copy = updated_tensor(call, index)[Op::kCopy]) {
        simd_->narrow(copy.dtype)(row.weight, 1, Matrix(copy).element(piece.begin), row.count);
      }
    });
  }

 private:
  op::Update update_;
  TensorList weights_;
  const Routines* simd_;
};

Averaging averaging(double keep, double take) { return {static_cast<float>(keep), static_cast<float>(take)}; }

AdamMoments moments_at(int32_t count, const AdamWRule& rule) {
  const double m_scale = 1 / (1 - std::pow(rule.beta1, count));
  const double v_scale = 1 / std::sqrt(1 - std::pow(rule.beta2, count));
  return {.m = averaging(rule.beta1, 1 - rule.beta1),
          .v = averaging(rule.beta2, 1 - rule.beta2),
          .m_scale = static_cast<float>(m_scale),
          .v_scale = static_cast<float>(v_scale),
          .epsilon = static_cast<float>(rule.raw_epsilon ? rule.epsilon * v_scale : rule.epsilon)};
}

float lamb_trust(double weight_squares, double update_squares) {
  if (weight_squares == 0 || update_squares == 0) return 1;
  return static_cast<float>(std::min<double>(std::sqrt(weight_squares / update_squares), op::Lamb::kMaxTrust));
}

}  // namespace

Kernel prepare(const op::AdamW& adamw, const Instruction& plan, Machine machine) {
  return {[=, pass = WeightPass(adamw, plan, machine)](const Instruction& call) {
    if (is_skipped(call)) return;
    const AdamMoments moments = moments_at(count_step(call), adamw.rule);
    pass.run(call, [&](const UpdateRow& row, size_t, int64_t) { machine.simd->adamw(moments, row); });
  }};
}

Kernel prepare(const op::Sgd& sgd, const Instruction& plan, Machine machine) {
  return {[=, pass = WeightPass(sgd, plan, machine)](const Instruction& call) {
    if (is_skipped(call)) return;
    const Momentum momentum{.m = averaging(sgd.rule.momentum, 1 - sgd.rule.dampening),
                            .nesterov = sgd.rule.nesterov,
                            .is_first = count_step(call) == 1};
    pass.run(call, [&](const UpdateRow& row, size_t, int64_t) { machine.simd->sgd(momentum, row); });
  }};
}

Kernel prepare(const op::Adagrad& adagrad, const Instruction& plan, Machine machine) {
  const auto epsilon = static_cast<float>(adagrad.rule.epsilon);
  return {[=, pass = WeightPass(adagrad, plan, machine)](const Instruction& call) {
    if (is_skipped(call)) return;
    pass.run(call, [&](const UpdateRow& row, size_t, int64_t) { machine.simd->adagrad(epsilon, row); });
  }};
}

Kernel prepare(const op::Lamb& lamb, const Instruction& plan, Machine machine) {
  const WeightPass pass(lamb, plan, machine);
  Scratch scratch;
  const PartSums sums(scratch, pass.weights().parts(), 2 * pass.weights().size());

  const auto run = [=](const Instruction& call) {
    if (is_skipped(call)) return;
    const AdamMoments moments = moments_at(count_step(call), {lamb.rule.beta1, lamb.rule.beta2, lamb.rule.epsilon});
    sums.clear(call);
    pass.weights().for_each_piece([&](int part, size_t index, Range piece) {
      const LambSquares squares = machine.simd->lamb_moments(moments, row_of(lamb, call, index, piece));
      sums.of(call, part)[2 * index] += squares.weight;
      sums.of(call, part)[2 * index + 1] += squares.update;
    });
    const double* squares = sums.totals(call);
    pass.run(call, [&](UpdateRow row, size_t index, int64_t) {
      row.lr *= lamb_trust(squares[2 * index], squares[2 * index + 1]);
      machine.simd->lamb_weights(moments, row);
    });
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::MuonDirections& muon, const Instruction& plan, Machine machine) {
  struct Place {
    size_t tensor;
    int64_t first;
  };
  const int64_t size = plan.outputs[0].elements() / plan.outputs[0].shape[0];
  std::vector<Place> places;
  for (size_t tensor = 0; tensor < muon.weight_decay.size(); ++tensor) {
    const int64_t elements = updated_tensor(plan, tensor)[Op::kGradient].elements();
    for (int64_t first = 0; first < elements; first += size) places.push_back({tensor, first});
  }
  const TensorList matrices(std::vector(places.size(), size), machine.threads, kWorkPerElement);
  const Momentum momentum{averaging(muon.momentum, 1 - muon.momentum), muon.nesterov};
  const auto write_direction = machine.simd->rows(plan.outputs[0].dtype).muon_direction;
  Scratch scratch;
  const PartSums sums(scratch, matrices.parts(), matrices.size());

  const auto run = [=](const Instruction& call) {
    const Matrix directions(call.outputs[0]);
    if (is_skipped(call)) return directions.zero(0, 0, call.outputs[0].elements());
    const auto row = [&](size_t matrix, Range piece) {
      const auto [tensor, first] = places[matrix];
      return row_of(muon, call, tensor, {first + piece.begin, first + piece.end});
    };
    sums.clear(call);
    matrices.for_each_piece([&](int part, size_t matrix, Range piece) {
      sums.of(call, part)[matrix] += machine.simd->muon_momentum(momentum, row(matrix, piece));
    });
    const double* squares = sums.totals(call);
    matrices.for_each_piece([&](int, size_t matrix, Range piece) {
      const double norm = std::max<double>(std::sqrt(squares[matrix]), op::MuonDirections::kEpsilon);
      write_direction(momentum, row(matrix, piece), static_cast<float>(1 / norm),
                      directions.element(matrices.start(matrix) + piece.begin));
    });
  };
  return {run, scratch.bytes()};
}

Kernel prepare(const op::MuonStep& muon, const Instruction& plan, Machine machine) {
  const auto descend = machine.simd->rows(plan.inputs[Op::kDirections].dtype).descend;
  return {[descend, gain = muon.gain, pass = WeightPass(muon, plan, machine)](const Instruction& call) {
    if (is_skipped(call)) return;
    const Matrix directions(call.inputs[Op::kDirections]);
    pass.run(call, [&](const UpdateRow& row, size_t, int64_t place) { descend(directions.element(place), gain, row); });
  }};
}

}  // namespace whelp::cpu
