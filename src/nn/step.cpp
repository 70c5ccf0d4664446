#include "nn/step.h"

#include <utility>

#include "graph/functions.h"
#include "io/messages.h"

namespace whelp::nn {

Built::Built(Columns result, bool is_uniform) {
  if (is_uniform) {
    row_ = result.whole();
  } else {
    columns_ = std::move(result);
  }
}

Columns& Built::columns(const Pass& pass) {
  if (columns_) return columns_;
  const whelp::Value ids = row_.graph().variable({Role::cache, "zeros of " + std::to_string(pass.positions.columns())},
                                                 pass.positions.type());
  columns_ = cast(embedding(reshape(row_, {1, row_.columns()}), ids), pass.precision);
  return columns_;
}

std::string Step::title() const { return scope.empty() ? function : function + ' ' + quote(scope); }

}  // namespace whelp::nn
