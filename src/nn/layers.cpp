#include "whelp/nn.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "graph/functions.h"
#include "graph/memory_planner.h"
#include "nn/call.h"
#include "nn/family_layers.h"
#include "nn/limits.h"
#include "nn/parameters.h"

// What cannot be written here is what the rewrites of a graph could get wrong: a linear layer's matrix is always
// hidden, a table is neither hidden nor multiplied but by the output head, and nothing reads the logits.

namespace whelp::nn {
namespace {

void require_vocabulary(const Call& call, int input) {
  call.require(call.rows(input).count == call.sizes().vocabulary,
               "the table needs an entry for each of the {} tokens of the vocabulary, but has {}",
               call.sizes().vocabulary, call.rows(input).count);
}

std::string describe_linear(const Call& call, int64_t outputs, const LinearOptions& options) {
  call.require_size("outputs", outputs, kMaxOutputs / call.rows().count);
  return fmt::format("a {}linear layer from {} to {} {} a bias", options.transposed ? "transposed " : "",
                     call.rows().width, outputs, options.bias ? "with" : "without");
}

struct Linear {
  Linear(const whelp::Scope& scope, int64_t inputs, int64_t outputs, const LinearOptions& options)
      : transposed(options.transposed),
        weight(
            (scope / "weight")
                .parameter({.shape = transposed ? Shape{outputs, inputs} : Shape{inputs, outputs},
                            .init = {.deviation = options.deviation},
                            .hidden = transposed ? HiddenLayout::outputs_by_inputs : HiddenLayout::inputs_by_outputs})),
        bias(options.bias ? (scope / "bias").parameter({.shape = {outputs}}) : whelp::Value{}) {}

  whelp::Value operator()(whelp::Value x) const { return matmul(x, weight, {.transpose_b = transposed, .bias = bias}); }

