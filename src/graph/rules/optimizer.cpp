#include "core/error.h"
#include "graph/rules/rules.h"

namespace whelp {
namespace {

using Tensor = UpdateInputs::Tensor;

TensorType scalar(DType dtype) { return {dtype, {1}}; }

/// Which inputs an optimizer takes. A copy goes with a weight.
struct Takes {
  bool count = false;
  bool weight = true;
  bool gradient = true;
  bool m = false;
  bool v = false;
};

void check_tensor(const op::Traits& kind, const Tensor& tensor, Takes takes, const TensorType& type) {
  const auto& [weight, gradient, m, v, copy] = tensor;
  const auto is_state = [&](Value value) { return value && value.type() == type && is_variable(value); };
  require((!takes.weight || is_state(weight)) && (!takes.m || is_state(m)) && (!takes.v || is_state(v)) &&
              gradient.type() == type,
          kind, "an f32 gradient, and f32 variables of its shape to update", {weight, gradient, m, v});
  require(!copy || (size_of(copy.dtype()) == 2 && copy.type().shape == type.shape && is_variable(copy)), kind,
          "a 16-bit variable like the weight as its copy", {weight, copy});
}

template <typename Kind>
std::vector<Value> checked_inputs(const Kind& operation, const UpdateInputs& given, Takes takes,
                                  Value directions = {}) {
  const auto& [clipping, learning_rate, count, tensors] = given;
  if (tensors.empty() || operation.weight_decay.size() != tensors.size()) {
    fail("{} needs a weight decay for each of one or more tensors", Kind::kTraits.name);
  }
  require(clipping.factor.type() == scalar(DType::f32) && learning_rate.type() == scalar(DType::f32) &&
              (!takes.count || (count.type() == scalar(DType::i32) && is_variable(count))),
          Kind::kTraits, "an f32 factor and learning rate, and an i32 variable for the count",
          {clipping.factor, learning_rate, count});

  const auto only_if = [](bool taken, Value value) { return taken ? value : Value{}; };
  std::vector<Value> inputs{clipping.factor, clipping.found_inf, learning_rate, only_if(takes.count, count),
                            directions};
  Value first_copy;
  for (const Tensor& tensor : tensors) {
    check_tensor(Kind::kTraits, tensor, takes, {DType::f32, tensor.gradient.type().shape});
    if (!first_copy) first_copy = tensor.copy;
    require(!tensor.copy || tensor.copy.dtype() == first_copy.dtype(), Kind::kTraits, "copies of one type",
            {first_copy, tensor.copy});
    inputs.insert(inputs.end(),
                  {only_if(takes.weight, tensor.weight), only_if(takes.gradient, tensor.gradient),
                   only_if(takes.m, tensor.m), only_if(takes.v, tensor.v), only_if(takes.weight, tensor.copy)});
  }
  return inputs;
}

template <typename Kind>
void append_update(const Kind& operation, const UpdateInputs& inputs, Takes takes, Value directions = {}) {
  inputs.learning_rate.graph().append(operation, checked_inputs(operation, inputs, takes, directions), {});
}

/// [matrices, rows, columns]
Shape stacked_shape(const op::Traits& kind, const std::vector<Tensor>& tensors, int64_t rows) {
  Shape stack{0, rows, tensors.at(0).gradient.columns()};
  for (const Tensor& tensor : tensors) {
    require(rows > 0 && tensor.gradient.rows() % rows == 0 && tensor.gradient.columns() == stack[2], kind,
            "whole matrices of one shape", {tensors.front().gradient, tensor.gradient});
    stack[0] += tensor.gradient.rows() / rows;
  }
  return stack;
}

}  // namespace

Clipping gradient_clip(std::span<const Value> gradients, double max_norm, Value loss_scale) {
  constexpr op::Traits kTraits = op::GradientClip::kTraits;
  if (!(max_norm >= 0)) fail("gradient_clip needs a max_norm of 0 or more, but was given {}", max_norm);
  require(absent_or(loss_scale, scalar(DType::f32)), kTraits, "one f32 as the loss scale", {loss_scale});
  std::vector<Value> inputs{loss_scale};
  DType dtype = DType::f32;
  for (const Value& gradient : gradients) {
    require(is_float(gradient.dtype()), kTraits, "float gradients", {gradient});
    if (gradient.dtype() == DType::f64) dtype = DType::f64;
    inputs.push_back(gradient);
  }
  Graph& graph = inputs.back().graph();
  const Clipping clipping{graph.declare(scalar(dtype)), graph.declare(scalar(dtype)),
                          graph.declare(scalar(DType::f32))};
  graph.append(op::GradientClip{max_norm}, inputs, {clipping.factor, clipping.norm, clipping.found_inf});
  return clipping;
}

void scale_in_place(Value factor, std::span<const Value> variables) {
  constexpr op::Traits kTraits = op::ScaleInPlace::kTraits;
  require(factor.type() == scalar(full_precision(factor.dtype())), kTraits, "one f32 or f64 as the factor", {factor});
  std::vector<Value> inputs{factor};
  for (const Value& variable : variables) {
    require(is_float(variable.dtype()) && is_variable(variable), kTraits, "float variables", {variable});
    inputs.push_back(variable);
  }
  if (!variables.empty()) factor.graph().append(op::ScaleInPlace{}, inputs, {});
}

void update_loss_scale(const op::UpdateLossScale& policy, Value found_inf, Value scale, Value tracker) {
  require(found_inf.type() == scalar(DType::f32) && scale.type() == scalar(DType::f32) &&
              tracker.type() == scalar(DType::i32) && is_variable(scale) && is_variable(tracker),
          op::UpdateLossScale::kTraits, "an f32 flag, an f32 variable and an i32 variable",
          {found_inf, scale, tracker});
  scale.graph().append(policy, {found_inf, scale, tracker}, {});
}

void update(const op::AdamW& adamw, const UpdateInputs& inputs) {
  append_update(adamw, inputs, {.count = true, .m = true, .v = true});
}

void update(const op::Sgd& sgd, const UpdateInputs& inputs) {
  append_update(sgd, inputs, {.count = true, .m = sgd.rule.momentum != 0});
}

void update(const op::Adagrad& adagrad, const UpdateInputs& inputs) { append_update(adagrad, inputs, {.v = true}); }

void update(const op::Lamb& lamb, const UpdateInputs& inputs) {
  append_update(lamb, inputs, {.count = true, .m = true, .v = true});
}

Value muon_directions(const op::MuonDirections& muon, const UpdateInputs& inputs, DType dtype, int64_t matrix_rows) {
  const std::vector<Value> checked = checked_inputs(muon, inputs, {.weight = false, .m = true});
  return emit(muon, checked, {dtype, stacked_shape(op::MuonDirections::kTraits, inputs.tensors, matrix_rows)});
}

void muon_step(const op::MuonStep& muon, const UpdateInputs& inputs, Value directions) {
  constexpr op::Traits kTraits = op::MuonStep::kTraits;
  require(directions.type().shape == stacked_shape(kTraits, inputs.tensors, directions.type().shape.at(1)), kTraits,
          "a direction for each matrix", {directions});
  append_update(muon, inputs, {.gradient = false}, directions);
}

}  // namespace whelp
