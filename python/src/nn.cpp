#include "whelp/nn.h"

#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "bindings.h"

// whelp/nn.h, with PyTorch's keywords. The functions of each element need no line here: nn.py makes them from the
// engine's list.

namespace whelp::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)
using nn::Scope;
using nn::Value;

constexpr double kStd = 0.02;
constexpr double kEps = 1e-5;

std::optional<nn::Operand> as_operand(nb::handle given) {
  if (nb::isinstance<Value>(given)) return nb::cast<const Value&>(given);
  if (double number = 0; nb::try_cast(given, number)) return number;
  return std::nullopt;
}

Value elementwise(std::string_view function, const nb::tuple& given) {
  std::vector<nn::Operand> operands;
  for (const nb::handle item : given) {
    const std::optional<nn::Operand> operand = as_operand(item);
    if (!operand) {
      throw nb::type_error(
          fmt::format("{} takes values and numbers, not {}", function, nb::inst_name(item).c_str()).c_str());
    }
    operands.push_back(*operand);
  }
  return nn::elementwise(function, operands);
}

void bind_operators(nb::class_<Value>& value) {
  const auto bind = [&](const char* method, const char* reflected, const char* function) {
    for (const bool is_reflected : {false, true}) {
      value.def(is_reflected ? reflected : method, [=](const Value& self, nb::handle given) -> nb::object {
        const std::optional<nn::Operand> other = as_operand(given);
        if (!other) return nb::not_implemented();
        using Operands = std::vector<nn::Operand>;
        return nb::cast(nn::elementwise(function, is_reflected ? Operands{*other, self} : Operands{self, *other}));
      });
    }
  };
  bind("__add__", "__radd__", "add");
  bind("__sub__", "__rsub__", "subtract");
  bind("__mul__", "__rmul__", "multiply");
  bind("__truediv__", "__rtruediv__", "divide");
  bind("__pow__", "__rpow__", "pow");
  bind("__gt__", "__lt__", "greater");
  value.def("__neg__", [](const Value& x) { return -x; });
  value.def("__abs__", [](const Value& x) { return nn::elementwise("abs", {x}); });
  value.def("__bool__", [](const Value&) -> bool {
    throw nb::type_error("a value has no numbers while the model is recorded: choose with nn.where, not with `if`");
  });
  // Python's own would compare the handles, and its False would pass for the number 0.
  for (const char* method : {"__eq__", "__ne__", "__ge__", "__le__"}) {
    value.def(
        method,
        [](const Value&, nb::handle) -> bool {
          throw nb::type_error("values compare only with < and >: for x >= y, write 1 - (x < y)");
        },
        "other"_a.none());
  }
}

void bind_handles(nb::module_& module) {
  using nn::Sizes;
  nb::class_<Sizes>(module, "Sizes", "The data's vocabulary, and the run's settings of the same names.")
      .def_ro("vocabulary", &Sizes::vocabulary)
      .def_ro("context", &Sizes::context)
      .def_ro("layers", &Sizes::layers)
      .def_ro("heads", &Sizes::heads)
      .def_ro("width", &Sizes::width)
      .def_ro("dropout", &Sizes::dropout);
  nb::class_<Scope>(module, "Scope", R"(A place in the model's tree of names, as in root / "blocks" / 3 / "mlp".)")
      .def("__truediv__", nb::overload_cast<std::string_view>(&Scope::operator/, nb::const_), nb::is_operator())
      .def("__truediv__", nb::overload_cast<int64_t>(&Scope::operator/, nb::const_), nb::is_operator());
  const nb::class_<nn::Table> table(module, "Table", "A learned row for each token, or for each position.");
  const nb::class_<nn::Logits> logits(module, "Logits", "The end of a model, which only output_head gives.");
  nb::class_<Value> value(module, "Value", "A row of numbers for each token.");
  value.def_prop_ro("width", &Value::width);
  value.def("__repr__", [](const Value& x) { return fmt::format("<whelp.nn.Value of width {}>", x.width()); });
  bind_operators(value);
}