  bool transposed;
  whelp::Value weight, bias;
};

/// The results of transposed layers: of one matmul, if the pass and their sizes allow it.
Columns side_by_side(const Pass& pass, whelp::Value x, std::span<const Linear> layers) {
  std::vector<whelp::Value> weights;
  std::vector<whelp::Value> biases;
  for (const Linear& layer : layers) {
    weights.push_back(layer.weight);
    if (layer.bias) biases.push_back(layer.bias);
  }
  // A frozen matrix may be kept in a byte an element.
  const auto stays_aligned = [](whelp::Value weight) { return weight.type().elements() % kTensorAlignment == 0; };
  if (pass.stacked && std::ranges::all_of(weights, stays_aligned) && can_stack(biases)) {
    const whelp::Value weight = x.graph().stack(weights);
    return matmul(x, weight, {.transpose_b = true, .bias = biases.empty() ? whelp::Value{} : x.graph().stack(biases)});
  }
  std::vector<whelp::Value> results;
  for (const Linear& layer : layers) results.push_back(layer(x));
  return Columns(std::move(results));
}

struct Norm {
  float epsilon = 0;
  bool centered = false;
  bool weight = false;
  bool bias = false;
  float offset = 0;
};

Value normalize(Call call, const Norm& norm) {
  const int64_t width = call.rows().width;
  call.require_norm(norm.epsilon, norm.offset);
  call.require_size("the width", width, kMaxWidth);
  const std::string form =
      norm.centered && norm.weight && !norm.bias ? " without a bias" : describe_offset(norm.offset);
  if (norm.weight) call.claim(fmt::format("{} of {}{}", call.step.function, width, form));
  call.label(call.step.scope);
  const auto build = [=](const Site& site) {
    const whelp::Value weight = norm.weight ? norm_gain(site.scope, site[0], width, norm.offset) : whelp::Value{};
    const whelp::Value bias = norm.bias ? learned_vector(site.scope / "bias", width, {}) : whelp::Value{};
    return norm.centered ? layer_norm(site[0], weight, bias, norm.epsilon) : rms_norm(site[0], weight, norm.epsilon);
  };
  return call.gives(call.rows(), build, detail(norm.epsilon) + form);
}

}  // namespace

Table table(const Scope& scope, int64_t entries, int64_t width, float deviation) {
  Call call("table", scope);
  call.require_size("entries", entries, kMaxVocabulary);
  call.require_size("the width", width, kMaxWidth);
  call.claim(fmt::format("a table of {} x {}", entries, width), {.deviation = deviation});
  return call.gives<Table>({entries, width}, [=](const Site& site) {
    return padded_table(site.scope, {(site.scope / "weight").name(), {entries, width}, {.deviation = deviation}});
  });
}

Value token_embedding(const Table& table) {
  Call call("token_embedding", table);
  require_vocabulary(call, 0);
  call.label(call.input(0).scope);
  return call.gives({1, call.rows().width}, [](const Site& site) {
    std::ranges::find(site.scope.graph().parameters, site[0].id(), &Parameter::value)->is_embedding = true;
    return embedding(site[0], site.tokens);
  });
}

Value extra_embedding(const Scope& scope, int64_t width) {
  Call call("extra_embedding", scope);
  call.require_size("the width", width, kMaxWidth);
  call.claim(fmt::format("an extra embedding of {}", width));
  call.label(call.step.scope);
  return call.gives({1, width}, [shape = Shape{call.sizes().vocabulary, width}](const Site& site) {
    const Parameter table{.shape = shape, .init = {.deviation = 0.02F}, .is_extra_embedding = true};
    return embedding((site.scope / "weight").parameter(table), site.tokens);
  });
}

Value position_embedding(const Table& table) {
  Call call("position_embedding", table);
  call.require(call.rows().count >= call.sizes().context,
               "the table needs an entry for each of the {} positions of the context, but has {}", call.sizes().context,
               call.rows().count);
  call.label(call.input(0).scope);
  return call.gives({1, call.rows().width}, [](const Site& site) { return embedding(site[0], site.pass().positions); });
}

Logits output_head(const Value& x, const Table& table, float soft_cap) {
  Call call("output_head", x, table);
  call.require_whole_rows();
  require_vocabulary(call, 1);
  call.require(x.width() == call.rows(1).width, "the value has a width of {}, but the table one of {}", x.width(),
               call.rows(1).width);
  call.require(soft_cap >= 0 && std::isfinite(soft_cap), "soft_cap must be 0 or more, not {}", soft_cap);
  return call.gives_logits(soft_cap);
}

Value parameter(const Scope& scope, int64_t width, const Init& init) {
  Call call("parameter", scope);
  call.require_size("the width", width, kMaxOutputs);
  call.claim(fmt::format("a parameter of {}", width), init);
  call.step.is_uniform = call.step.is_operand = true;
  return call.gives({1, width}, [=](const Site& site) {
    return learned_vector(site.scope / "weight", width, {init.mean, init.deviation});
  });
}

Value scalar_buffer(const Scope& scope, float initial) {
  Call call("scalar_buffer", scope);
  call.claim("a buffer", {initial});
  call.step.is_uniform = call.step.is_operand = true;
  return call.gives({1, 1}, [=](const Site& site) {
    const TensorType type{full_precision(site.pass().precision), {1}};
    return site.scope.graph().parameter(
        {.name = site.scope.name(), .shape = type.shape, .init = {initial}, .trainable = false, .is_buffer = true},
        type);
  });
}

Value linear(const Scope& scope, const Value& x, int64_t outputs, const LinearOptions& options) {
  Call call("linear", scope, x);
  call.claim(describe_linear(call, outputs, options), {.deviation = options.deviation});
  call.label(call.step.scope);
  const auto build = [=](const Site& site) { return Linear(site.scope, site[0].columns(), outputs, options)(site[0]); };
  return call.gives({call.rows().count, outputs}, build,
                    fmt::format("{}{}", options.bias ? "bias" : "", options.transposed ? " transposed" : ""));
}

Value stacked_linear(const Scope& scope, const Value& x, const std::vector<Projection>& projections,
                     const StackedLinearOptions& options) {
  Call call("stacked_linear", scope, x);
  call.require(!projections.empty(), "it needs at least one projection");
  const LinearOptions each{options.bias, options.deviation, true};
  std::string stack;
  for (const auto& [name, outputs] : projections) stack += fmt::format(" {}:{}", name, outputs);
  int64_t width = 0;
  for (const auto& [name, outputs] : projections) {
    call.step.labels.push_back({call.inner_name(name), width, outputs});
    call.require(std::ranges::count(projections, name, &Projection::name) == 1, "it has {} twice", name);
    // A weight has one place in memory, so it can lie in only one stack.
    call.claim(describe_linear(call, outputs, each) + " in the stack" + stack, {.deviation = each.deviation}, name);
    width += outputs;
  }
  const auto build = [=](const Site& site) {
    std::vector<Linear> layers;
    layers.reserve(projections.size());
    for (const auto& [name, outputs] : projections)
      layers.emplace_back(site.scope / name, site[0].columns(), outputs, each);
    return side_by_side(site.pass(), site[0], layers);
  };
  return call.gives({call.rows().count, width}, build, (options.bias ? "bias" : "") + stack);
}

Value layer_norm(const Scope& scope, const Value& x, float epsilon, bool bias) {
  return normalize(Call("layer_norm", scope, x), {epsilon, true, true, bias});
}

Value rms_norm(const Scope& scope, const Value& x, float epsilon, float offset) {
  return normalize(Call("rms_norm", scope, x), {.epsilon = epsilon, .weight = true, .offset = offset});
}

Value layer_norm(const Value& x, float epsilon) { return normalize(Call("layer_norm", x), {epsilon, true}); }

Value rms_norm(const Value& x, float epsilon) { return normalize(Call("rms_norm", x), {epsilon}); }

Value dropout(const Value& x, float rate) {
  Call call("dropout", x);
  call.require_rate(rate);
  // A mask's rows are numbered by token, so that it is the same however a batch is cut.
  call.require_whole_rows();
  return call.hands_on([=](const Site& site) { return dropout(site[0], rate); });
}

Value checkpoint(const Value& x) {
  return Call("checkpoint", x).hands_on([](const Site& site) { return checkpoint(site[0]); });
}

Value named(const Scope& scope, const Value& x) {
  Call call("named", scope, x);
  call.require(!call.step.scope.empty(), "it needs a name: give it a scope such as root / \"name\"");
  call.label(call.step.scope);
  return call.hands_on([](const Site& site) { return site.columns(0); });
}

}  // namespace whelp::nn
