#pragma once

#include <optional>

#include "graph/functions.h"
#include "models/trainable_tokens.h"
#include "nn/layer_graph.h"

namespace whelp {

/// The end of a forward pass. The model hands it over unapplied, so that a loss can run it on the rows that have
/// labels.
struct OutputHead : Head {
  /// Of some rows of `hidden`, before the soft cap.
  [[nodiscard]] Value raw_logits(Value rows) const {
    const Value logits = matmul(rows, table, {.transpose_b = true, .upcast = upcast});
    return token_rows ? logits + token_rows->logits(rows, upcast) : logits;
  }
  [[nodiscard]] bool reads(Value matrix) const {
    return matrix.id() == table.id() || (token_rows && matrix.id() == token_rows->rows.id());
  }

  std::optional<TokenRows> token_rows;
  /// See Pass::upcast_logits.
  bool upcast = false;
};

}  // namespace whelp
