#include <cmath>

#include "graph/functions.h"
#include "nn/activations.h"
#include "nn/call.h"
#include "whelp/nn.h"

namespace whelp::nn {
namespace {

Value of_equal_shapes(const char* function, const Value& a, const Value& b, Call::Build build) {
  Call call(function, a, b);
  call.require(call.rows(0) == call.rows(1), "it takes equal shapes, not {} and {}", describe(call.rows(0)),
               describe(call.rows(1)));
  return call.gives(call.rows(), std::move(build));
}

}  // namespace

Value activation(std::string_view name, const Value& x) {
  Call("activation", x).require(find_activation(name) == find_activation("gelu_tanh"), "it cannot be {}", name);
  return gelu(x);
}

Value gated_activation(std::string_view name, const Value& gate_up) {
  Call call("gated_activation", gate_up);
  call.require(find_activation(name) == find_activation("silu"), "it cannot be {}", name);
  const int64_t width = gate_up.width() / 2;
  return call.gives({call.rows().count, width}, [=](const Site& site) {
    if (site.pass().stacked && site.columns(0).is_whole()) return swiglu(site[0]);
    const std::vector<whelp::Value> halves = site.columns(0).split({width, width});
    return silu_gate(halves[0], halves[1]);
  });
}

Value gelu(const Value& x) {
  Call call("gelu", x);
  return call.gives(call.rows(), [](const Site& site) { return gelu(site[0]); });
}

Value silu_gate(const Value& gate, const Value& up) {
  return of_equal_shapes("silu_gate", gate, up, [](const Site& site) { return silu_gate(site[0], site[1]); });
}

Value operator+(const Operand& a, const Operand& b) {
  return of_equal_shapes("sum", a.value.value(), b.value.value(), [](const Site& site) { return site[0] + site[1]; });
}

Value operator*(const Operand& a, const Operand& b) {
  if (b.value)
    return of_equal_shapes("product", *a.value, *b.value, [](const Site& site) { return site[0] * site[1]; });
  Call call("scaling", a.value.value());
  const auto factor = static_cast<float>(b.number);
  call.require(std::isfinite(factor), "the factor must be finite, not {}", factor);
  return call.gives(call.rows(), [=](const Site& site) { return site[0] * factor; }, detail(factor));
}

Value reshape(const Value& x, int64_t width) {
  Call call("reshape", x);
  const int64_t numbers = call.rows().count * x.width();
  call.require(width > 0 && numbers % width == 0, "a token's {} numbers do not divide into rows of {}", numbers, width);
  return call.gives({numbers / width, width},
                    [=](const Site& site) { return reshape(site[0], {site[0].type().elements() / width, width}); });
}

}  // namespace whelp::nn
