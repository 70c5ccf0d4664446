#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <utility>
#include <vector>

#include "whelp/array.h"

namespace whelp::python {

using NumpyArray = nanobind::ndarray<nanobind::numpy, float>;

/// NumPy takes over the memory, and shares it with other libraries through DLPack. It needs the GIL.
inline NumpyArray to_numpy(Array array) {
  // Left to nanobind, Ctrl-C during this import would become a TypeError.
  nanobind::module_::import_("numpy");
  const std::vector<size_t> shape(array.shape.begin(), array.shape.end());
  auto held = std::make_unique<Array>(std::move(array));
  const nanobind::capsule owner(held.get(), [](void* pointer) noexcept { delete static_cast<Array*>(pointer); });
  return {held.release()->values.data(), shape.size(), shape.data(), owner};
}

}  // namespace whelp::python
