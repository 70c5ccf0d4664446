#include "nn/step.h"

#include <utility>

#include "graph/primitives.h"
#include "io/messages.h"

namespace whelp::nn {

Built::Built(Columns result, const Step& step) : rows_(step.rows) {
  if (step.is_operand) {
    operand_ = result.whole();
  } else {
    columns_ = std::move(result);
  }
}

Columns& Built::columns(const Pass& pass) {
  if (!columns_)
    columns_ = broadcast(operand_, {pass.precision, {pass.positions.columns() * rows_.count, rows_.width}});
  return columns_;
}

std::string Step::title() const { return scope.empty() ? function : function + ' ' + quote(scope); }

}  // namespace whelp::nn
