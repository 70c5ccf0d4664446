#include "core/error.h"
#include "graph/ops/rules.h"

namespace whelp {
namespace {

TensorType verdict_type() { return {DType::f32, {sizeof(op::ClipVerdict) / sizeof(float)}}; }

bool is_variable(Value value) { return value.graph().values[value.id()].origin == Origin::variable; }

}  // namespace

Value gradient_clip(std::span<const Value> gradients, float max_norm) {
  if (gradients.empty()) fail("gradient_clip needs at least one gradient");
  if (!(max_norm >= 0)) fail("gradient_clip needs a max_norm of 0 or more, but was given {}", max_norm);
  for (const Value& gradient : gradients) {
    require(gradient.dtype() == DType::f32, op::GradientClip::kTraits, "f32 gradients", {gradient});
  }
  return emit(op::GradientClip{max_norm}, {gradients.begin(), gradients.end()}, verdict_type());
}

void adamw(const op::AdamW& attributes, Value verdict, Value rate, Value count, std::span<const AdamWTensor> tensors) {
  constexpr op::Traits kTraits = op::AdamW::kTraits;
  if (tensors.empty() || attributes.weight_decay.size() != tensors.size()) {
    fail("adamw needs a weight decay for each of one or more tensors");
  }
  require(verdict.type() == verdict_type() && rate.type() == TensorType{DType::f32, {1}} &&
              count.type() == TensorType{DType::i32, {1}} && is_variable(count),
          kTraits, "a clip verdict, an f32 rate and an i32 variable for the count", {verdict, rate, count});

  std::vector<Value> inputs{verdict, rate, count};
  for (const auto& [weight, gradient, m, v, copy] : tensors) {
    const TensorType type{DType::f32, weight.type().shape};
    require(weight.type() == type && gradient.type() == type && m.type() == type && v.type() == type &&
                absent_or(copy, {DType::bf16, type.shape}),
            kTraits, "f32 tensors of one shape, and a copy in bf16", {weight, gradient, m, v, copy});
    require(is_variable(weight) && is_variable(m) && is_variable(v) && (!copy || is_variable(copy)), kTraits,
            "variables to update", {weight, m, v, copy});
    inputs.insert(inputs.end(), {weight, gradient, m, v, copy});
  }
  verdict.graph().append(attributes, inputs, {});
}

}  // namespace whelp
