#include "graph/fusion/chain.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <set>
#include <utility>

namespace whelp::fusion {
namespace {

/// The index of an entry, which is added if it is new.
template <typename T, typename Equal = std::equal_to<>>
int index_in(std::vector<T>& entries, const T& entry, Equal equal = {}) {
  const auto found = std::ranges::find_if(entries, [&](const T& other) { return equal(entry, other); });
  if (found != entries.end()) return static_cast<int>(found - entries.begin());
  entries.push_back(entry);
  return static_cast<int>(entries.size()) - 1;
}

/// Writes a chain as a formula, and adds its tensors to those of a node.
class FormulaWriter {
 public:
  FormulaWriter(const Graph& graph, Node& node) : graph_(graph), node_(node) {}

  Formula write(const Chain& chain) && {
    std::vector<std::pair<Scalar, std::vector<Name>>> steps;
    for (const int index : chain.nodes) {
      const Node& member = graph_.nodes[index];
      const op::Primitive primitive = as_primitive(graph_, member).value();
      std::vector<Name> arguments;
      arguments.reserve(member.inputs.size());
      for (const ValueId id : member.inputs) {
        arguments.push_back(id == kAbsent ? constant(primitive.constants.at(arguments.size()))
                                          : name_of(id, primitive.first_column));
      }
      if (primitive.function == Scalar::identity || primitive.function == Scalar::stop_gradient) {
        names_[member.outputs[0]] = arguments.front();
      } else {
        names_[member.outputs[0]] = {Name::kStep, static_cast<int>(steps.size())};
        steps.emplace_back(primitive.function, std::move(arguments));
      }
    }
    // A part of a Concat may be a read of its own, and values have no numbers until all reads are known.
    for (const Chain::Store& store : chain.stores) name_of(store.value);

    for (const auto& [function, arguments] : steps) {
      Formula::Step& step = formula_.steps.emplace_back(Formula::Step{function});
      for (const Name argument : arguments) step.arguments.push_back(number_of(argument));
    }
    for (const auto& [value, output, first_column] : chain.stores) {
      formula_.writes.push_back({{index_in(node_.outputs, output), first_column}, number_of(name_of(value))});
    }
    formula_.columns = graph_.values[chain.stores.front().value].type.columns();
    return std::move(formula_);
  }

 private:
  struct Name {
    enum Kind : uint8_t { kRead, kConstant, kStep } kind = kRead;
    int index = 0;
  };

  Name constant(double number) {
    const auto same_bits = [](double a, double b) { return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b); };
    return {Name::kConstant, index_in(formula_.constants, number, same_bits)};
  }

  Name name_of(ValueId id, int64_t first_column = 0) {
    if (const auto known = names_.find(id); known != names_.end()) return known->second;
    return {Name::kRead, index_in(formula_.reads, {index_in(node_.inputs, id), first_column})};
  }

  [[nodiscard]] int number_of(Name name) const {
    return name.index + std::array{0, formula_.first_constant(), formula_.first_step()}.at(name.kind);
  }

  const Graph& graph_;
  Node& node_;
  Formula formula_;
  std::map<ValueId, Name> names_;
};

/// What a chain reads from memory.
std::vector<ValueId> inputs_of(const Graph& graph, const Chain& chain) {
  std::set known{kAbsent};
  std::vector<ValueId> inputs;
  const auto read = [&](ValueId id) {
    if (known.insert(id).second) inputs.push_back(id);
  };
  for (const int index : chain.nodes) {
    std::ranges::for_each(graph.nodes[index].inputs, read);
    known.insert(graph.nodes[index].outputs[0]);
  }
  for (const Chain::Store& store : chain.stores) read(store.value);
  return inputs;
}

/// An input that the first output can be written over, if there is one.
ValueId spent_input(const Graph& graph, const Uses& uses, const Chain& chain, int index) {
  const Chain::Store& first = chain.stores.front();
  for (const ValueId id : inputs_of(graph, chain)) {
    const ValueInfo& info = graph.values[id];
    if (info.origin == Origin::node && info.type == graph.values[first.output].type && uses.last(id) <= index)
      return id;
  }
  return kAbsent;
}

bool is_looked_up(const Graph& graph, ValueId id) {
  return std::ranges::any_of(graph.nodes,
                             [&](const Node& node) { return node.op.is<op::Embedding>() && node.outputs[0] == id; });
}

}  // namespace

std::optional<op::Primitive> as_primitive(const Graph& graph, const Node& node) {
  if (const auto* primitive = node.op.as<op::Primitive>()) return *primitive;
  if (!node.op.is<op::Add>() && !node.op.is<op::Cast>()) return std::nullopt;
  // A sum may replace the variable that it reads, and a weight may be kept in a type that its device can only cast.
  const ValueInfo& x = graph.values[node.inputs[0]];
  if (x.origin == Origin::variable || x.type.shape != graph.values[node.outputs[0]].type.shape) return std::nullopt;
  // So may a table, and the rows that come from it.
  if (node.op.is<op::Cast>() && x.type.dtype == DType::bf16 && is_looked_up(graph, node.inputs[0])) return std::nullopt;
  return op::Primitive{node.op.is<op::Add>() ? Scalar::add : Scalar::identity};
}

Chain::Chain(const Graph& graph, const Uses& uses, std::span<const int> members, std::optional<int> concat)
    : nodes(members.begin(), members.end()) {
  const auto is_inside = [&](int reader) { return reader == concat || std::ranges::binary_search(nodes, reader); };
  for (const int index : nodes) {
    const ValueId id = graph.nodes[index].outputs[0];
    if (uses.is_result[id] || graph.values[id].is_checkpoint || !std::ranges::all_of(uses.readers[id], is_inside)) {
      stores.push_back({id, id});
    }
  }
}

bool Chain::fits(const Graph& graph) const {
  std::set<ValueId> outputs;
  for (const Store& store : stores) outputs.insert(store.output);
  return inputs_of(graph, *this).size() + outputs.size() <= Formula::kMostOperands;
}

Node elementwise_node(const Graph& graph, const Uses& uses, std::span<const Chain> chains, int index) {
  const bool is_concat = graph.nodes[index].op.is<op::Concat>();
  Node node{.inputs = {is_concat ? kAbsent : spent_input(graph, uses, chains.front(), index)},
            .backward = graph.nodes[index].backward};
  op::Elementwise operation;
  for (const Chain& chain : chains) operation.formulas.push_back(FormulaWriter(graph, node).write(chain));
  node.op = std::move(operation);
  node.addends.assign(node.outputs.size(), kAbsent);
  return node;
}

}  // namespace whelp::fusion
