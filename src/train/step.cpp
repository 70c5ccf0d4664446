#include "train/step.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "graph/autodiff.h"

namespace whelp {
namespace {

constexpr const char* kDropoutKey = "dropout_key";
constexpr const char* kTokenWeight = "token_weight";
constexpr const char* kRate = "rate";
constexpr const char* kVerdict = "verdict";

/// Each trainable parameter, with the variable that holds its gradient.
std::vector<Update> gradient_variables(Graph& graph) {
  std::vector<Update> updates;
  for (const Parameter& parameter : graph.parameters) {
    if (!parameter.trainable) continue;
    const TensorType type{DType::f32, graph[parameter.value].type().shape};
    updates.push_back({parameter, graph.variable({Role::gradient, parameter.name}, type)});
  }
  return updates;
}

/// Appends forward and backward, and returns the gradients that they leave in the variables.
std::vector<Update> add_gradients(Graph& graph, const Architecture& model, const PassShape& shape, bool accumulate) {
  graph.enable_dropout(kDropoutKey);
  const Value loss = add_scoring(graph, model, shape).loss.total;
  std::vector<Update> updates = gradient_variables(graph);
  std::vector<Value> sources;
  std::vector<Value> sums_so_far;
  for (const auto& [parameter, variable] : updates) {
    sources.push_back(graph[parameter.value]);
    if (accumulate) sums_so_far.push_back(variable);
  }
  const std::vector<Value> gradients =
      differentiate(loss, graph.input(kTokenWeight, loss.type()), sources, sums_so_far);
  for (size_t i = 0; i < updates.size(); ++i) {
    graph.store(updates[i].gradient, gradients[i]);
    updates[i].gradient = gradients[i];
  }
  return updates;
}

void add_update(Graph& graph, std::span<const Update> updates, const StepConfig& config) {
  std::vector<Value> gradients(updates.size());
  std::ranges::transform(updates, gradients.begin(), &Update::gradient);
  const Value verdict = gradient_clip(gradients, config.max_norm);
  graph.output(kVerdict, verdict);
  add_adamw(updates, verdict, graph.input(kRate, {DType::f32, {1}}), config.optimizer);
}

}  // namespace

std::vector<Plan> plan_step(Device& device, const Architecture& model, const StepConfig& config) {
  std::vector<Graph> graphs(config.micro_batches == 1 ? 1 : 3);
  std::vector<Update> updates = add_gradients(graphs[0], model, config.micro_batch, false);
  if (graphs.size() > 1) {
    add_gradients(graphs[1], model, config.micro_batch, true);
    for (const Parameter& parameter : graphs[0].parameters) {
      graphs[2].parameter(parameter, graphs[0][parameter.value].type());
    }
    updates = gradient_variables(graphs[2]);
  }
  add_update(graphs.back(), updates, config);

  std::vector<Plan> plans;
  plans.reserve(graphs.size());
  for (Graph& graph : graphs) plans.emplace_back(device, std::move(graph), PlanOptions{.recompute = config.recompute});
  return plans;
}

PendingStep::PendingStep(std::vector<PendingTensor> losses, PendingTensor verdict, int64_t scored_tokens)
    : losses_(std::move(losses)), verdict_(std::move(verdict)), scored_tokens_(scored_tokens) {}

StepFigures PendingStep::wait() && {
  double total = 0;
  for (PendingTensor& loss : losses_) total += std::move(loss).wait().values()[0];
  op::ClipVerdict verdict{};
  std::memcpy(&verdict, std::move(verdict_).wait().bytes.data(), sizeof verdict);
  return {total / static_cast<double>(scored_tokens_), verdict.norm, verdict.found_inf != 0};
}

TrainingStep::TrainingStep(Runtime& runtime, std::span<const Plan> plans, const StepConfig& config) : config_(config) {
  runtime.reserve(plans);
  for (const Plan& plan : plans) executables_.push_back(runtime.load(plan));
}

PendingStep TrainingStep::run(const Batch& batch, float rate, Random dropout) {
  const int64_t sequences = config_.micro_batch.sequences;
  if (batch.length != config_.micro_batch.length || batch.sequences() > sequences * config_.micro_batches) {
    fail("a batch of {} x {} tokens does not fit a step of {} x {}", batch.sequences(), batch.length,
         sequences * config_.micro_batches, config_.micro_batch.length);
  }
  const int64_t scored_tokens = std::max<int64_t>(batch.scored_tokens(), 1);
  const uint64_t key = dropout.bits();

  executables_.back().write_one(kRate, rate);
  std::vector<PendingTensor> losses;
  for (int64_t first = 0; first < batch.sequences(); first += sequences) {
    Executable& executable = executables_[first == 0 ? 0 : 1];
    const Batch part = batch.slice(first, sequences);
    executable.write<int32_t>(port::kTokens, part.tokens);
    executable.write<int32_t>(port::kPositions, part.positions);
    executable.write<int32_t>(port::kTargets, part.targets);
    executable.write_one(kTokenWeight, 1 / static_cast<float>(scored_tokens));
    executable.write_one(kDropoutKey, DropoutKey{static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32),
                                                 static_cast<uint32_t>(first * batch.length)});
    executable.run();
    losses.push_back(executable.read(port::kLoss));
  }
  if (executables_.size() > 1) executables_.back().run();
  return {std::move(losses), executables_.back().read(kVerdict), scored_tokens};
}

}  // namespace whelp
