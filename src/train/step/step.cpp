#include "train/step/step.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <utility>

#include "core/error.h"
#include "graph/passes/reductions.h"
#include "models/balancing_loss.h"
#include "models/loss.h"
#include "models/trainable_tokens.h"
#include "optim/loss_scaling.h"
#include "optim/optimizer.h"
#include "quant/fp8_matmuls.h"
#include "quant/frozen_weights.h"
#include "train/config/optimizer_settings.h"
#include "train/step/collectives.h"

namespace whelp {
namespace {

constexpr const char* kDropoutKey = "dropout_key";
constexpr const char* kTokenWeight = "token_weight";
constexpr const char* kLearningRate = "lr";
constexpr const char* kNorm = "norm";

/// transformers' name for the balancing loss, and its default coefficient.
constexpr const char* kBalancingMeasure = "aux_loss";
constexpr double kUsualBalancing = 0.001;

/// With no history a gradient's codes are all 0, so each pass finds the scales of one more link of a block's chain of
/// matmuls.
constexpr int kFp8CalibrationPasses = 4;

/// Absent unless the step is in f16.
Value loss_scale(Graph& graph, const StepConfig& config) {
  return config.micro_batch.precision == DType::f16 ? dynamic_loss_scale(graph, loss_scaling(config.settings))
                                                    : Value{};
}

struct Gradient {
  Parameter parameter;
  Value value;
};

/// Each trainable parameter, with the variable that holds its gradient.
std::vector<Gradient> gradient_variables(Graph& graph) {
  std::vector<Gradient> gradients;
  for (const Parameter& parameter : graph.parameters) {
    if (!parameter.trainable) continue;
    const TensorType type{DType::f32, graph[parameter.value].type().shape};
    gradients.push_back({parameter, graph.variable({Role::gradient, parameter.name}, type)});
  }
  return gradients;
}

/// What the forward pass reads of the trainable parameters, and the variables for its gradients. A stack of weights has
/// a stack of gradients.
struct Sources {
  Sources(Graph& graph, std::span<const Gradient> gradients) {
    std::map<ValueId, Value> alone;
    for (const auto& [parameter, variable] : gradients) alone[parameter.value] = variable;
    for (const auto& [stack, parts] : std::map(graph.stacks)) {
      if (!alone.contains(parts.front())) continue;
      std::vector<Value> of_parts;
      for (const ValueId part : parts) of_parts.push_back(alone.extract(part).mapped());
      alone[stack] = graph.stack(of_parts);
    }
    for (const auto& [weight, variable] : alone) {
      weights.push_back(graph[weight]);
      variables.push_back(variable);
    }
  }

