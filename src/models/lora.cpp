#include "models/lora.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "formats/messages.h"
#include "models/passes.h"

namespace whelp {
namespace {

constexpr int64_t kMaxRank = 4096;

Value low_rank_term(const Scope& root, const std::string& module, Value x, int64_t outputs, const LoraConfig& config) {
  // As much as PEFT's uniform distribution has.
  const auto deviation = static_cast<float>(1 / std::sqrt(3 * static_cast<double>(x.columns())));
  const Value a = (root / (module + std::string(kLoraA)))
                      .parameter({.shape = {config.rank, x.columns()}, .init = {.deviation = deviation}});
  const Value b = (root / (module + std::string(kLoraB))).parameter({.shape = {outputs, config.rank}});
  return matmul(matmul(x, a, {.transpose_b = true}) * config.scale, b, {.transpose_b = true});
}

}  // namespace

std::string module_of(const Parameter& matrix) { return matrix.name.substr(0, matrix.name.rfind('.')); }

bool is_listed(std::string_view module, const std::set<std::string>& list) {
  while (!list.contains(std::string(module))) {
    const size_t dot = module.find('.');
    if (dot == std::string_view::npos) return false;
    module.remove_prefix(dot + 1);
  }
  return true;
}

Lora::Lora(std::shared_ptr<const Architecture> base, LoraConfig config)
    : base_(std::move(base)), config_(std::move(config)) {
  if (base_->is_recurrent())
    refuse("LoRA is for GPT-2 and the Llama family: BDH has one set of matrices, so tune those");
  if (config_.rank < 1 || config_.rank > kMaxRank)
    refuse("LoRA's rank must be from 1 to {}, not {}", kMaxRank, config_.rank);
  if (!std::isfinite(config_.scale)) refuse("LoRA's scale must be finite, not {}", config_.scale);
  std::set<std::string> hidden;
  for (const Parameter& parameter : parameters_of(*base_)) {
    if (parameter.hidden != HiddenLayout::none) hidden.insert(module_of(parameter));
  }
  if (hidden.empty()) refuse("LoRA adapts linear layers, and the model has none");
  if (config_.modules.empty()) config_.modules = hidden;
  for (const std::string& module : config_.modules) {
    if (!hidden.contains(module)) refuse("LoRA cannot adapt {}: the model's blocks have no such matrix", quote(module));
  }
}

Value Lora::logits(const Scope& root, Value tokens) const {
  const Value result = base_->logits(root, tokens);
  Graph& graph = root.graph();
  std::map<ValueId, std::string> adapted;
  for (Parameter& parameter : graph.parameters) {
    parameter.trainable = false;
    if (parameter.hidden != HiddenLayout::none && config_.modules.contains(module_of(parameter))) {
      adapted[parameter.value] = module_of(parameter);
    }
  }
  // The builders append to the graph, so it is emptied and filled again.
  for (Node& node : std::exchange(graph.nodes, {})) {
    const auto module = node.op.is<op::Matmul>() ? adapted.find(node.inputs[op::Matmul::kB]) : adapted.end();
    if (module == adapted.end()) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const Value x = graph[node.inputs[op::Matmul::kA]];
    const Value sum = graph[node.outputs[0]];
    const Value frozen = graph.declare(sum.type());
    node.outputs[0] = frozen.id();
    graph.nodes.push_back(std::move(node));
    graph.append(op::Add{}, {frozen, low_rank_term(root, module->second, x, sum.columns(), config_)}, {sum});
  }
  return result;
}

nlohmann::json Lora::config_json() const { return base_->config_json(); }

}  // namespace whelp
