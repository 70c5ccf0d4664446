#include "models/lora.h"

#include <cmath>
#include <map>
#include <vector>

#include "core/error.h"
#include "graph/functions.h"
#include "io/messages.h"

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
  const Value low_rank = matmul(x, x.graph().stack(as), {.transpose_b = true});
  return lora_up(up, low_rank, x.graph().stack(bs), outputs);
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

LoraConfig checked_lora(LoraConfig config, std::span<const Parameter> parameters) {
  if (config.rank < 1 || config.rank > kMaxRank) {
    refuse("LoRA's rank must be from 1 to {}, not {}", kMaxRank, config.rank);
  }
  if (!std::isfinite(config.scale)) refuse("LoRA's scale must be finite, not {}", config.scale);
  std::set<std::string> linear;
  for (const Parameter& parameter : parameters) {
    if (parameter.hidden != HiddenLayout::none) linear.insert(module_of(parameter));
  }
  if (linear.empty()) refuse("LoRA adapts linear layers, and the model has none");
  if (config.modules.empty()) config.modules = linear;
  for (const std::string& module : config.modules) {
    if (!linear.contains(module)) refuse("LoRA cannot adapt {}: the model has no such linear layer", quote(module));
  }
  return config;
}

void add_lora(const Scope& root, const LoraConfig& config) {
  Graph& graph = root.graph();
  std::map<ValueId, std::string> adapted;
  for (Parameter& parameter : graph.parameters) {
    parameter.trainable = false;
    if (parameter.hidden == HiddenLayout::none) continue;
    parameter.kept_as = config.frozen_dtype;
    if (config.modules.contains(module_of(parameter))) adapted[parameter.value] = module_of(parameter);
  }
  const auto factors_of = [&](const Node& node) {
    std::vector<Factors> layers;
    const auto* gemm = node.op.as<op::Matmul>();
    if (gemm == nullptr) return layers;
    int64_t first_column = 0;
    for (const ValueId weight : graph.parts_of(node.inputs[op::Matmul::kB])) {
      const op::LoraUp::Band band{first_column, gemm->transpose_b ? graph[weight].rows() : graph[weight].columns()};
      if (const auto module = adapted.find(weight); module != adapted.end()) {
        layers.emplace_back(root, module->second, graph[node.inputs[op::Matmul::kA]].columns(), band, config.rank);
      }
      first_column += band.columns;
    }
    return layers;
  };
  add_terms(graph, [&](const Node& node) -> Value {
    const std::vector<Factors> layers = factors_of(node);
    if (layers.empty()) return {};
    const Value x = graph[node.inputs[op::Matmul::kA]];
    return low_rank_term(root.pass(), x, layers, graph[node.outputs[0]].columns(), config.scale);
  });
}

}  // namespace whelp
