#include "backends/cases.h"
#include "nn/activations.h"

namespace whelp::testing {

Cases activation_cases() {
  Cases cases;
  for (const Activation& activation : activations()) {
    const std::string name(activation.name);
    cases.push_back({name, [&activation](Trial& t) { return activation(t.activation({7, 45}, {0, 3})); }});
    // Far from 0, an exponential inside a formula overflows unless it is guarded.
    cases.push_back(
        {name + "_far_out", [&activation](Trial& t) { return activation(t.activation({7, 45}, {0, 60})); }});
  }
  return cases;
}

}  // namespace whelp::testing
