#pragma once

#include "core/host_tensor.h"
#include "whelp/array.h"

namespace whelp {

inline Array to_array(const TensorView& tensor) {
  Array array{tensor.type.shape, std::vector<float>(tensor.type.elements())};
  convert(tensor.bytes.data(), tensor.type.dtype, array.values.data(), DType::f32, tensor.type.elements());
  return array;
}

}  // namespace whelp
