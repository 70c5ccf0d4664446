#include <algorithm>

#include "graph/rules/rules.h"

namespace whelp {

Value cast(Value x, DType dtype) {
  require(is_float(x.dtype()) && is_float(dtype), op::Cast::kTraits, "float types", {x});
  return x.dtype() == dtype ? x : emit(op::Cast{}, {x}, {dtype, x.type().shape});
}

Value reshape(Value x, const Shape& shape) {
  const TensorType type{x.dtype(), shape};
  require(is_float(x.dtype()) && type.elements() == x.type().elements(), op::Cast::kTraits,
          "floats that fill the new shape", {x});
  return type == x.type() ? x : emit(op::Cast{}, {x}, type);
}

void gradient_rule(const op::Cast&, Backward& node) {
  const TensorType type = node.gradient_type(0);
  node.give(0, type == node.dy().type() ? node.dy() : emit(op::Cast{}, {node.dy()}, type));
}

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
