#include "optim/muon.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace whelp {
namespace {

/// An iteration maps each singular value s to kLinear s + kCubic s³ + kQuintic s⁵.
constexpr float kLinear = 3.4445F;
constexpr float kCubic = -4.775F;
constexpr float kQuintic = 2.0315F;

Value newton_schulz(Value x, int iterations) {
  // The Gram matrix is that of the shorter side, so a tall matrix is multiplied from the right.
  const bool is_tall = x.type().shape[1] > x.type().shape[2];
  for (int i = 0; i < iterations; ++i) {
    const Value gram = batched_matmul(x, x, {.layout = {.transpose_a = is_tall, .transpose_b = !is_tall}});
    const Value correction = batched_matmul(gram, gram, {.factor = kQuintic, .addend_factor = kCubic}, gram);
    x = batched_matmul(is_tall ? x : correction, is_tall ? correction : x, {.addend_factor = kLinear}, x);
  }
  return x;
}

/// The step's tensors have one shape and layout.
void add_stack(const MuonRule& rule, const OptimizerStep& step) {
  const UpdateInputs inputs = inputs_with_state(step, {.optimizer = "muon", .m = "m"});
  const Optimized& first = step.tensors[0];
  const int64_t rows = first.shape.at(first.shape.size() - 2) / first.matrices;
  const Value directions =
      muon_directions({decays_of(step), rule.momentum, rule.nesterov}, inputs, step.matmul_type, rows);

  const Shape shape = directions.type().shape;
  const double tallness = static_cast<double>(shape[1]) / static_cast<double>(shape[2]);
  const double widening = first.hidden == HiddenLayout::outputs_by_inputs ? tallness : 1 / tallness;
  const auto gain = static_cast<float>(std::sqrt(std::max(1.0, widening)));
  muon_step({decays_of(step), gain}, inputs, newton_schulz(directions, rule.iterations));
}

}  // namespace

void add_muon_step(const MuonRule& rule, const OptimizerStep& step) {
  std::map<std::tuple<Shape, HiddenLayout, int64_t>, std::vector<Optimized>> alike;
  std::vector<Optimized> others;
  for (const Optimized& tensor : step.tensors) {
    (tensor.hidden == HiddenLayout::none ? others : alike[{tensor.shape, tensor.hidden, tensor.matrices}])
        .push_back(tensor);
  }
  OptimizerStep part = step;
  for (const auto& [kind, tensors] : alike) {
    const int64_t bytes_each = tensors[0].weight.type().elements() * size_of(step.matmul_type);
    const auto most = static_cast<size_t>(std::max<int64_t>(step.max_tensor_bytes / bytes_each, 1));
    for (std::span left(tensors); !left.empty(); left = left.subspan(part.tensors.size())) {
      part.tensors = left.first(std::min(most, left.size()));
      add_stack(rule, part);
    }
  }
  part.tensors = others;
  if (!others.empty()) add_adamw_step(rule.adamw, part, static_cast<float>(rule.adamw_rate_factor));
}

}  // namespace whelp
