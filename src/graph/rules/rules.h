#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "graph/functions.h"

// What shape rules and gradient rules are written with.

namespace whelp {

/// Unless `holds`, throws an error that names the operation, what it `needs` and the types that it was given.
void require(bool holds, const op::Traits& operation, std::string_view needs, std::initializer_list<Value> given);

bool is_float_matrix(Value value);
bool is_variable(Value value);
/// And a variable.
bool is_block_matrix(Value value);
/// True also for an absent value.
bool absent_or(Value value, const TensorType& type);

/// Appends a node with one output.
Value emit(Operation operation, const std::vector<Value>& inputs, TensorType result);

/// The next dropout site of a graph, which is inactive if the graph has no dropout key.
DropoutSite next_dropout_site(Graph& graph, float rate);

/// One node, as its gradient rule sees it.
class Backward {
 public:
  Backward(Graph& graph, const Node& node, const std::vector<bool>& wanted, std::vector<Value>& gradients)
      : graph_(graph), node_(node), wanted_(wanted), gradients_(gradients) {}

  [[nodiscard]] Value input(int index) const { return graph_[node_.inputs[index]]; }
  [[nodiscard]] Value output(int index) const { return graph_[node_.outputs[index]]; }
  /// See Traits::gradient_outputs. Of several outputs, some may have none.
  [[nodiscard]] Value dy(int index = 0) const { return gradients_[node_.outputs[index]]; }
  [[nodiscard]] int inputs() const { return static_cast<int>(node_.inputs.size()); }
  [[nodiscard]] int outputs() const { return static_cast<int>(node_.outputs.size()); }

  [[nodiscard]] bool wants(int input_index) const;
  [[nodiscard]] TensorType gradient_type(int input_index) const;
  /// A value for an input's gradient, or an absent one if that is not wanted.
  [[nodiscard]] Value declare_if_wanted(int input_index) const;
  /// Adds to an input's gradient, if that is wanted.
  void give(int input_index, Value gradient);

 private:
  Graph& graph_;
  const Node& node_;
  const std::vector<bool>& wanted_;
  std::vector<Value>& gradients_;
};

void gradient_rule(const op::Add&, Backward& node);
void gradient_rule(const op::Primitive& primitive, Backward& node);
void gradient_rule(const op::Split&, Backward& node);
void gradient_rule(const op::Concat&, Backward& node);
void gradient_rule(const op::RowReduce& reduce, Backward& node);
void gradient_rule(const op::Rotary& rotary, Backward& node);
void gradient_rule(const op::SwiGlu&, Backward& node);
void gradient_rule(const op::QkRotary& rotary, Backward& node);
void gradient_rule(const op::LoraUp& up, Backward& node);
void gradient_rule(const op::Cast&, Backward& node);
void gradient_rule(const op::Dropout& dropout, Backward& node);
void gradient_rule(const op::Gelu&, Backward& node);
void gradient_rule(const op::Matmul& gemm, Backward& node);
void gradient_rule(const op::QuantizedMatmul& matmul, Backward& node);
void gradient_rule(const op::Embedding&, Backward& node);
void gradient_rule(const op::LayerNorm& norm, Backward& node);
void gradient_rule(const op::Attention& attention, Backward& node);
void gradient_rule(const op::Convolution& convolution, Backward& node);
void gradient_rule(const op::DeltaRule& rule, Backward& node);
void gradient_rule(const op::GatedNorm& norm, Backward& node);
void gradient_rule(const op::CrossEntropy& loss, Backward& node);
void gradient_rule(const op::Route& rule, Backward& node);
void gradient_rule(const op::ExpertMatmul& matmul, Backward& node);
void gradient_rule(const op::ExpertSwiGlu&, Backward& node);
void gradient_rule(const op::HeadMatmul& operation, Backward& node);
void gradient_rule(const op::ReluRotate& rotation, Backward& node);
void gradient_rule(const op::ReluGate& gate, Backward& node);
void gradient_rule(const op::LinearAttention& attention, Backward& node);

}  // namespace whelp
