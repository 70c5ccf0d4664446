#include <algorithm>
#include <cmath>

#include "backends/webgpu/runtime/windows.h"

namespace whelp::webgpu {
namespace {

using Op = op::Update;
using Parameters = decltype(Kernel::parameters);

/// The floats at the start of the scratch; see shaders/update_scratch.wgsl.
constexpr int64_t kCoefficients = 8;

/// A part for each tensor, or with directions for each matrix.
Worklist work_of(const op::Update& update, const Instruction& call, const Operand& directions) {
  Worklist work({"weight", "gradient", "m", "v", "copy", "directions"});
  int64_t done = 0;
  for (size_t index = 0; index < update.weight_decay.size(); ++index) {
    const auto operands = updated_tensor(call, index);
    const int64_t elements = operands[operands[Op::kWeight] ? Op::kWeight : Op::kGradient].elements();
    const int64_t part = directions ? directions.elements() / directions.shape[0] : elements;
    for (int64_t first = 0; first < elements; first += part, done += part) {
      std::vector<Worklist::Cursor> cursors;
      for (const Operand& operand : operands) cursors.push_back({operand, first});
      cursors.push_back({directions, done});
      work.add(cursors, part, update.weight_decay[index]);
    }
  }
  return work;
}

/// The kernels of one optimizer. The first gathers the step's numbers in the scratch, so that the others need only one
/// binding for them all.
class Step {
 public:
  Step(Lowering& out, const op::Update& update, const Instruction& call, const AdamWRule& moments = {},
       const Operand& directions = {})
      : out_(out),
        work_(work_of(update, call, directions)),
        scratch_(out.scratch(kCoefficients + 2 * (work_.parts() + work_.workgroups()))) {
    // A beta of 0 has no logarithm, but this one's powers are as good as 0.
    const auto logarithm = [](double beta) { return std::log(std::max(beta, 1e-20)); };
    out.kernels.push_back({.shader = "begin_update",
                           .buffers = {{"factor", whole(call.inputs[Op::kFactor])},
                                       {"found_inf", whole(call.inputs[Op::kFoundInf])},
                                       {"lr", whole(call.inputs[Op::kLearningRate])},
                                       {"count", whole(call.inputs[Op::kCount])},
                                       {"scratch", scratch_}},
                           .parameters = {{"lr_factor", update.lr_factor},
                                          {"log_beta1", logarithm(moments.beta1)},
                                          {"log_beta2", logarithm(moments.beta2)},
                                          {"epsilon", moments.epsilon},
                                          {"raw_epsilon", moments.raw_epsilon}}});
  }

  void one_pass(const char* shader, const Parameters& parameters) {
    work_.lower(out_, {.shader = shader, .buffers = {{"scratch", scratch_}}, .parameters = parameters});
  }

  /// The shader runs with MEASURE, and then again once its sums of squares have become each part's norms.
  void two_passes(const char* shader, Parameters parameters) {
    parameters["parts"] = work_.parts();
    const decltype(Kernel::buffers) buffers{{"scratch", scratch_}};
    work_.lower(out_, {shader, {{"MEASURE", true}}, buffers, parameters});
    out_.kernels.push_back({.shader = "part_norms",
                            .buffers = buffers,
                            .parameters = parameters,
                            .workgroups = work_.parts(),
                            .table = work_.part_starts()});
    one_pass(shader, parameters);
  }

 private:
  Lowering& out_;
  Worklist work_;
  Slice scratch_;
};

/// For shaders/moments.wgsl.
Parameters decay_rates(const AdamWRule& rule) {
  return {{"beta1", rule.beta1}, {"beta2", rule.beta2}, {"rest1", 1 - rule.beta1}, {"rest2", 1 - rule.beta2}};
}

}  // namespace

void lower(Lowering& out, const op::AdamW& adamw, const Instruction& call) {
  Step(out, adamw, call, adamw.rule).one_pass("adamw", decay_rates(adamw.rule));
}

void lower(Lowering& out, const op::Sgd& sgd, const Instruction& call) {
  const SgdRule& rule = sgd.rule;
  Step(out, sgd, call)
      .one_pass("sgd", {{"momentum", rule.momentum}, {"undampened", 1 - rule.dampening}, {"nesterov", rule.nesterov}});
}

void lower(Lowering& out, const op::Adagrad& adagrad, const Instruction& call) {
  Step(out, adagrad, call).one_pass("adagrad", {{"epsilon", adagrad.rule.epsilon}});
}

void lower(Lowering& out, const op::Lamb& lamb, const Instruction& call) {
  const AdamWRule moments{lamb.rule.beta1, lamb.rule.beta2, lamb.rule.epsilon};
  Parameters parameters = decay_rates(moments);
  parameters["max_trust"] = op::Lamb::kMaxTrust;
  Step(out, lamb, call, moments).two_passes("lamb", parameters);
}

void lower(Lowering& out, const op::MuonDirections& muon, const Instruction& call) {
  Step(out, muon, call, {}, call.outputs[0])
      .two_passes("muon_directions", {{"momentum", muon.momentum},
                                      {"rest", 1 - muon.momentum},
                                      {"nesterov", muon.nesterov},
                                      {"epsilon", op::MuonDirections::kEpsilon}});
}

void lower(Lowering& out, const op::MuonStep& muon, const Instruction& call) {
  Step(out, muon, call, {}, call.inputs[Op::kDirections]).one_pass("muon_step", {{"gain", muon.gain}});
}

}  // namespace whelp::webgpu