/// Of one value or of three.
template <typename... Inputs>
void bind_attention(nb::module_& module, const char* description, const auto&... names) {
  module.def(
      "causal_attention",
      [](const Scope& scope, const Inputs&... inputs, int heads, std::optional<int> kv_heads, float dropout,
         std::optional<double> base, const std::optional<std::vector<double>>& frequencies, std::optional<int> window,
         bool qk_norm, float eps, float offset, std::optional<double> scale, std::optional<int64_t> rotary_size,
         double rotary_scale, std::optional<int64_t> original_context,
         const std::optional<std::vector<double>>& long_frequencies, double query_growth) {
        if (scale == 0) throw nb::value_error("scale must be above 0, or None for 1 / sqrt(a head's size)");
        return nn::causal_attention(
            scope, inputs...,
            {heads, kv_heads.value_or(0), dropout, base.value_or(0), frequencies.value_or(std::vector<double>{}),
             window.value_or(0), qk_norm, eps, offset, scale.value_or(0), rotary_size.value_or(0), rotary_scale,
             original_context.value_or(0), long_frequencies.value_or(std::vector<double>{}), query_growth});
      },
      "scope"_a, names..., nb::kw_only(), "heads"_a, "kv_heads"_a = nb::none(), "dropout"_a = 0.0,
      "rotary_base"_a = nb::none(), "rotary_frequencies"_a = nb::none(), "window"_a = nb::none(), "qk_norm"_a = false,
      "qk_norm_eps"_a = kEps, "qk_norm_offset"_a = 0.0, "scale"_a = nb::none(), "rotary_size"_a = nb::none(),
      "rotary_scale"_a = 1.0, "original_context"_a = nb::none(), "long_frequencies"_a = nb::none(),
      "query_growth"_a = 0.0, description);
}

void bind_layers(nb::module_& module) {
  module.def("table", nn::table, "scope"_a, "entries"_a, "width"_a, nb::kw_only(), "std"_a = kStd,
             "An embedding table.");
  module.def("token_embedding", nn::token_embedding, "table"_a, "Each token's row.");
  module.def("position_embedding", nn::position_embedding, "table"_a, "The row for each token's position.");
  module.def(
      "output_head",
      [](const Value& x, const nn::Table& table, std::optional<float> soft_cap) {
        return nn::output_head(x, table, soft_cap.value_or(0));
      },
      "x"_a, "table"_a, nb::kw_only(), "soft_cap"_a = nb::none(),
      "x against each row of a table. With a cap, a logit z becomes cap * tanh(z / cap).");
  module.def(
      "parameter",
      [](const Scope& scope, int64_t width, float mean, float deviation) {
        return nn::parameter(scope, width, {mean, deviation});
      },
      "scope"_a, "width"_a, nb::kw_only(), "mean"_a = 0.0, "std"_a = 0.0, "A learned vector: a gain or a bias.");
  module.def(
      "linear",
      [](const Scope& scope, const Value& x, int64_t outputs, bool bias, float deviation, bool transposed) {
        return nn::linear(scope, x, outputs, {bias, deviation, transposed});
      },
      "scope"_a, "x"_a, "outputs"_a, nb::kw_only(), "bias"_a = true, "std"_a = kStd, "transposed"_a = false,
      "x @ weight + bias. A transposed weight is [outputs, inputs], as in torch.nn.Linear.");
  module.def(
      "stacked_linear",
      [](const Scope& scope, const Value& x, const nb::dict& outputs, bool bias, float deviation) {
        std::vector<nn::Projection> projections;
        for (const auto [name, width] : outputs) {
          nn::Projection& projection = projections.emplace_back();
          if (!nb::try_cast(name, projection.name) || !nb::try_cast(width, projection.outputs)) {
            throw nb::type_error("stacked_linear takes a dict from names to whole numbers");
          }
        }
        return nn::stacked_linear(scope, x, projections, {bias, deviation});
      },
      "scope"_a, "x"_a, "outputs"_a, nb::kw_only(), "bias"_a = true, "std"_a = kStd,
      R"(Transposed linear layers side by side, as with {"gate_proj": n, "up_proj": n}; one matmul where that is faster.)");
  module.def(
      "mixture_of_experts",
      [](const Scope& scope, const Value& x, int experts, int top_k, int64_t size, bool normalize, float deviation) {
        return nn::mixture_of_experts(scope, x, {experts, top_k, size, normalize, deviation});
      },
      "scope"_a, "x"_a, nb::kw_only(), "experts"_a, "top_k"_a, "intermediate_size"_a, "normalize"_a = true,
      "std"_a = kStd, "SwiGLU MLPs, of which a router chooses and weights top_k for each token.");

  module.def("layer_norm", nb::overload_cast<const Scope&, const Value&, float, bool>(nn::layer_norm), "scope"_a, "x"_a,
             nb::kw_only(), "eps"_a = kEps, "bias"_a = true);
  module.def("layer_norm", nb::overload_cast<const Value&, float>(nn::layer_norm), "x"_a, nb::kw_only(), "eps"_a = kEps,
             "Without a scope it has no parameters.");
  module.def("rms_norm", nb::overload_cast<const Scope&, const Value&, float, float>(nn::rms_norm), "scope"_a, "x"_a,
             nb::kw_only(), "eps"_a = kEps, "offset"_a = 0.0, "It scales by offset + weight, which starts at 1.");
  module.def("rms_norm", nb::overload_cast<const Value&, float>(nn::rms_norm), "x"_a, nb::kw_only(), "eps"_a = kEps,
             "Without a scope it has no parameters.");
  module.def("gated_rms_norm", nn::gated_rms_norm, "scope"_a, "x"_a, "gate"_a, nb::kw_only(), "heads"_a, "eps"_a = kEps,
             "silu(gate) * the rms_norm of each head of x.");

  bind_attention<Value>(module, "With queries, keys and values side by side, which is faster.", "qkv"_a);
  bind_attention<Value, Value, Value>(module, "Each token attends to itself and to those before it.", "queries"_a,
                                      "keys"_a, "values"_a);
  module.def("dropout", nn::dropout, "x"_a, "p"_a, "Only training drops anything.");
  module.def("checkpoint", nn::checkpoint, "x"_a, "Marks a block's result, which gradient checkpointing keeps.");
  module.def("named", nn::named, "scope"_a, "x"_a, "Marks a value that Model.activations can give out.");
}

