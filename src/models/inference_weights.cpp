#include "models/inference_weights.h"

#include <map>
#include <set>
#include <utility>

#include "graph/functions.h"
#include "graph/neuron_functions.h"
#include "nn/neuron_layers.h"
#include "quant/frozen_weights.h"
#include "quant/low_bit_matmuls.h"

namespace whelp {
namespace {

/// Absent if the form leaves the matrix with a row for each input.
Codes rows_of(Graph& graph, const Parameter& parameter, const op::Matmul& matmul, WeightForm form) {
  const Value matrix = graph[parameter.value];
  const int64_t outputs = matmul.transpose_b ? matrix.rows() : matrix.columns();
  const int64_t inputs = matmul.transpose_b ? matrix.columns() : matrix.rows();
  if (form == WeightForm::int8 && !parameter.is_router) {
    return {graph.variable(rows_name(parameter), {DType::i8, {outputs, packed_row_bytes(inputs, 8)}}),
            graph.variable(row_scales_name(parameter), {DType::f32, {outputs}})};
  }
  if (matmul.transpose_b) return {matrix};
  if (form == WeightForm::trained) return {};
  return {graph.variable(rows_name(parameter), {matrix.dtype(), {outputs, inputs}})};
}

void append_matmul(Graph& graph, const Node& node, const Codes& rows) {
  const Value x = graph[node.inputs[op::Matmul::kA]];
  const Value bias = graph[node.inputs[op::Matmul::kBias]];
  const bool upcast = graph[node.outputs[0]].dtype() != x.dtype();
  if (x.rows() <= op::Gemv::kMostRows) {
    gemv(x, rows.codes, {rows.scales, bias, upcast});
  } else {
    const Value floats = rows.scales ? dequantize(rows, 0, x.dtype(), x.columns()) : rows.codes;
    matmul(x, floats, {.transpose_b = true, .bias = bias, .upcast = upcast});
  }
  graph.nodes.back().outputs = node.outputs;
}

/// An expert's matrix has a row for each output already.
void use_expert_codes(Graph& graph, const Parameter& matrices, Node& node) {
  const Codes rows = rows_of(graph, matrices, {.transpose_b = true}, WeightForm::int8);
  node.inputs[op::ExpertMatmul::kMatrices] = rows.codes.id();
  node.inputs[op::ExpertMatmul::kScales] = rows.scales.id();
}

void use_rows(Graph& graph, WeightForm form) {
  std::map<ValueId, const Parameter*> parameters;
  for (const Parameter& parameter : graph.parameters) parameters[parameter.value] = &parameter;
  std::set<ValueId> replaced;
  // The builders append to the graph, so it is emptied and filled again.
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (form == WeightForm::int8 && node.op.is<op::ExpertMatmul>()) {
      const auto found = parameters.find(node.inputs[op::ExpertMatmul::kMatrices]);
      if (found != parameters.end() && found->second->hidden != HiddenLayout::none &&
          !found->second->is_kept_as_blocks()) {
        replaced.insert(found->first);
        use_expert_codes(graph, *found->second, node);
      }
    }
    const auto* multiplication = node.op.as<op::Matmul>();
    const bool qualifies =
        multiplication && !multiplication->transpose_a && parameters.contains(node.inputs[op::Matmul::kB]);
    const Codes rows =
        qualifies ? rows_of(graph, *parameters[node.inputs[op::Matmul::kB]], *multiplication, form) : Codes{};
    if (rows.codes) {
      replaced.insert(node.inputs[op::Matmul::kB]);
      append_matmul(graph, node, rows);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.inputs) replaced.erase(id);
  }
  std::erase_if(graph.variables, [&](const auto& variable) { return replaced.contains(variable.second); });
}

/// Each would otherwise take a kernel of its own in every step.
void use_stored_gains(Graph& graph) {
  std::map<ValueId, ValueId> stored;
  for (const Parameter& weight : graph.parameters) {
    if (weight.gain) stored[weight.gain->value] = graph.variable(gain_name(weight), graph[weight.value].type()).id();
  }
  for (Node& node : graph.nodes) {
    for (ValueId& id : node.inputs) {
      if (stored.contains(id)) id = stored.at(id);
    }
  }
}

}  // namespace

VariableName gain_name(const Parameter& weight) { return {Role::working_copy, weight.name + ".gain"}; }
VariableName rows_name(const Parameter& matrix) { return {Role::working_copy, matrix.name + ".rows"}; }
VariableName row_scales_name(const Parameter& matrix) { return {Role::working_copy, matrix.name + ".row_scales"}; }

void use_inference_weights(Graph& graph, WeightForm form, BlockUse use) {
  const bool has_neurons = has_neuron_layers(graph);
  if (has_neurons && form == WeightForm::int8) {
    for (Parameter& parameter : graph.parameters) {
      WeightFormat& format = parameter.quantization.weights;
      if (parameter.hidden != HiddenLayout::none && format == WeightFormat::floats) format = WeightFormat::int8;
    }
  }
  if (form != WeightForm::trained) use_stored_gains(graph);
  keep_frozen_weights_narrow(graph, use);
  use_low_bit_matmuls(graph, CodeSource::variables);
  // Sparse matmuls read a row for each neuron, be it an input or an output.
  use_rows(graph, has_neurons ? WeightForm::trained : form);
}

}  // namespace whelp
