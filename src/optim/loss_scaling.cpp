#include "optim/loss_scaling.h"

#include "graph/functions.h"

namespace whelp {

Value dynamic_loss_scale(Graph& graph, const LossScaling& scaling) {
  return graph.state({loss_scale_name(), {1}, {scaling.initial_scale}}, {DType::f32, {1}});
}

void add_loss_scale_update(const LossScaling& scaling, Value found_inf) {
  Graph& graph = found_inf.graph();
  const Value tracker = graph.state({{Role::scaling, "steps_without_overflow"}, {1}}, {DType::i32, {1}});
  update_loss_scale({scaling.growth_interval, static_cast<float>(scaling.backoff)}, found_inf,
                    dynamic_loss_scale(graph, scaling), tracker);
}

}  // namespace whelp
