#pragma once

#include <map>
#include <span>
#include <string_view>

#include "device/runtime.h"
#include "graph/graph.h"

// A few tokens' rows of the embedding and the head can train by themselves, as with PEFT's trainable_token_indices.
// They are a small matrix, which a constant selector with a 1 at (token, row) adds to the table wherever that is read.
// So their gradient and their optimizer's state are small too. A frozen table holds zeros in their place. A model
// without LoRA is saved as its base, with the rows added to its tables.

namespace whelp {

/// The name of a table's trainable rows is its module's, followed by this.
constexpr std::string_view kTokenRows = ".token_adapter.trainable_tokens_delta";

inline bool is_token_rows(const Parameter& parameter) { return parameter.name.ends_with(kTokenRows); }
inline bool is_token_table(const Parameter& parameter) { return parameter.is_embedding || parameter.is_head; }
/// The trainable rows of so many tokens.
Parameter token_rows_of(const Parameter& table, int64_t count);

struct TokenRows {
  /// What they add to the result of `embedding`.
  [[nodiscard]] Value embeddings(Value tokens) const;
  /// What they add to the logits.
  [[nodiscard]] Value logits(Value hidden, bool upcast) const;

  /// [tokens, hidden size] and [the table's rows, tokens], padded with zeros.
  Value rows, selector;
};

/// Gives each token table of a forward pass the trainable rows of so many tokens, and adds them wherever it is looked
/// up. The result is by the table's value.
std::map<ValueId, TokenRows> add_token_rows(Graph& graph, int64_t count);
void write_token_selector(Runtime& runtime, int64_t vocabulary, std::span<const int32_t> tokens);

}  // namespace whelp
