#pragma once

#include <map>
#include <utility>
#include <vector>

#include "device/runtime.h"

namespace whelp {

/// What a matrix is multiplied by: a row for each token, in tensors that outlast this.
struct MatrixInputs {
  TensorType row;
  std::vector<const std::byte*> rows;

  void add(const HostTensor& tensor, int64_t index) {
    row = {tensor.type.dtype, {tensor.type.columns()}};
    rows.push_back(&tensor.bytes[index * tensor.type.row_bytes()]);
  }
};

/// Computes xᵀx in f32 on a device, with a plan for each width. Rows that are far longer than the rest are shortened.
class GramMatrices {
 public:
  explicit GramMatrices(Device& device) : runtime_(device) {}

  HostTensor of(const MatrixInputs& inputs);

 private:
  Executable& executable_for(const TensorType& row);

  Runtime runtime_;
  std::map<std::pair<DType, int64_t>, Executable> executables_;
};

}  // namespace whelp
