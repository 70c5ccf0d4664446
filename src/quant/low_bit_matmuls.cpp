#include "quant/low_bit_matmuls.h"

#include <map>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/functions.h"
#include "graph/neuron_functions.h"

namespace whelp {
namespace {

bool is_matmul(const Operation& operation) {
  return operation.is<op::Matmul>() || operation.is<op::HeadMatmul>() || operation.is<op::NeuronDots>() ||
         operation.is<op::NeuronSum>();
}

/// A low-bit parameter, whose forms are each made when they are first needed.
class Matrix {
 public:
  Matrix(Graph& graph, Parameter parameter, CodeSource source)
      : graph_(&graph), parameter_(std::move(parameter)), source_(source) {}

  [[nodiscard]] const Quantization& quantization() const { return parameter_.quantization; }
  [[nodiscard]] bool is_trained() const { return parameter_.trainable; }
  [[nodiscard]] int heads() const { return static_cast<int>(parameter_.matrices()); }
  [[nodiscard]] int bits() const { return source_ == CodeSource::variables ? bits_of(quantization().weights) : 8; }

  /// For a few tokens, reading the packed codes once is faster than unpacking them.
  [[nodiscard]] bool suits_dots(const Codes& x) const {
    return quantization().weights == WeightFormat::bitnet && source_ == CodeSource::variables &&
           x.codes.rows() <= op::Gemv::kMostRows && x.codes.columns() <= op::IntegerMatmul::kExactTerms;
  }

  Codes packed() {
    if (packed_.codes) return packed_;
    if (source_ == CodeSource::variables) {
      return packed_ = {
                 graph_->variable(codes_name(parameter_), {DType::i8, {rows(), packed_row_bytes(columns(), bits())}}),
                 graph_->variable(scales_name(parameter_), {DType::f32, {heads()}})};
    }
    const Value master = graph_->variable({Role::weight, parameter_.name}, {full_precision(dtype()), parameter_.shape});
    return packed_ = quantize_weights(master, quantization().weights, heads());
  }

  Codes codes() {
    if (!codes_) codes_ = unpack_codes(packed().codes, bits(), columns());
    return {codes_, packed().scales};
  }

  Codes transposed() {
    if (!transposed_) {
      const Value straight = codes().codes;
      const int64_t length = round_up(rows(), 4);
      transposed_ = rearrange(straight, {{columns(), 1}, {length, straight.columns(), rows()}}, {columns(), length});
    }
    return {transposed_, packed().scales};
  }

  /// For the gradient of the other side.
  Value floats() {
    if (quantization().master_gradient) return (*graph_)[parameter_.value];
    if (floats_) return floats_;
    // Unpacking a frozen matrix again costs less than keeping its codes from the forward pass.
    if (!is_trained()) codes_ = {};
    floats_ = dequantize(codes(), 0, dtype(), columns());
    return floats_;
  }

 private:
  [[nodiscard]] int64_t rows() const { return parameter_.shape[0]; }
  [[nodiscard]] int64_t columns() const { return parameter_.shape[1]; }
  [[nodiscard]] DType dtype() const { return graph_->values[parameter_.value].type.dtype; }

  Graph* graph_;
  Parameter parameter_;
  CodeSource source_;
  Codes packed_;
  Value codes_, transposed_, floats_;
};

class Rewriter {
 public:
  Rewriter(Graph& graph, CodeSource source) : graph_(graph) {
    for (const Parameter& parameter : graph.parameters) {
      if (parameter.quantization.weights == WeightFormat::floats) continue;
      const CodeSource own = parameter.trainable ? source : CodeSource::variables;
      matrices_.try_emplace(parameter.value, graph, parameter, own);
      if (own == CodeSource::weights) continue;
      std::erase_if(graph.variables, [&](const auto& variable) { return variable.second == parameter.value; });
    }
  }

  /// The builders append to the graph, so it is emptied and filled again.
  void run() && {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const size_t first_new = graph_.nodes.size();
      const bool backward = node.backward;
      if (is_matmul(node.op) && !backward && matrices_.contains(node.inputs[1])) {
        append_integer_matmul(node);
        graph_.nodes.back().outputs = node.outputs;
      } else {
        if (is_matmul(node.op) && backward) read_rounded_values(node);
        graph_.nodes.push_back(std::move(node));
      }
      for (size_t i = first_new; i < graph_.nodes.size(); ++i) graph_.nodes[i].backward = backward;
    }
  }

 private:
  struct Rounded {
    Codes codes;
    CodeRange range;
    /// The gradient of a low-bit matrix reads it. That of a LoRA beside a frozen one reads the floats.
    bool is_read_back;
  };

  /// Matrices that share an input share its codes too.
  Codes codes_of(ValueId input, const Matrix& matrix) {
    const CodeRange range = matrix.quantization().inputs;
    const auto known = inputs_.find(input);
    if (known != inputs_.end() && known->second.range == range) return known->second.codes;
    const Rounded rounded{quantize(graph_[input], range), range, matrix.is_trained()};
    return inputs_.insert_or_assign(input, rounded).first->second.codes;
  }

  void append_integer_matmul(const Node& node) {
    Matrix& matrix = matrices_.at(node.inputs[1]);
    const CodeRange range = matrix.quantization().inputs;
    const Value result = graph_[node.outputs[0]];
    const Codes x = codes_of(node.inputs[0], matrix);

    if (const auto* dots = node.op.as<op::NeuronDots>()) {
      neuron_dots(x, matrix.packed(), {dots->heads, matrix.bits()}, result.dtype(),
                  graph_[node.inputs[op::NeuronDots::kWhere]]);
    } else if (node.op.is<op::NeuronSum>()) {
      neuron_sum(x, matrix.packed(), {matrix.bits(), range.offset()}, result.dtype(), result.columns());
    } else if (const auto* plain = node.op.as<op::Matmul>()) {
      if (plain->transpose_a || node.inputs[op::Matmul::kBias] != kAbsent ||
          (!plain->transpose_b && matrix.heads() > 1)) {
        fail("a low-bit matmul takes no bias and no transposed input, and cannot sum over matrices");
      }
      if (plain->transpose_b && matrix.suits_dots(x)) {
        neuron_dots(x, matrix.packed(), {1, matrix.bits()}, result.dtype(), {});
      } else {
        integer_matmul(x, plain->transpose_b ? matrix.codes() : matrix.transposed(), {matrix.heads(), range.offset()},
                       result.dtype());
      }
    } else {
      integer_matmul(x, matrix.codes(), {node.op.as<op::HeadMatmul>()->heads, range.offset()}, result.dtype(), true);
    }
  }

  void read_rounded_values(Node& node) {
    for (ValueId& id : node.inputs) {
      if (const auto matrix = matrices_.find(id); matrix != matrices_.end()) {
        id = matrix->second.floats().id();
      } else if (const auto input = inputs_.find(id); input != inputs_.end() && input->second.is_read_back) {
        id = dequantize(input->second.codes, input->second.range.offset(), graph_[id].dtype(), graph_[id].columns())
                 .id();
      }
    }
  }

  Graph& graph_;
  std::map<ValueId, Matrix> matrices_;
  std::map<ValueId, Rounded> inputs_;
};

}  // namespace

VariableName codes_name(const Parameter& matrix) { return {Role::working_copy, matrix.name + ".codes"}; }
VariableName scales_name(const Parameter& matrix) { return {Role::working_copy, matrix.name + ".scales"}; }

void use_low_bit_matmuls(Graph& graph, CodeSource source) { Rewriter(graph, source).run(); }

}  // namespace whelp
