#include "quant/block_matmuls.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.h"
#include "graph/functions.h"

namespace whelp {
namespace {

using ColumnOrder = Parameter::ColumnOrder;

Value reordered(Value x, const ColumnOrder& order) {
  const auto [stride, run] = order;
  if (stride == 1) return x;
  const int64_t apart = stride * run;
  return rearrange(x, {{x.rows(), x.columns()}, {stride, run}, {x.columns() / apart, apart}, {run, 1}}, x.type().shape);
}

class Rewriter {
 public:
  Rewriter(Graph& graph, BlockUse use) : graph_(graph), use_(use) {
    for (const Parameter& parameter : graph.parameters) {
      if (!parameter.is_kept_as_blocks()) continue;
      TensorType type = graph[parameter.value].type();
      matrices_[parameter.value] = {{parameter.value}, type.dtype, &parameter};
      if (parameter.hidden == HiddenLayout::inputs_by_outputs) std::ranges::reverse(type.shape);
      keep_as(graph, parameter.value, {*parameter.kept_as, type.shape});
    }
    for (const auto& [stack, parts] : graph.stacks) {
      if (std::ranges::none_of(parts, [&](ValueId part) { return matrices_.contains(part); })) continue;
      matrices_[stack] = {parts, graph[stack].dtype()};
      graph.variables.erase(VariableName(graph.name_of(stack)));
    }
    std::erase_if(graph.stacks, [&](const auto& stack) { return matrices_.contains(stack.first); });
  }

  /// The builders append to the graph, so it is emptied and filled again.
  void run() && {
    if (matrices_.empty()) return;
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const size_t first_new = graph_.nodes.size();
      const bool backward = node.backward;
      rewrite(node);
      for (size_t i = first_new; i < graph_.nodes.size(); ++i) graph_.nodes[i].backward = backward;
    }
  }

 private:
  struct Matrix {
    /// Its variable, or those of a stack.
    std::vector<ValueId> parts;
    DType used_as = DType::f32;
    /// Null for a stack.
    const Parameter* parameter = nullptr;

    [[nodiscard]] bool is_flipped() const {
      return parameter != nullptr && parameter->hidden == HiddenLayout::inputs_by_outputs;
    }
    [[nodiscard]] ColumnOrder columns() const { return parameter->columns_of_blocks(*parameter->kept_as); }
  };

  void rewrite(Node& node) {
    if (node.op.is<op::Embedding>() && matrices_.contains(node.inputs[0])) return graph_.nodes.push_back(node);
    if (node.op.is<op::Matmul>() && matrices_.contains(node.inputs[op::Matmul::kB])) return append_matmul(node);
    if (const auto* own = node.op.as<op::ExpertMatmul>();
        own != nullptr && use_ != BlockUse::training && matrices_.contains(node.inputs[op::ExpertMatmul::kMatrices])) {
      op::ExpertMatmul matmul = *own;
      matmul.may_round = use_ == BlockUse::decoding;
      node.op = matmul;
      return graph_.nodes.push_back(node);
    }
    for (ValueId& id : node.inputs) {
      if (!matrices_.contains(id)) continue;
      if (matrices_.at(id).is_flipped()) fail("{} cannot read {}", traits(node.op).name, graph_.name_of(id).name);
      id = floats_of(matrices_.at(id)).id();
    }
    graph_.nodes.push_back(node);
  }

  void append_matmul(Node& node) {
    using enum op::Matmul::Input;
    const Matrix& matrix = matrices_.at(node.inputs[kB]);
    op::Matmul layout = *node.op.as<op::Matmul>();
    layout.transpose_b = layout.transpose_b != matrix.is_flipped();
    const bool reads_blocks = matrix.parameter != nullptr && !layout.transpose_a && node.addends[0] == kAbsent &&
                              (matrix.parameter->is_head || (use_ != BlockUse::training && layout.transpose_b));
    if (!reads_blocks) {
      node.op = layout;
      node.inputs[kB] = floats_of(matrix).id();
      return graph_.nodes.push_back(node);
    }

    const Value x = reordered(graph_[node.inputs[kA]], matrix.columns());
    const Value blocks = graph_[node.inputs[kB]];
    const Value bias = graph_[node.inputs[kBias]];
    const bool upcast = graph_[node.outputs[0]].dtype() != x.dtype();
    const bool decodes = use_ == BlockUse::decoding;
    if (decodes && x.rows() <= op::Gemv::kMostRows) {
      gemv(x, blocks, {.bias = bias, .upcast = upcast});
    } else {
      quantized_matmul(x, blocks, {.transposed = !layout.transpose_b, .may_round = decodes}, bias, upcast);
    }
    graph_.nodes.back().outputs = node.outputs;
  }

  /// With a row for each output, and the columns in the parameter's own order.
  Value floats_of(const Matrix& matrix) {
    std::vector<Value> parts;
    for (const ValueId id : matrix.parts) {
      Value& part = parts.emplace_back(graph_[id]);
      if (!matrices_.contains(id)) continue;
      const ColumnOrder order = matrices_.at(id).columns();
      if (order.stride > 1) part = reordered(dequantize_blocks({part}, matrix.used_as), order.inverse(part.columns()));
    }
    return parts.size() == 1 && is_float(parts[0].dtype()) ? parts[0] : dequantize_blocks(parts, matrix.used_as);
  }

  Graph& graph_;
  BlockUse use_;
  /// By the values that nodes read.
  std::map<ValueId, Matrix> matrices_;
};

}  // namespace

void use_blocks(Graph& graph, BlockUse use) { Rewriter(graph, use).run(); }

VariableName kept_name(const Parameter& matrix) { return {Role::working_copy, matrix.name}; }

void keep_as(Graph& graph, ValueId variable, TensorType type) {
  auto entry = graph.variables.extract(graph.name_of(variable));
  entry.key().role = Role::working_copy;
  graph.variables.insert(std::move(entry));
  graph.values[variable].type = std::move(type);
}

}  // namespace whelp
