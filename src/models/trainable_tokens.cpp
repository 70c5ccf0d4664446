#include "models/trainable_tokens.h"

#include <algorithm>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "core/arithmetic.h"
#include "graph/functions.h"
#include "models/added_terms.h"
#include "models/stored_weights.h"
#include "models/weights.h"

namespace whelp {
namespace {

/// A size that suits matrix units.
constexpr int64_t kRowMultiple = 16;

VariableName selector_name() { return {Role::working_copy, "trainable_tokens.selector"}; }

}  // namespace

bool is_token_table(const Parameter& parameter) { return is_embedding(parameter.name) || parameter.name == kHead; }

Parameter token_rows_of(const Parameter& table, int64_t count) {
  return {module_of(table) + std::string(kTokenRows), {count, table.shape[1]}};
}

Value TokenRows::embeddings(Value tokens) const { return matmul(embedding(selector, tokens), rows); }

Value TokenRows::logits(Value hidden, bool wide_result) const {
  return matmul(matmul(hidden, rows, {.transpose_b = true}), selector,
                {.transpose_b = true, .wide_result = wide_result});
}

void add_token_rows(const Scope& root, int64_t count) {
  Graph& graph = root.graph();
  const int64_t padded = round_up(count, kRowMultiple);
  std::map<ValueId, TokenRows> of_table;
  for (const Parameter& table : std::vector(graph.parameters)) {
    if (!is_token_table(table)) continue;
    const TensorType type = graph[table.value].type();
    of_table[table.value] = {graph.parameter(token_rows_of(table, count), {type.dtype, {padded, type.columns()}}),
                             graph.variable(selector_name(), {type.dtype, {type.rows(), padded}})};
  }
  add_terms(graph, [&](const Node& node) -> Value {
    using enum op::Matmul::Input;
    if (node.op.is<op::Embedding>() && of_table.contains(node.inputs[0])) {
      return of_table.at(node.inputs[0]).embeddings(graph[node.inputs[1]]);
    }
    if (!node.op.is<op::Matmul>() || !of_table.contains(node.inputs[kB])) return {};
    return of_table.at(node.inputs[kB]).logits(graph[node.inputs[kA]], root.pass().wide_logits);
  });
}

void write_token_selector(Runtime& runtime, int64_t vocabulary, std::span<const int32_t> tokens) {
  const int64_t columns = round_up(std::ssize(tokens), kRowMultiple);
  HostTensor selector = HostTensor::zeros({DType::f32, {vocabulary, columns}});
  for (int64_t row = 0; row < std::ssize(tokens); ++row) selector.as<float>()[tokens[row] * columns + row] = 1;
  runtime.write(selector_name(), selector);
}

Value WithTokenRows::logits(const Scope& root, Value tokens) const {
  const Value result = base_->logits(root, tokens);
  add_token_rows(root, std::ssize(tokens_));
  return result;
}

nlohmann::json WithTokenRows::config_json() const { return base_->config_json(); }

HostTensor WithTokenRows::read_table(const Runtime& runtime, const Parameter& table) const {
  HostTensor whole = read_weight(runtime, table);
  HostTensor sums = gather_rows(whole, tokens_);
  const HostTensor terms = read_weight(runtime, token_rows_of(table, std::ssize(tokens_)));
  std::ranges::transform(sums.as<float>(), terms.as<float>(), sums.as<float>().begin(), std::plus{});
  replace_rows(whole, tokens_, sums);
  return whole;
}

HostTensor gather_rows(const TensorView& table, std::span<const int32_t> tokens) {
  const int64_t width = table.type.columns();
  HostTensor rows = HostTensor::zeros({DType::f32, {std::ssize(tokens), width}});
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    convert(table.elements(tokens[row] * width, width).bytes.data(), table.type.dtype, &rows.as<float>()[row * width],
            DType::f32, width);
  }
  return rows;
}

void replace_rows(HostTensor& table, std::span<const int32_t> tokens, const TensorView& rows) {
  const int64_t width = table.type.columns();
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    convert(rows.elements(row * width, width).bytes.data(), rows.type.dtype,
            &table.bytes[tokens[row] * width * size_of(table.type.dtype)], table.type.dtype, width);
  }
}

}  // namespace whelp
