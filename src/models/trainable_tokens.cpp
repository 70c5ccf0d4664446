#include "models/trainable_tokens.h"

#include <vector>

#include "core/arithmetic.h"
#include "graph/functions.h"
#include "models/added_terms.h"

namespace whelp {
namespace {

/// A size that suits tensor cores.
constexpr int64_t kRowMultiple = 16;

VariableName selector_name() { return {Role::working_copy, "trainable_tokens.selector"}; }

}  // namespace

Parameter token_rows_of(const Parameter& table, int64_t count) {
  return {module_of(table) + std::string(kTokenRows), {count, table.shape[1]}};
}

Value TokenRows::embeddings(Value tokens) const { return matmul(embedding(selector, tokens), rows); }

Value TokenRows::logits(Value hidden, bool upcast) const {
  return matmul(matmul(hidden, rows, {.transpose_b = true}), selector, {.transpose_b = true, .upcast = upcast});
}

std::map<ValueId, TokenRows> add_token_rows(Graph& graph, int64_t count) {
  const int64_t padded = round_up(count, kRowMultiple);
  std::map<ValueId, TokenRows> of_table;
  for (const Parameter& table : std::vector(graph.parameters)) {
    if (!is_token_table(table)) continue;
    const TensorType type = graph[table.value].type();
    of_table[table.value] = {graph.parameter(token_rows_of(table, count), {type.dtype, {padded, type.columns()}}),
                             graph.variable(selector_name(), {type.dtype, {type.rows(), padded}})};
  }
  add_terms(graph, [&](const Node& node) -> Value {
    if (!node.op.is<op::Embedding>() || !of_table.contains(node.inputs[0])) return {};
    return of_table.at(node.inputs[0]).embeddings(graph[node.inputs[1]]);
  });
  return of_table;
}

void write_token_selector(Runtime& runtime, int64_t vocabulary, std::span<const int32_t> tokens) {
  const int64_t columns = round_up(std::ssize(tokens), kRowMultiple);
  HostTensor selector = HostTensor::zeros({DType::f32, {vocabulary, columns}});
  for (int64_t row = 0; row < std::ssize(tokens); ++row) selector.as<float>()[tokens[row] * columns + row] = 1;
  runtime.write(selector_name(), selector);
}

}  // namespace whelp
