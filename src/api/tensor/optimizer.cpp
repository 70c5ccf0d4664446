#include "whelp/optimizer.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "api/tensor/call.h"
#include "api/tensor/loss_scaling.h"
#include "core/error.h"
#include "io/messages.h"
#include "optim/loss_scaling.h"
#include "optim/optimizer.h"

namespace whelp {
namespace {

constexpr std::string_view kFunction = "Optimizer";
constexpr const char* kLossScale = "loss_scale";

/// The arguments of a step: these for each tensor, and then the caller's loss scale.
enum Argument : uint8_t { kWeight, kGradient, kCopy, kArgumentsPerTensor };

std::string learning_rate_name(size_t group) { return fmt::format("learning rate {}", group); }

std::span<const UpdateRule> rules_of(const OptimizerOptions& options) {
  return options.group_rules.empty() ? std::span(&options.rule, 1) : std::span(options.group_rules);
}

float checked_factor(std::string_view name, double value) {
  if (!(value >= 0 && value <= std::numeric_limits<float>::max())) {
    refuse("{}: {} must be 0 or more, and finite in f32, not {}", kFunction, name, value);
  }
  return static_cast<float>(value);
}

std::vector<LearnedTensor> with_names(std::vector<LearnedTensor> tensors) {
  std::set<std::string> taken;
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::string& name = tensors[i].name;
    if (name.empty()) name = std::to_string(i);
    if (!taken.insert(name).second) refuse("{}: two tensors are named {}: give each its own", kFunction, quote(name));
  }
  return tensors;
}

void add_tensor(TensorCall& call, const LearnedTensor& tensor) {
  const auto add = [&](const char* role, const Tensor& part, std::initializer_list<DType> types) {
    const std::string name = fmt::format("the {} of {}", role, quote(tensor.name));
    call.add(part, name, types);
    if (part.shape() != tensor.weight.shape()) {
      refuse("{}: {} is {}, and must have the shape of its weight, {}", kFunction, name, Internals::type_of(part),
             Internals::type_of(tensor.weight));
    }
  };
  add("weight", tensor.weight, {DType::f32});
  add("gradient", tensor.gradient, {DType::f32});
  if (tensor.copy) {
    add("copy", tensor.copy, {DType::f16, DType::bf16});
  } else {
    call.skip();
  }
}

TensorCall call_on(const std::vector<LearnedTensor>& tensors, const OptimizerOptions& options) {
  TensorCall call(kFunction);
  const LearnedTensor* first_with_copy = nullptr;
  for (const LearnedTensor& tensor : tensors) {
    add_tensor(call, tensor);
    if (const size_t groups = rules_of(options).size(); tensor.group >= groups) {
      refuse("{}: the group of {} is {}, but the last is {}", kFunction, quote(tensor.name), tensor.group, groups - 1);
    }
    if (!tensor.copy) continue;
    if (first_with_copy == nullptr) first_with_copy = &tensor;
    if (tensor.copy.type() != first_with_copy->copy.type()) {
      refuse("{}: the copies of {} and {} must both be f16, or both bf16", kFunction, quote(first_with_copy->name),
             quote(tensor.name));
    }
  }
  if (std::ranges::none_of(tensors, [](const LearnedTensor& tensor) { return tensor.weight.elements() > 0; })) {
    refuse("{} needs at least one weight that has elements", kFunction);
  }
  if (const auto* scale = std::get_if<Tensor>(&options.loss_scale)) {
    call.add_number(*scale, kLossScale, DType::f32);
  } else {
    call.skip();
  }
  return call;
}

HiddenLayout layout_for_muon(const LearnedTensor& tensor, const DeviceInfo& device) {
  if (tensor.hidden == HiddenMatrix::no) return HiddenLayout::none;
  const TensorType& type = Internals::type_of(tensor.weight);
  if (type.shape.size() < 2) {
    refuse("{}: {} is {}, so it cannot be a hidden matrix", kFunction, quote(tensor.name), type);
  }
  if (type.bytes() > device.max_tensor_bytes) {
    refuse("{}: {} is {}, but Muon's hidden matrices may have {} MiB at most on {}", kFunction, quote(tensor.name),
           type, device.max_tensor_bytes >> 20, device.id);
  }
  return tensor.hidden == HiddenMatrix::inputs_by_outputs ? HiddenLayout::inputs_by_outputs
                                                          : HiddenLayout::outputs_by_inputs;
}

void check_scaling(const LossScaling& scaling) {
  const op::UpdateLossScale policy = checked_scaling_policy(kFunction, scaling.growth_interval, scaling.backoff);
  if (!(scaling.initial_scale >= policy.lowest && scaling.initial_scale <= policy.highest)) {
    refuse("{}: initial_scale must be from 1 to 2^24, not {}", kFunction, scaling.initial_scale);
  }
}

template <typename Impl>
Impl& unless_moved(const std::unique_ptr<Impl>& impl) {
  if (!impl) refuse("this {} has been moved from", kFunction);
  return *impl;
}

/// Gives a group's step counts, the only states in i32 from `first` on, names of their own.
void number_counts(Graph& graph, size_t first, size_t group) {
  for (StateTensor& state : std::span(graph.states).subspan(first)) {
    if (graph.values[graph.variables.at(state.name)].type.dtype != DType::i32) continue;
    auto variable = graph.variables.extract(state.name);
    state.name.name += fmt::format(".{}", group);
    variable.key() = state.name;
    graph.variables.insert(std::move(variable));
  }
}

/// Gives the norm and found_inf.
std::vector<Value> add_update(Graph& graph, std::span<const Value> arguments, std::span<const LearnedTensor> tensors,
                              const OptimizerOptions& options, const ChosenDevice& chosen) {
  const DeviceInfo& device = chosen.device->info();
  std::vector<Value> gradients;
  const std::span<const UpdateRule> rules = rules_of(options);
  std::vector<std::vector<Optimized>> groups(rules.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const LearnedTensor& tensor = tensors[i];
    const std::span own = arguments.subspan(i * kArgumentsPerTensor);
    const float decay = checked_factor("the weight_decay of " + quote(tensor.name), tensor.weight_decay);
    if (!own[kWeight]) continue;
    gradients.push_back(own[kGradient]);
    groups[tensor.group].push_back(
        {tensor.name, tensor.weight.shape(), own[kWeight], own[kGradient], own[kCopy], decay,
         std::holds_alternative<MuonRule>(rules[tensor.group]) ? layout_for_muon(tensor, device) : HiddenLayout::none});
  }

  const auto* scaling = std::get_if<LossScaling>(&options.loss_scale);
  if (scaling != nullptr) check_scaling(*scaling);
  const Value scale = scaling != nullptr ? dynamic_loss_scale(graph, *scaling) : arguments.back();
  const Clipping clipping = gradient_clip(gradients, checked_max_norm(kFunction, options.max_norm), scale);
  const DType matmul_type = muon_matmul_type(chosen.precision.dtype, device.precisions.front());
  for (size_t group = 0; group < groups.size(); ++group) {
    check_rule(rules[group]);
    const Value learning_rate = graph.input(learning_rate_name(group), {DType::f32, {1}});
    if (groups[group].empty()) continue;
    const size_t first_state = graph.states.size();
    add_optimizer_step(rules[group], {groups[group], clipping, learning_rate, matmul_type, device.max_tensor_bytes});
    if (!options.group_rules.empty()) number_counts(graph, first_state, group);
  }
  if (scaling != nullptr) add_loss_scale_update(*scaling, clipping.found_inf);
  return {clipping.norm, clipping.found_inf};
}

}  // namespace

