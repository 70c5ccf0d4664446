#pragma once

#include <compare>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/tensor_type.h"
#include "graph/ops.h"

namespace whelp {

using ValueId = int32_t;
constexpr ValueId kAbsent = -1;

/// What a variable is for. Variables of one role are allocated side by side. `scaling` is what one precision needs and
/// another does not: the loss scale, and the scales of fp8. What is `offloaded` lies in the host's memory.
enum class Role : uint8_t { weight, working_copy, gradient, optimizer_state, scaling, cache, offloaded };

/// The name of a tensor that outlives a run of a graph. Graphs that use the same name share the tensor.
struct VariableName {
  Role role = Role::weight;
  std::string name;

  auto operator<=>(const VariableName&) const = default;
};

enum class Origin : uint8_t { node, input, variable };

struct ValueInfo {
  TensorType type;
  Origin origin = Origin::node;
  /// For a value that is stored: the variable in whose memory it is computed.
  ValueId home = kAbsent;
  /// Gradient checkpointing keeps it, and recomputes what follows from it.
  bool is_checkpoint = false;
  /// For a value that no node computes: the one whose elements it is, in another shape.
  ValueId view_of = kAbsent;
};

struct Node {
  Operation op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  /// For each output: absent, or a value that it is added to, in that value's memory.
  std::vector<ValueId> addends;
  bool backward = false;

  /// The inputs and addends that are present.
  [[nodiscard]] std::vector<ValueId> reads() const;
  /// Whether an output could be given an addend.
  [[nodiscard]] bool can_add_to(size_t output) const;
};

/// A variable other than a weight that a checkpoint holds.
struct StateTensor {
  VariableName name;
  /// As it is saved. On a device, rows of zeros may follow.
  Shape shape;
  /// Its first elements at the start of a run. The others are 0.
  std::vector<double> initial;
};

/// How a hidden matrix, or a stack of them, is stored. Embeddings, the output head and vectors are `none`.
enum class HiddenLayout : uint8_t { none, inputs_by_outputs, outputs_by_inputs };

/// How a matrix, and what it is multiplied by, are rounded in its matmuls; see quant/low_bit_matmuls.h.
struct Quantization {
  /// What a model's folder holds. Beside codes is a factor or a divisor for them, and such a matrix is never trained.
  enum class Stored : uint8_t { floats, codes_and_factor, codes_and_divisor };

  WeightFormat weights = WeightFormat::floats;
  CodeRange inputs;
  /// The input's gradient uses the float weights, and not their codes.
  bool master_gradient = false;
  Stored stored = Stored::floats;
};

/// A learned tensor.
struct Parameter {
  struct Init {
    float mean = 0;
    float deviation = 0;
  };
  /// What a norm scales by: factor · (offset + weight).
  struct Gain {
    float offset = 0;
    float factor = 1;
    ValueId value = kAbsent;
  };
  /// An order of a matrix's columns: every `stride`th run of `run` columns, then the one after each of these, and so
  /// on.
  struct ColumnOrder {
    int64_t stride = 1;
    int64_t run = 1;

    [[nodiscard]] ColumnOrder inverse(int64_t columns) const { return {columns / (stride * run), run}; }
  };
  /// A mixture has a matrix for each of its experts, and they lie one below the other.
  struct Experts {
    /// 0 for any other parameter.
    int64_t count = 0;
    /// Those that a token uses.
    int64_t chosen = 0;
    /// A model's files cut each matrix into these, with as many rows each; see weights/expert_tensors.h.
    std::vector<std::string> parts;
  };

  std::string name;
  /// On a device, rows of zeros may follow.
  Shape shape;
  Init init;
  HiddenLayout hidden = HiddenLayout::none;
  /// If not empty, its shape in a model's files, which hold it transposed: [columns, rows], or [matrices, columns,
  /// rows] for as many matrices one below the other.
  Shape transposed_as;
  Quantization quantization;
  bool trainable = true;
  /// A frozen matrix may be kept in a narrower type than it is used in, or as blocks; see quant/frozen_weights.h.
  std::optional<DType> kept_as;
  /// Tokens look up their rows in it.
  bool is_embedding = false;
  /// The output head multiplies by it. A tied table is both.
  bool is_head = false;
  /// What the model computes with: the weight itself, or its working copy in a narrower type.
  ValueId value = kAbsent;
  Experts experts;
  /// It chooses among experts. Rounding would change its choices, so it is never quantized.
  bool is_router = false;
  /// A model's files hold it, but it is never `trainable`, as a buffer in PyTorch.
  bool is_buffer = false;
  /// Tokens look up their rows in it too, and nothing else reads it. It may be larger than all the rest.
  bool is_extra_embedding = false;
  /// Of a norm's weight that is not its gain. Inference computes that once, as it loads the weight.
  std::optional<Gain> gain;
  /// In GGUF files.
  ColumnOrder file_columns;

