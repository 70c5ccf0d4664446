#include "models/balancing_loss.h"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/functions.h"

namespace whelp {
namespace {

constexpr const char* kIsText = "is_text";
/// The micro-batch's share of the step, over the square of its tokens, since the graph multiplies two sums.
constexpr const char* kFactor = "balancing_factor";

/// Of some layers, over their tokens: [1, experts].
struct Load {
  Value picks, probabilities;
  double layers = 0;
};

/// By the number of experts. Each layer's sums follow its router, so that its probabilities need not be kept.
std::map<int64_t, Load> sum_loads(Graph& graph) {
  std::map<int64_t, Load> loads;
  Value is_text;
  // The builders append to the graph, so it is emptied and filled again.
  for (const Node& node : std::exchange(graph.nodes, {})) {
    graph.nodes.push_back(node);
    if (!node.op.is<op::Route>()) continue;
    const Value probabilities = graph[node.outputs[op::Route::kProbabilities]];
    const Value picks = graph.declare(probabilities.type());
    graph.nodes.back().outputs[op::Route::kPicks] = picks.id();
    if (!is_text) is_text = graph.input(kIsText, {DType::f32, {1, picks.rows()}});
    const auto add_to = [&](Value& sum, Value by_token) {
      const Value term = matmul(is_text, by_token);
      sum = sum ? sum + term : term;
    };
    Load& load = loads[picks.columns()];
    add_to(load.picks, picks);
    add_to(load.probabilities, probabilities);
    ++load.layers;
  }
  return loads;
}

}  // namespace

Value add_balancing_loss(Graph& graph) {
  Value sum;
  for (const auto& [experts, load] : sum_loads(graph)) {
    const double scale = static_cast<double>(experts) / (load.layers * load.layers);
    const Value term = row_sum(stop_gradient(load.picks) * load.probabilities) * scale;
    sum = sum ? sum + term : term;
  }
  if (!sum) return {};
  const Value loss = sum * graph.input(kFactor, sum.type());
  graph.output(port::kBalancingLoss, loss);
  return loss;
}

void write_balancing_inputs(Executable& executable, std::span<const float> is_text, int64_t step_tokens) {
  const int64_t tokens = std::ranges::count(is_text, 1.0F);
  executable.write(kIsText, is_text);
  executable.write_one(kFactor, tokens == 0 ? 0 : 1 / static_cast<float>(tokens * step_tokens));
}

}  // namespace whelp