struct Optimizer::Impl {
  Impl(std::vector<LearnedTensor> named, const OptimizerOptions& options)
      : tensors(std::move(named)), groups(rules_of(options).size()), program(compile(options)) {
    const DeviceHandle& device = tensors.front().weight.device();
    check = {Internals::tensor(device, program.results()[0]), Internals::tensor(device, program.results()[1])};
    for (const auto& [name, storage] : program.states()) state[name] = Internals::tensor(device, storage);
    if (const auto* given = std::get_if<Tensor>(&options.loss_scale)) loss_scale = *given;
    if (const auto own = state.find(loss_scale_name().name); own != state.end()) loss_scale = own->second;
  }

  [[nodiscard]] TensorProgram compile(const OptimizerOptions& options) const {
    TensorCall call = call_on(tensors, options);
    const Storages operands = call.arguments();
    NamedStorages given;
    for (const auto& [name, tensor] : options.state) {
      call.add(tensor, "the state " + quote(name), {DType::f32, DType::i32});
      given[name] = call.arguments().back();
    }
    const ChosenDevice& chosen = Internals::of(call.device());
    const auto build = [&](Graph& graph, std::span<const Value> arguments) {
      return add_update(graph, arguments, tensors, options, chosen);
    };
    return {*chosen.device, kFunction, operands, build, {}, std::move(given)};
  }

  // The handles come first, so that the program goes before its tensors and its device do.
  std::vector<LearnedTensor> tensors;
  Tensor loss_scale;
  GradientCheck check;
  std::map<std::string, Tensor> state;
  size_t groups;
  /// As the device has them.
  std::vector<float> learning_rates;
  TensorProgram program;
};

Optimizer::Optimizer(const std::vector<LearnedTensor>& tensors, const OptimizerOptions& options)
    : impl_(std::make_unique<Impl>(with_names(tensors), options)) {}
Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

GradientCheck Optimizer::step(double learning_rate) {
  return step(std::vector(unless_moved(impl_).groups, learning_rate));
}

GradientCheck Optimizer::step(std::span<const double> learning_rates) {
  Executable& executable = unless_moved(impl_).program.executable();
  if (learning_rates.size() != impl_->groups) {
    refuse("{}: a step needs a learning rate for each of {} groups, but has {}", kFunction, impl_->groups,
           learning_rates.size());
  }
  impl_->learning_rates.resize(learning_rates.size(), -1);
  for (size_t group = 0; group < learning_rates.size(); ++group) {
    const float learning_rate = checked_factor("the learning rate", learning_rates[group]);
    if (learning_rate != impl_->learning_rates[group]) executable.write_one(learning_rate_name(group), learning_rate);
    impl_->learning_rates[group] = learning_rate;
  }
  executable.run();
  return impl_->check;
}

const Tensor& Optimizer::loss_scale() const { return unless_moved(impl_).loss_scale; }
const std::map<std::string, Tensor>& Optimizer::state() const { return unless_moved(impl_).state; }

TensorProgram& Internals::program_of(Optimizer& optimizer) { return optimizer.impl_->program; }

}  // namespace whelp
