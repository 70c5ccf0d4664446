#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "tensor_exchange.h"
#include "whelp/optimizer.h"

namespace whelp::python {
namespace {

namespace nb = nanobind;
using Tensors = std::vector<Tensor>;
/// The fields of a LearnedTensor.
using Learned = std::tuple<std::string, Argument, Argument, std::optional<Argument>, double, int, size_t>;

template <typename T = double>
T field(nb::handle options, const char* name) {
  T value{};
  if (!nb::try_cast(options.attr(name), value)) throw InputError(std::string(name) + " has the wrong type");
  return value;
}

AdamWRule adamw_rule(nb::handle rule) {
  return {field(rule, "beta1"), field(rule, "beta2"), field(rule, "epsilon"), field<bool>(rule, "raw_epsilon")};
}

/// Takes one of the classes of whelp.ops.
UpdateRule update_rule(nb::handle rule) {
  const auto is = [&](const char* name) { return nb::isinstance(rule, nb::module_::import_("whelp.ops").attr(name)); };
  if (is("AdamWRule")) return adamw_rule(rule);
  if (is("SgdRule")) return SgdRule{field(rule, "momentum"), field(rule, "dampening"), field<bool>(rule, "nesterov")};
  if (is("AdagradRule")) return AdagradRule{field(rule, "epsilon")};
  if (is("LambRule")) return LambRule{field(rule, "beta1"), field(rule, "beta2"), field(rule, "epsilon")};
  if (!is("MuonRule"))
    throw InputError("Optimizer: a rule is an AdamWRule, SgdRule, AdagradRule, LambRule or MuonRule");
  return MuonRule{field(rule, "momentum"), field<bool>(rule, "nesterov"), field<int>(rule, "iterations"),
                  adamw_rule(rule.attr("adamw")), field(rule, "adamw_rate_factor")};
}

/// It does not keep the caller's tensors alive.
class BoundOptimizer {
 public:
  /// `rules` is one rule, or a list with one for each group. `scaling` is a LossScaling or None.
  BoundOptimizer(SharedDevice& device, uintptr_t stream, const std::vector<Learned>& learned, nb::handle rules,
                 double max_norm, const std::optional<Argument>& scale, nb::handle scaling,
                 const std::vector<std::pair<std::string, Argument>>& state)
      : device_(device) {
    OptimizerOptions settings{.max_norm = max_norm};
    if (nb::isinstance<nb::list>(rules)) {
      for (const nb::handle rule : rules) settings.group_rules.push_back(update_rule(rule));
    } else {
      settings.rule = update_rule(rules);
    }
    if (!scaling.is_none()) {
      settings.loss_scale = LossScaling{field(scaling, "initial_scale"), field<int>(scaling, "growth_interval"),
                                        field(scaling, "backoff")};
    }
    device.run(stream, [&] {
      std::vector<LearnedTensor> tensors;
      tensors.reserve(learned.size());
      for (const auto& [name, weight, gradient, copy, decay, hidden, group] : learned) {
        tensors.push_back({name, device.wrap(weight), device.wrap(gradient), device.wrap(copy), decay,
                           static_cast<HiddenMatrix>(hidden), group});
      }
      OptimizerOptions options = settings;
      if (scale) options.loss_scale = device.wrap(scale);
      for (const auto& [name, argument] : state) options.state[name] = device.wrap(argument);
      optimizer_.emplace(tensors, options);
      return Tensors{};
    });
  }
  BoundOptimizer(const BoundOptimizer&) = delete;
  BoundOptimizer& operator=(const BoundOptimizer&) = delete;
  ~BoundOptimizer() {
    const auto lock = device_.lock();
    check_ = {};
    optimizer_.reset();
  }

  void step(uintptr_t stream, const std::vector<double>& learning_rates) {
    device_.run(stream, [&] {
      check_ = optimizer_->step(learning_rates);
      return Tensors{};
    });
  }

  /// Of the last step.
  std::vector<Lent> check(uintptr_t stream) {
    return device_.run(stream, [&] { return Tensors{check_.norm, check_.found_inf}; });
  }

  std::pair<std::vector<std::string>, std::vector<Lent>> state(uintptr_t stream) {
    std::vector<std::string> names;
    std::vector<Lent> lent = device_.run(stream, [&] {
      Tensors tensors;
      for (const auto& [name, tensor] : optimizer_->state()) {
        names.push_back(name);
        tensors.push_back(tensor);
      }
      return tensors;
    });
    return {std::move(names), std::move(lent)};
  }

 private:
  SharedDevice device_;
  std::optional<Optimizer> optimizer_;
  GradientCheck check_;
};

}  // namespace

void bind_optimizer(nb::module_& module) {
  nb::class_<BoundOptimizer>(module, "Optimizer")
      .def(nb::init<SharedDevice&, uintptr_t, const std::vector<Learned>&, nb::handle, double,
                    const std::optional<Argument>&, nb::handle, const std::vector<std::pair<std::string, Argument>>&>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def("step", &BoundOptimizer::step)
      .def("check", &BoundOptimizer::check)
      .def("state", &BoundOptimizer::state);
}

}  // namespace whelp::python