  std::vector<Value> weights, variables;
};

/// The balancing loss, unless there is none or it is only reported. `scale` is the loss scale.
Seeded add_balancing(Graph& graph, double coefficient, Value scale) {
  const Value loss = add_balancing_loss(graph);
  if (!loss || coefficient == 0) return {};
  return {loss, scale ? broadcast(scale * coefficient, loss.type()) : constant(graph, loss.type(), coefficient)};
}

/// Appends forward and backward, which leave the gradients in their variables, and returns those.
std::vector<Gradient> add_gradients(Graph& graph, const Architecture& model, const StepConfig& config, int64_t pass) {
  const bool accumulate = pass > 0;
  graph.enable_dropout(kDropoutKey);
  Value seed = graph.input(kTokenWeight, {DType::f32, {1}});
  const Value scale = loss_scale(graph, config);
  if (scale) seed = seed * scale;
  const OutputHead head = add_forward(graph, model, config.micro_batch, true);
  const Seeded balancing = add_balancing(graph, config.balancing_coefficient, scale);

  std::vector<Gradient> gradients = gradient_variables(graph);
  const auto [weights, variables] = Sources(graph, gradients);
  const std::vector<Value> values =
      add_loss_and_gradients(head, {model.vocabulary(), config.micro_batch.loss_chunk}, seed, weights,
                             accumulate ? variables : std::span<const Value>{}, balancing);
  for (size_t i = 0; i < values.size(); ++i) {
    graph.store(variables[i], values[i]);
    const auto own = std::ranges::find(gradients, variables[i].id(), [](const Gradient& g) { return g.value.id(); });
    if (own != gradients.end()) own->value = values[i];
  }
  keep_frozen_weights_narrow(graph);
  use_low_bit_matmuls(graph, CodeSource::weights);
  if (config.fp8) use_fp8_matmuls(graph, !accumulate);
  if (config.data_parallel.all_reduce == DataParallel::AllReduce::on_device && pass == config.passes() - 1) {
    add_reductions(values, config.data_parallel.bucket_bytes);
  }
  return gradients;
}

void add_update(Graph& graph, std::span<const Gradient> gradients, const StepConfig& config, const DeviceInfo& device) {
  std::vector<Value> values;
  std::vector<Optimized> tensors;
  std::vector<Optimized> faster;
  for (const auto& [parameter, gradient] : gradients) {
    const Value used = graph[parameter.value];
    const Value weight = graph.variable({Role::weight, parameter.name}, gradient.type());
    const bool decays = parameter.shape.size() > 1 || config.settings.decay_vectors;
    values.push_back(gradient);
    std::vector<Optimized>& group = config.token_lr_factor && is_token_rows(parameter) ? faster : tensors;
    group.push_back({parameter.name, parameter.shape, weight, gradient, used.id() == weight.id() ? Value{} : used,
                     decays ? static_cast<float>(config.settings.weight_decay) : 0, parameter.hidden,
                     parameter.matrices()});
  }
  const Value scale = loss_scale(graph, config);
  const Clipping clipping = gradient_clip(values, config.settings.clip, scale);
  graph.output(kNorm, clipping.norm);
  const Value lr = graph.input(kLearningRate, {DType::f32, {1}});
  if (!faster.empty()) add_faster_step({faster, clipping, lr}, config.token_lr_factor.value_or(1));
  add_optimizer_step(config.rule,
                     {tensors, clipping, lr, muon_matmul_type(config.micro_batch.precision, device.precisions.front()),
                      device.max_tensor_bytes});
  if (scale) add_loss_scale_update(loss_scaling(config.settings), clipping.found_inf);
}

/// Whether the runtime has fp8 scalings that no step has used yet.
bool lacks_fp8_scales(const Runtime& runtime) {
  bool has_any = false;
  for (const auto& [name, shape] : runtime.states()) {
    if (name.role != Role::scaling || !name.name.starts_with("fp8.")) continue;
    if (runtime.read(name, shape).values()[offsetof(op::Fp8Scaling, history) / sizeof(float)] != 0) return false;
    has_any = true;
  }
  return has_any;
}

/// Without their prefix, and with layer 2 before layer 10.
std::vector<std::string> measure_names(const Graph& graph) {
  std::vector<std::string> names;
  for (const auto& [name, value] : graph.outputs) {
    if (name.starts_with(kMeasurePrefix)) names.push_back(name.substr(kMeasurePrefix.size()));
  }
  std::ranges::stable_sort(names, {}, &std::string::size);
  return names;
}

/// For `count` tokens of each sequence, from its token `first` on: 1, or 0 for padding.
std::vector<float> text_mask(const Batch& batch, int64_t first, int64_t count) {
  std::vector<float> mask(batch.sequences() * count);
  for (int64_t sequence = 0; sequence < batch.sequences(); ++sequence) {
    std::fill_n(&mask[sequence * count], std::clamp<int64_t>(batch.text_length(sequence) - first, 0, count), 1.0F);
  }
  return mask;
}

double balancing_coefficient(const Settings& settings) {
  if (settings.router_aux_loss_coef >= 0) return settings.router_aux_loss_coef;
  return settings.has_base() ? 0 : kUsualBalancing;
}

}  // namespace

StepConfig make_step_config(const Settings& settings, Precision precision) {
  PassShape shape{settings.batch_size, settings.context, precision.dtype};
  if (settings.carry_state) {
    shape.length = settings.chunk;
    shape.state = settings.state == "int8" ? StateForm::int8 : StateForm::f32;
  }
  return {.micro_batch = shape,
          .micro_batches = settings.grad_accum,
          .chunks = settings.context / shape.length,
          .checkpointing = {settings.recompute ? GradientCheckpointing::kAllBlocks : 0},
          .fp8 = precision.fp8,
          .rule = update_rule(settings),
          .settings = settings,
          .balancing_coefficient = balancing_coefficient(settings)};
}

std::vector<Plan> plan_step(Device& device, const Architecture& model, StepConfig config) {
  config.micro_batch.stacked = device.info().stacks_matmuls;
  if (config.chunks > 1 && config.micro_batch.state == StateForm::none) fail("chunks need a state to carry");
  std::vector<int64_t> passes{0};  // the first that each plan runs
  if (config.passes() > 1) passes.push_back(1);
  if (config.passes() > 2 && config.data_parallel.all_reduce == DataParallel::AllReduce::on_device)
    passes.push_back(config.passes() - 1);
  const bool updates_apart =
      passes.size() > 1 || config.fp8 || config.data_parallel.all_reduce != DataParallel::AllReduce::none;
  std::vector<Graph> graphs(passes.size() + (updates_apart ? 1 : 0));
  std::vector<Gradient> gradients;
  for (size_t i = 0; i < passes.size(); ++i) gradients = add_gradients(graphs[i], model, config, passes[i]);
  if (updates_apart) {
    for (const Parameter& parameter : graphs[0].parameters) {
      if (parameter.trainable) graphs.back().parameter(parameter, graphs[0][parameter.value].type());
    }
    gradients = gradient_variables(graphs.back());
  }
  add_update(graphs.back(), gradients, config, device.info());

  std::vector<Plan> plans;
  plans.reserve(graphs.size());
  for (Graph& graph : graphs) plans.emplace_back(device, std::move(graph), PlanOptions{config.checkpointing});
  return plans;
}

StepFigures PendingStep::wait() && {
  const auto number = [](PendingTensor& tensor) { return std::move(tensor).wait().values()[0]; };
  StepFigures figures{.loss_scale = loss_scale ? static_cast<float>(number(*loss_scale)) : 0};
  for (std::string& name : measure_names) figures.measures.push_back({std::move(name)});
  for (PendingPass& pass : passes) {
    for (PendingTensor& loss : pass.losses) figures.loss += number(loss);
    for (size_t i = 0; i < pass.measures.size(); ++i) {
      const std::vector<double> by_token = std::move(pass.measures[i]).wait().values();
      for (size_t token = 0; token < by_token.size(); ++token) {
        if (pass.targets[token] != kIgnored) figures.measures[i].mean += by_token[token];
      }
    }
  }
  figures.loss /= static_cast<double>(label_count);
  for (Measure& measure : figures.measures) measure.mean /= static_cast<double>(label_count);
  if (passes.front().balancing_loss) {
    Measure& balancing = figures.measures.emplace_back(Measure{kBalancingMeasure});
    for (PendingPass& pass : passes) balancing.mean += number(*pass.balancing_loss);
  }
  figures.gradient_norm = number(norm);
  figures.skipped = std::isinf(figures.gradient_norm);
  return figures;
}

TrainingStep::TrainingStep(Runtime& runtime, std::span<const Plan> plans, const StepConfig& config, ProcessGroup* group)
    : runtime_(&runtime),
      group_(group),
      config_(config),
      measure_names_(measure_names(plans.front().graph)),
      has_experts_(plans.front().graph.outputs.contains(port::kBalancingLoss)) {
  runtime.reserve(plans);
  // The update comes first, before any rank has settled on kernels of its own.
  Executable update =
      group != nullptr ? load_with_same_kernels(*group, runtime, plans.back()) : runtime.load(plans.back());
  for (const Plan& plan : plans.first(plans.size() - 1)) executables_.push_back(runtime.load(plan));
  executables_.push_back(std::move(update));
  lacks_fp8_scales_ = lacks_fp8_scales(runtime);
}

PendingStep TrainingStep::run(const Batch& batch, float lr, Random dropout) {
  const int64_t sequences = config_.micro_batch.sequences * config_.data_parallel.ranks;
  if (batch.length != config_.context() || batch.sequences() > sequences * config_.micro_batches) {
    fail("a batch of {} x {} tokens does not fit a step of {} x {}", batch.sequences(), batch.length,
         sequences * config_.micro_batches, config_.context());
  }
  const int64_t label_count = std::max<int64_t>(batch.label_count(), 1);
  const uint64_t key = dropout.bits();

  if (std::exchange(lacks_fp8_scales_, false)) {
    for (int pass = 0; pass < kFp8CalibrationPasses; ++pass) run_passes(batch, label_count, key);
  }

  std::optional<PendingTensor> scale;
  if (const auto found = runtime_->variables().find(loss_scale_name()); found != runtime_->variables().end()) {
    scale.emplace(runtime_->device(), found->second);
  }
  executables_.back().write_one(kLearningRate, lr);
  std::vector<PendingPass> passes = run_passes(batch, label_count, key);
  if (config_.data_parallel.all_reduce == DataParallel::AllReduce::on_host)
    all_reduce_gradients(*group_, *runtime_, config_.data_parallel.bucket_bytes);
  if (executables_.size() > 1) {
    executables_.back().run();
    last_stages_.back() = {0};
  }
  return {label_count, std::move(scale), measure_names_, std::move(passes), executables_.back().read(kNorm)};
}

size_t TrainingStep::plan_for(int64_t pass) const {
  if (pass == 0) return 0;
  return pass + 1 < config_.passes() ? 1 : executables_.size() - 2;
}

std::vector<PendingPass> TrainingStep::run_passes(const Batch& batch, int64_t label_count, uint64_t key) {
  const int64_t sequences = config_.micro_batch.sequences;
  const int64_t length = config_.micro_batch.length;
  const int64_t text_tokens = batch.text_tokens();
  std::vector<PendingPass> passes;
  last_stages_.assign(executables_.size(), {});
  const int64_t begin = config_.data_parallel.begin(batch.sequences());
  const int64_t end = config_.data_parallel.end(batch.sequences());
  // A rank runs every pass, if need be on nothing but padding: the first clears the gradients, and the last sums them.
  const int64_t padded_end = config_.data_parallel.all_reduce == DataParallel::AllReduce::none
                                 ? end
                                 : begin + config_.micro_batches * sequences;
  for (int64_t first = begin; first < padded_end; first += sequences) {
    const int64_t real = std::clamp<int64_t>(end - first, 0, sequences);
    const Batch whole = batch.slice(first, real).slice(0, sequences);
    for (int64_t start = 0; start < batch.length; start += length) {
      const size_t plan = plan_for(std::ssize(passes));
      Executable& executable = executables_[plan];
      const Batch part = whole.chunk(start, length);
      write_text(executable, part.tokens, part.positions, part.lengths);
      executable.write_one(kTokenWeight, 1 / static_cast<float>(label_count));
      // Dropout numbers the tokens of every sequence's first chunk, then those of the second, and so on.
      const auto first_token = static_cast<uint32_t>(start * batch.sequences() + first * length);
      executable.write_one(kDropoutKey,
                           DropoutKey{static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32), first_token});
      if (has_experts_) write_balancing_inputs(executable, text_mask(whole, start, length), text_tokens);

      PendingPass pass{run_with_targets(executable, part.targets, &last_stages_[plan])};
      if (has_experts_) pass.balancing_loss.emplace(executable.read(port::kBalancingLoss));
      for (const std::string& name : measure_names_) {
        pass.measures.push_back(executable.read(std::string(kMeasurePrefix) + name));
      }
      if (!measure_names_.empty()) pass.targets = part.targets;
      passes.push_back(std::move(pass));
    }
  }
  return passes;
}

}  // namespace whelp
