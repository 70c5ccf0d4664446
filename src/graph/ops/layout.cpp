#include <algorithm>

#include "graph/ops/rules.h"

namespace whelp {

Value cast(Value x, DType dtype) {
  require(is_float(x.dtype()) && is_float(dtype), op::Cast::kTraits, "float types", {x});
  return x.dtype() == dtype ? x : emit(op::Cast{}, {x}, {dtype, x.type().shape});
}

void gradient_rule(const op::Cast&, Backward& node) { node.give(0, cast(node.dy(), node.gradient_type(0).dtype)); }

Value rearrange(Value x, const std::vector<op::Rearrange::Axis>& axes, const Shape& shape) {
  op::Rearrange operation;
  require(axes.size() <= operation.axes.size(), op::Rearrange::kTraits, "at most four axes", {x});
  std::ranges::copy(axes, operation.axes.end() - std::ssize(axes));
  const TensorType result{x.dtype(), shape};
  int64_t elements = 1;
  int64_t last_read = 0;
  bool sound = true;
  for (const auto& [size, stride, taken] : operation.axes) {
    sound = sound && stride >= 0 && taken > 0 && taken <= size;
    elements *= size;
    last_read += (taken - 1) * stride;
  }
  require(sound && elements == result.elements() && last_read < x.type().elements(), op::Rearrange::kTraits,
          "axes that fill the result and stay inside the source", {x});
  return emit(operation, {x}, result);
}

}  // namespace whelp
