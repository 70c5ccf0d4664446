#include "backends/cuda/recurrent/delta_rule.h"

namespace whelp::cuda {
namespace {

/// With the inputs that all three operations have.
delta::Problem problem_of(const op::DeltaRule& rule, const Instruction& call) {
  using Op = op::DeltaRule;
  const Operand& qkv = call.inputs[Op::kQkv];
  delta::Problem p{};
  p.rule = rule;
  p.dtype = qkv.dtype;
  p.sequences = static_cast<int>(qkv.rows() / rule.length);
  p.length = static_cast<int>(rule.length);
  p.qkv = pointer(qkv);
  p.log_decay = pointer<float>(call.inputs[Op::kLogDecay]);
  p.beta = pointer<float>(call.inputs[Op::kBeta]);
  p.positions = pointer<int32_t>(call.inputs[Op::kPositions]);
  p.scratch = pointer(call.scratch);
  return p;
}

bool goes_in_chunks(const delta::Problem& p) {
  // So few tokens are done sooner one by one than a chunk is.
  constexpr int kFewTokens = 4;
  return p.dtype != DType::f32 && p.rule.key_size % 8 == 0 && p.rule.value_size % 8 == 0 && p.length > kFewTokens;
}

Launch forward(const Context& context, delta::Problem p, const Operand& y) {
  p.y = pointer(y);
  return goes_in_chunks(p) ? chunked_forward(p) : stepped_forward(context, p);
}

}  // namespace

int64_t scratch_bytes(Context&, const op::DeltaRule& rule, const Instruction& call) {
  const delta::Problem p = problem_of(rule, call);
  return goes_in_chunks(p) ? chunked_forward_scratch_bytes(p) : 0;
}

Launch compile(Context& context, const op::DeltaRule& rule, const Instruction& call) {
  return forward(context, problem_of(rule, call), call.outputs[0]);
}

int64_t scratch_bytes(Context& context, const op::CachedDeltaRule& cached, const Instruction& call) {
  return scratch_bytes(context, cached.rule, call);
}

Launch compile(Context& context, const op::CachedDeltaRule& cached, const Instruction& call) {
  using Op = op::CachedDeltaRule;
  delta::Problem p = problem_of(cached.rule, call);
  p.slots = pointer<int32_t>(call.inputs[Op::kSlots]);
  p.pool = pointer<float>(call.inputs[Op::kPool]);
  p.pool_rows = call.inputs[Op::kPool].rows();
  return forward(context, p, call.outputs[0]);
}

int64_t scratch_bytes(Context&, const op::DeltaRuleGrad& grad, const Instruction& call) {
  const delta::Problem p = problem_of(grad.rule, call);
  return goes_in_chunks(p) ? chunked_backward_scratch_bytes(p) : stepped_backward_scratch_bytes(p);
}

Launch compile(Context&, const op::DeltaRuleGrad& grad, const Instruction& call) {
  using Op = op::DeltaRuleGrad;
  delta::Problem p = problem_of(grad.rule, call);
  p.dy = pointer(call.inputs[Op::kDy]);
  p.dqkv = pointer(call.outputs[Op::kDqkv]);
  p.dlog_decay = pointer<float>(call.outputs[Op::kDlogDecay]);
  p.dbeta = pointer<float>(call.outputs[Op::kDbeta]);
  return goes_in_chunks(p) ? chunked_backward(p) : stepped_backward(p);
}

}  // namespace whelp::cuda
