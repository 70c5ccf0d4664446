#include "core/tensor_type.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace whelp {

int64_t TensorType::rows() const {
  int64_t count = 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) count *= shape[axis];
  return count;
}

std::string format_as(const TensorType& type) { return fmt::format("{}[{}]", type.dtype, fmt::join(type.shape, ", ")); }

}  // namespace whelp
