#include "models/lora.h"

#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "core/error.h"
#include "graph/expert_functions.h"
#include "graph/functions.h"
#include "io/messages.h"

namespace whelp {
namespace {

constexpr int64_t kMaxRank = 4096;

/// A module's A and B in the graph.
struct Factors {
  Factors(const Scope& root, const Parameter& matrix, const LoraConfig& config) {
    const auto [first, second] = factors_of(matrix, config);
    a = (root / first.name).parameter(first);
    b = (root / second.name).parameter(second);
  }

  Value a, b;
  /// Its columns, among those of the layers of one matmul.
  op::LoraUp::Band band;
};

/// By their values.
using Matrices = std::map<ValueId, Parameter>;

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

void adapt_linear_layers(const Scope& root, const Matrices& adapted, const LoraConfig& config) {
  Graph& graph = root.graph();
  add_terms(graph, [&](const Node& node) -> Value {
    const auto* gemm = node.op.as<op::Matmul>();
    if (gemm == nullptr) return {};
    std::vector<Factors> layers;
    int64_t first_column = 0;
    for (const ValueId weight : graph.parts_of(node.inputs[op::Matmul::kB])) {
      const op::LoraUp::Band band{first_column, gemm->transpose_b ? graph[weight].rows() : graph[weight].columns()};
      if (adapted.contains(weight)) layers.emplace_back(root, adapted.at(weight), config).band = band;
      first_column += band.columns;
    }
    if (layers.empty()) return {};
    const Value x = graph[node.inputs[op::Matmul::kA]];
    return low_rank_term(root.pass(), x, layers, graph[node.outputs[0]].columns(), config.scale);
  });
}

/// In this order, a device can fuse the term into the experts' own matmul.
void adapt_experts(const Scope& root, const Matrices& adapted, const LoraConfig& config) {
  using Op = op::ExpertMatmul;
  Graph& graph = root.graph();
  for (const Node& node : std::exchange(graph.nodes, {})) {
    const Op* own = node.op.as<Op>();
    if (own == nullptr || !adapted.contains(node.inputs[Op::kMatrices])) {
      graph.nodes.push_back(node);
      continue;
    }
    const auto input = [&](int index) { return graph[node.inputs[index]]; };
    const auto if_own = [&](op::TokenSide side) { return own->tokens == side ? side : op::TokenSide::none; };
    const Routing routing{.offsets = input(op::Routes::kOffsets),
                          .choices = input(op::Routes::kChoices),
                          .slots = input(op::Routes::kSlots)};
    const Factors factors(root, adapted.at(node.inputs[Op::kMatrices]), config);
    const Value low_rank = expert_matmul(routing, input(Op::kX), factors.a,
                                         {.tokens = if_own(op::TokenSide::input), .factor = config.scale});
    const Value plain = expert_matmul(routing, input(Op::kX), input(Op::kMatrices), *own);
    const Value term = expert_matmul(routing, low_rank, factors.b, {.tokens = if_own(op::TokenSide::output)});
    graph.append(op::Add{}, {plain, term}, {graph[node.outputs[0]]});
  }
}

void check_rank(int64_t rank) {
  if (rank < 1 || rank > kMaxRank) refuse("LoRA's rank must be from 1 to {}, not {}", kMaxRank, rank);
}

}  // namespace

std::array<Parameter, 2> factors_of(const Parameter& matrix, const LoraConfig& config) {
  const std::string module = module_of(matrix);
  const int64_t rank = config.rank_of(module);
  const bool is_flipped = matrix.hidden == HiddenLayout::inputs_by_outputs;
  const int64_t inputs = matrix.shape[is_flipped ? 0 : 1];
  // As much as PEFT's uniform distribution has.
  const auto deviation = static_cast<float>(1 / std::sqrt(3 * static_cast<double>(inputs)));
  const Parameter::Experts experts{matrix.experts.count, matrix.experts.chosen};
  return {
      Parameter{.name = module + std::string(kLoraA),
                .shape = {matrix.matrices() * rank, inputs},
                .init = {.deviation = deviation},
                .experts = experts},
      Parameter{
          .name = module + std::string(kLoraB), .shape = {matrix.shape[is_flipped ? 1 : 0], rank}, .experts = experts}};
}

bool is_listed(std::string_view module, const std::set<std::string>& list) {
  while (!list.contains(std::string(module))) {
    const size_t dot = module.find('.');
    if (dot == std::string_view::npos) return false;
    module.remove_prefix(dot + 1);
  }
  return true;
}

LoraConfig checked_lora(LoraConfig config, std::span<const Parameter> parameters) {
  check_rank(config.rank);
  for (const auto& [module, rank] : config.other_ranks) check_rank(rank);
  if (!std::isfinite(config.scale)) refuse("LoRA's scale must be finite, not {}", config.scale);
  const bool takes_all = config.modules.empty();
  std::set<std::string> linear;
  for (const Parameter& parameter : parameters) {
    if (!is_adaptable(parameter)) continue;
    linear.insert(module_of(parameter));
    if (takes_all && !parameter.is_router) config.modules.insert(module_of(parameter));
  }
  if (linear.empty()) refuse("LoRA adapts linear layers, and the model has none");
  for (const std::string& module : config.modules) {
    if (!linear.contains(module)) refuse("LoRA cannot adapt {}: the model has no such linear layer", quote(module));
  }
  return config;
}

void add_lora(const Scope& root, const LoraConfig& config) {
  Matrices adapted;
  for (Parameter& parameter : root.graph().parameters) {
    parameter.trainable = false;
    if (parameter.hidden != HiddenLayout::none) parameter.kept_as = config.frozen_dtype;
    if (is_adaptable(parameter) && config.modules.contains(module_of(parameter))) adapted[parameter.value] = parameter;
  }
  adapt_linear_layers(root, adapted, config);
  adapt_experts(root, adapted, config);
}

}  // namespace whelp