void bind_recurrent_layers(nb::module_& module) {
  module.def(
      "causal_convolution",
      [](const Scope& scope, const Value& x, int taps, bool bias, bool silu) {
        return nn::causal_convolution(scope, x, {taps, bias, silu});
      },
      "scope"_a, "x"_a, nb::kw_only(), "taps"_a = nn::ConvolutionOptions{}.taps, "bias"_a = false, "silu"_a = false,
      "A depthwise convolution over each token and the few before it.");
  module.def(
      "gated_delta_rule",
      [](const Scope& scope, const Value& qkv, const Value& a, const Value& b, std::optional<int> key_heads,
         std::optional<int64_t> key_size) {
        return nn::gated_delta_rule(scope, qkv, a, b, {key_heads.value_or(0), key_size.value_or(0)});
      },
      "scope"_a, "qkv"_a, "a"_a, "b"_a, nb::kw_only(), "key_heads"_a = nb::none(), "key_size"_a = nb::none(),
      "Gated DeltaNet's linear attention. For each head of values, a sets how much it forgets and b how much it "
      "writes.");
}

void bind_functions(nb::module_& module) {
  module.def("elementwise", elementwise).def("elementwise_functions", [] {
    nb::list rows;
    for (const auto& [name, help, operands, last_default] : nn::elementwise_functions()) {
      rows.append(nb::make_tuple(name, help, operands, last_default));
    }
    return rows;
  });
  module.def("activation", nn::activation, "name"_a, "x"_a, "An activation by its name, as in hidden_act.");
  module.def("gated_activation", nn::gated_activation, "name"_a, "gate_up"_a,
             R"(activation(gate) * up, of a row's two halves: SwiGLU with "silu".)");
  module.def("row_sum", nn::row_sum, "x"_a).def("row_mean", nn::row_mean, "x"_a).def("row_max", nn::row_max, "x"_a);
  module.def("softmax", nn::softmax, "x"_a, "Of each row.");
  module.def("split", nn::split, "x"_a, "widths"_a, "The columns in runs of these widths.");
  module.def("slice", nn::slice, "x"_a, "first"_a, "width"_a, "Some of the columns.");
  module.def("concat", nn::concat, "parts"_a, "Side by side.");
  module.def("reshape", nn::reshape, "x"_a, "width"_a,
             "Each token's numbers as rows of another width, such as a head's.");
}

}  // namespace

void bind_nn(nb::module_& module) {
  bind_handles(module);
  bind_layers(module);
  bind_recurrent_layers(module);
  bind_functions(module);
}

}  // namespace whelp::python
