#include "nn/layer_graph.h"

#include <algorithm>
#include <deque>
#include <span>

#include "core/error.h"
#include "graph/functions.h"
#include "io/checksum.h"

namespace whelp {
namespace {

using nn::Step;

void check_all_lead_to(int logits, std::span<const Step> steps) {
  std::vector<bool> used(steps.size());
  used[logits] = true;
  for (int index = logits; index >= 0; --index) {
    if (!used[index]) continue;
    for (const int input : steps[index].inputs) used[input] = true;
  }
  // The last is where the user dropped a result. The others may only lead there.
  for (int index = static_cast<int>(steps.size()); index-- > 0;) {
    if (used[index] || (steps[index].may_be_unused && index < logits)) continue;
    refuse("{}: its result never reaches the logits; use it, or leave it out", steps[index].title());
  }
}

void number_repeated_labels(std::span<Step> steps) {
  std::map<std::string, int> uses;
  for (Step& step : steps) {
    for (Step::Label& label : step.labels) {
      if (const int earlier = uses[label.name]++; earlier > 0) label.name += fmt::format(":{}", earlier);
    }
  }
}

void give_out_activations(const Step& step, nn::Built& built, const Pass& pass) {
  for (const auto& [name, first, width] : step.labels) {
    const auto wanted = pass.activations->find(name);
    if (wanted == pass.activations->end()) continue;
    wanted->second =
        reshape(built.columns(pass).slice(first, width), {pass.positions.columns(), step.rows.count * width});
  }
}

}  // namespace

std::shared_ptr<const LayerGraph> LayerGraph::record(const nn::Sizes& sizes,
                                                     const std::function<nn::Logits(const nn::Scope&)>& model) {
  const auto layers = std::make_shared<LayerGraph>();
  layers->sizes_ = sizes;
  const nn::Logits logits = model(nn::Access::make<nn::Scope>(layers, 0));
  if (nn::Access::layers(logits) != layers) {
    refuse("the definition returned the logits of another call; it must keep no handle");
  }
  layers->finish(nn::Access::index(logits));
  return layers;
}

void LayerGraph::finish(int logits) {
  check_all_lead_to(logits, steps_);
  if (std::ranges::count(steps_, "token_embedding", &Step::function) == 0) {
    refuse("the definition never looks at the tokens: begin with token_embedding");
  }
  number_repeated_labels(steps_);
  is_finished_ = true;
}

Head LayerGraph::build(const Scope& root, Value tokens) const {
  std::deque<nn::Built> built;
  const auto site_of = [&](const Step& step) {
    nn::Site site{root / step.scope, tokens, {}, static_cast<int>(built.size())};
    for (const int input : step.inputs) site.inputs.push_back(&built[input]);
    return site;
  };
  for (const Step& step : std::span(steps_).first(steps_.size() - 1)) {
    built.emplace_back(step.build(site_of(step)), step);
    if (root.pass().activations != nullptr) give_out_activations(step, built.back(), root.pass());
  }
  const nn::Site head = site_of(steps_.back());
  const Value hidden = head[0];
  std::ranges::find(root.graph().parameters, head[1].id(), &Parameter::value)->is_head = true;
  return {hidden, head[1], soft_cap_};
}

ModelMemory LayerGraph::memory() const {
  ModelMemory memory;
  for (const Step& step : steps_) {
    if (step.memory) memory.layers.push_back(*step.memory);
  }
  return memory;
}

std::vector<NamedActivation> LayerGraph::activations() const {
  std::vector<NamedActivation> all;
  for (const Step& step : steps_) {
    for (const Step::Label& label : step.labels) all.push_back({label.name, step.rows.count * label.width});
  }
  return all;
}

std::string LayerGraph::checksum() const {
  std::vector<std::string> sums;
  for (const Step& step : steps_) {
    std::string text =
        fmt::format("{} {} {}x{} {}", step.function, step.scope, step.rows.count, step.rows.width, step.details);
    for (const int input : step.inputs) text += ' ' + sums[input];
    sums.push_back(step.is_identity ? sums[step.inputs.front()] : fmt::format("{:08x}", crc32_of(text)));
  }
  return sums.back();
}

}  // namespace whelp
