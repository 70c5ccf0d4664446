#include "models/lora.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "graph/functions.h"
#include "io/messages.h"
#include "models/passes.h"
#include "models/trainable_tokens.h"

namespace whelp {
namespace {

constexpr int64_t kMaxRank = 4096;

/// One adapted layer, among those of a matmul.
struct Factors {
  Factors(const Scope& root, const std::string& module, int64_t inputs, op::LoraUp::Band outputs, int64_t rank)
      : band(outputs) {
    // As much as PEFT's uniform distribution has.
    const auto deviation = static_cast<float>(1 / std::sqrt(3 * static_cast<double>(inputs)));
    a = (root / (module + std::string(kLoraA))).parameter({.shape = {rank, inputs}, .init = {.deviation = deviation}});
    b = (root / (module + std::string(kLoraB))).parameter({.shape = {band.columns, rank}});
  }

  Value a, b;
  op::LoraUp::Band band;
};

/// Of several layers at once, with one pass over x and one over the result. It is absent if their sizes allow none.
Value stacked_term(Value x, std::span<const Factors> layers, int64_t outputs, float scale) {
  op::LoraUp up{.scale = scale};
  std::vector<Value> as;
  std::vector<Value> bs;
  for (const auto& [a, b, band] : layers) {
    as.push_back(a);
    bs.push_back(b);
    up.bands.push_back(band);
  }
  if (layers.size() > 1 && !(can_stack(as) && can_stack(bs))) return {};
  const Value thin = matmul(x, x.graph().stack(as), {.transpose_b = true});
  return lora_up(up, thin, x.graph().stack(bs), outputs);
}

Value low_rank_term(const Pass& pass, Value x, std::span<const Factors> layers, int64_t outputs, float scale) {
  if (!pass.stacked) {
    return matmul(matmul(x, layers[0].a, {.transpose_b = true}) * scale, layers[0].b, {.transpose_b = true});
  }
  if (const Value all = stacked_term(x, layers, outputs, scale)) return all;
  Value sum;
  for (const Factors& layer : layers) {
    const Value term = stacked_term(x, {&layer, 1}, outputs, scale);
    sum = sum ? sum + term : term;
  }
  return sum;
}

}  // namespace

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
    if (parameter.hidden == HiddenLayout::none) continue;
    parameter.kept_as = config_.frozen_dtype;
    if (config_.modules.contains(module_of(parameter))) adapted[parameter.value] = module_of(parameter);
  }
  const auto factors_of = [&](const Node& node) {
    std::vector<Factors> layers;
    const auto* product = node.op.as<op::Matmul>();
    if (product == nullptr) return layers;
    int64_t first_column = 0;
    for (const ValueId weight : graph.parts_of(node.inputs[op::Matmul::kB])) {
      const op::LoraUp::Band band{first_column, product->transpose_b ? graph[weight].rows() : graph[weight].columns()};
      if (const auto module = adapted.find(weight); module != adapted.end()) {
        layers.emplace_back(root, module->second, graph[node.inputs[op::Matmul::kA]].columns(), band, config_.rank);
      }
      first_column += band.columns;
    }
    return layers;
  };
  add_terms(graph, [&](const Node& node) -> Value {
    const std::vector<Factors> layers = factors_of(node);
    if (layers.empty()) return {};
    const Value x = graph[node.inputs[op::Matmul::kA]];
    return low_rank_term(root.pass(), x, layers, graph[node.outputs[0]].columns(), config_.scale);
  });
  if (!config_.tokens.empty()) add_token_rows(root, std::ssize(config_.tokens));
  return result;
}

nlohmann::json Lora::config_json() const { return base_->config_json(); }

std::span<const int32_t> trainable_tokens(const Architecture& model) {
  if (const auto* lora = dynamic_cast<const Lora*>(&model)) return lora->config().tokens;
  if (const auto* with_rows = dynamic_cast<const WithTokenRows*>(&model)) return with_rows->tokens();
  return {};
}

}  // namespace whelp
