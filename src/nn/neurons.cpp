#include "nn/neurons.h"

#include "graph/functions.h"
#include "nn/call.h"
#include "nn/neuron_layers.h"
#include "nn/parameters.h"

namespace whelp::nn {
namespace {

NeuronMatrix neuron_matrix(Call call, const NeuronSizes& sizes, Parameter matrix) {
  const Rows rows{sizes.heads * sizes.neurons, sizes.width};
  call.claim(fmt::format("{} of {} x {}", call.step.function, rows.count, rows.width));
  matrix.shape = {rows.count, rows.width};
  return {call.gives<Table>(rows, [=](const Site& site) { return site.scope.parameter(matrix); }), sizes.heads};
}

}  // namespace

NeuronMatrix encoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation,
                            const Quantization& quantization) {
  return neuron_matrix(Call("encoder_matrix", scope), sizes,
                       {.init = {.deviation = deviation},
                        .hidden = HiddenLayout::outputs_by_inputs,
                        .transposed_as = {sizes.heads, sizes.width, sizes.neurons},
                        .quantization = quantization});
}

NeuronMatrix decoder_matrix(const Scope& scope, const NeuronSizes& sizes, float deviation,
                            const Quantization& quantization) {
  return neuron_matrix(
      Call("decoder_matrix", scope), sizes,
      {.init = {.deviation = deviation}, .hidden = HiddenLayout::inputs_by_outputs, .quantization = quantization});
}

Table transposed_table(const Scope& scope, int64_t entries, int64_t width, float deviation) {
  Call call("transposed_table", scope);
  call.claim(fmt::format("a transposed table of {} x {}", entries, width));
  return call.gives<Table>({entries, width}, [=](const Site& site) {
    return padded_table(site.scope, {.name = site.scope.name(),
                                     .shape = {entries, width},
                                     .init = {.deviation = deviation},
                                     .transposed_as = {width, entries}});
  });
}

Value excite(const Value& x, const NeuronMatrix& encoder) {
  Call call("excite", x, encoder.rows);
  call.label(call.input(1).scope);
  return call.gives({1, call.rows(1).count},
                    [heads = encoder.heads](const Site& site) { return excite(site.scope, site[0], site[1], heads); });
}

Value recall(const Scope& scope, const Value& excitation, const Value& x, int heads) {
  Call call("recall", scope, excitation, x);
  call.step.memory = {LayerMemory::Kind::state};
  call.label(call.inner_name("heads"));
  return call.gives({heads, x.width()}, [=](const Site& site) {
    return cast(layer_norm(recall(site.scope, site[0], site[1], heads), {}, {}), site[1].dtype());
  });
}

Value gate_neurons(const Value& excitation, const Value& recalled, const NeuronMatrix& encoder, float dropout) {
  Call call("gate_neurons", excitation, recalled, encoder.rows);
  call.require_rate(dropout);
  return call.gives(call.rows(), [=](const Site& site) {
    return relu_gate(site[0], excite_fired(site.scope, site[1], site[2], site[0]), dropout);
  });
}

Value read_out(const Value& neurons, const NeuronMatrix& decoder) {
  Call call("read_out", neurons, decoder.rows);
  call.label(call.input(1).scope);
  return call.gives({1, call.rows(1).width}, [](const Site& site) { return read_out(site.scope, site[0], site[1]); });
}

}  // namespace whelp::nn
