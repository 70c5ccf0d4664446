#include "optim/optimizer.h"

#include <cmath>

#include "core/error.h"
#include "optim/muon.h"

namespace whelp {
namespace {

void check_fraction(const char* name, double value) {
  if (!(value >= 0 && value < 1)) refuse("{} must be at least 0 and below 1, not {}", name, value);
}

/// Padding and unused rows have no gradient, so without an ε they would get 0 / 0.
void check_epsilon(double epsilon) {
  if (!(epsilon >= 1e-30 && epsilon <= 1e30)) refuse("epsilon must be from 1e-30 to 1e30, not {}", epsilon);
}

template <typename Moments>
void check(const Moments& rule) {
  check_fraction("beta1", rule.beta1);
  check_fraction("beta2", rule.beta2);
  check_epsilon(rule.epsilon);
}

void check(const SgdRule& rule) {
  check_fraction("momentum", rule.momentum);
  check_fraction("dampening", rule.dampening);
  if (rule.nesterov && (rule.momentum == 0 || rule.dampening != 0)) {
    refuse("nesterov needs a momentum above 0 and no dampening, but they are {} and {}", rule.momentum, rule.dampening);
  }
}

void check(const AdagradRule& rule) { check_epsilon(rule.epsilon); }

void check(const MuonRule& rule) {
  check_fraction("momentum", rule.momentum);
  if (rule.iterations < 1 || rule.iterations > 99) refuse("iterations must be from 1 to 99, not {}", rule.iterations);
  if (!(rule.adamw_rate_factor >= 0 && rule.adamw_rate_factor <= 1e30)) {
    refuse("AdamW's learning rate must be from 0 to 1e30 times Muon's, not {} times", rule.adamw_rate_factor);
  }
  check(rule.adamw);
}

}  // namespace

void add_faster_step(const OptimizerStep& step, float lr_factor) {
  update(op::AdamW{{decays_of(step).weight_decay, lr_factor}, AdamWRule{}},
         inputs_with_state(step, {"faster", "count", "m", "v"}));
}

void check_rule(const UpdateRule& rule) {
  std::visit([](const auto& chosen) { check(chosen); }, rule);
}

void add_optimizer_step(const UpdateRule& rule, const OptimizerStep& step) {
  struct Adder {
    void operator()(const AdamWRule& adamw) const { add_adamw_step(adamw, step); }
    void operator()(const SgdRule& sgd) const {
      update(op::Sgd{decays_of(step), sgd},
             inputs_with_state(step, {"sgd", "count", sgd.momentum != 0 ? "m" : nullptr}));
    }
    void operator()(const AdagradRule& adagrad) const {
      update(op::Adagrad{decays_of(step), adagrad}, inputs_with_state(step, {.optimizer = "adagrad", .v = "v"}));
    }
    void operator()(const LambRule& lamb) const {
      update(op::Lamb{decays_of(step), lamb}, inputs_with_state(step, {"lamb", "count", "m", "v"}));
    }
    void operator()(const MuonRule& muon) const { add_muon_step(muon, step); }

    const OptimizerStep& step;
  };
  check_rule(rule);
  std::visit(Adder{step}, rule);
}

}  // namespace whelp