  [[nodiscard]] bool is_of_experts() const { return experts.count > 0; }
  [[nodiscard]] bool is_kept_as_blocks() const { return kept_as && is_blocks(*kept_as); }
  /// Blocks have a row for each output, however the floats lie.
  [[nodiscard]] Shape shape_of_blocks() const {
    return hidden == HiddenLayout::inputs_by_outputs ? Shape{shape[1], shape[0]} : shape;
  }
  /// Blocks are put in the parameter's own order, unless that would cut them. Then they keep that of their file.
  [[nodiscard]] ColumnOrder columns_of_blocks(DType type) const {
    return file_columns.run % block_of(type) == 0 ? ColumnOrder{} : file_columns;
  }
  /// Whether it can be kept as blocks, if its rows are whole ones.
  [[nodiscard]] bool takes_blocks() const {
    return (hidden != HiddenLayout::none || is_embedding || is_head || is_extra_embedding) && !is_router &&
           shape.size() == 2 && transposed_as.empty() && quantization.weights == WeightFormat::floats;
  }
  [[nodiscard]] int64_t matrices() const {
    if (is_of_experts()) return experts.count;
    return transposed_as.size() == 3 ? transposed_as[0] : 1;
  }
};

class Value;

/// A computation as plain data. Nodes run in order, and each value is defined once.
struct Graph {
  std::vector<ValueInfo> values;
  std::vector<Node> nodes;
  std::map<std::string, ValueId> inputs;
  std::map<std::string, ValueId> outputs;
  std::map<VariableName, ValueId> variables;
  /// The variables that are made of others, with those parts; see `stack`.
  std::map<ValueId, std::vector<ValueId>> stacks;
  std::vector<Parameter> parameters;
  std::vector<StateTensor> states;
  /// An input that holds a DropoutKey. While it is absent, dropout does nothing.
  ValueId dropout_key = kAbsent;
  uint32_t dropout_sites = 0;

  /// A tensor that the host writes before a run.
  Value input(const std::string& name, TensorType type);
  /// Lets the host read a computed value after a run.
  void output(const std::string& name, Value value);
  /// Asking again for the same name gives the same value: what the variable held when the run began.
  Value variable(const VariableName& name, TensorType type);
  /// A variable that is these variables, one below the other, in the same memory. So one matmul can serve several
  /// layers, while each layer's weight keeps its name for optimizers and files. They must satisfy can_stack.
  Value stack(std::span<const Value> parts);
  /// Leaves a computed value in a variable, without a copy.
  void store(Value variable, Value value);
  /// `type` may have more rows than the parameter's shape.
  Value parameter(Parameter parameter, TensorType type);
  /// Likewise.
  Value state(StateTensor state, TensorType type);
  /// Declares the input `name` for the DropoutKey.
  void enable_dropout(const std::string& name);

  /// Appends a node, unchecked: the functions in graph/functions.h are the way to build a graph.
  void append(Operation operation, const std::vector<Value>& node_inputs, const std::vector<Value>& node_outputs);
  /// A value for a node to define.
  Value declare(TensorType type);
  Value operator[](ValueId id);

  /// What a view is of, or else the value itself.
  [[nodiscard]] ValueId base_of(ValueId id) const { return values[id].view_of == kAbsent ? id : values[id].view_of; }
  [[nodiscard]] const VariableName& name_of(ValueId variable) const;
  /// Those of a stack, or else the value alone.
  [[nodiscard]] std::vector<ValueId> parts_of(ValueId id) const;
};

/// A handle on a value of a graph that is being built. A default one is absent.
class Value {
 public:
  Value() = default;
  Value(Graph& graph, ValueId id) : graph_(&graph), id_(id) {}

  explicit operator bool() const { return id_ != kAbsent; }
  [[nodiscard]] ValueId id() const { return id_; }
  [[nodiscard]] Graph& graph() const;

  [[nodiscard]] TensorType type() const { return graph().values[id_].type; }
  [[nodiscard]] DType dtype() const { return type().dtype; }
  [[nodiscard]] int64_t rows() const { return type().rows(); }
  [[nodiscard]] int64_t columns() const { return type().columns(); }

 private:
  Graph* graph_ = nullptr;
  ValueId id_ = kAbsent;
};

/// Whether tensors differ only in their first dimension, and each stays aligned below those before it.
bool can_stack(std::span<const Value> parts);

}  // namespace whelp
