#pragma once

#include <cstdint>
#include <vector>

#include "core/tensor_type.h"
#include "graph/ops.h"

namespace whelp {

/// Memory on a device. Only the back end that made it knows what is inside.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;
};

/// A place in a buffer. It is a multiple of kTensorAlignment from the start.
struct Address {
  Buffer* buffer = nullptr;
  int64_t offset = 0;
};

/// An input or output of an instruction.
struct Operand : TensorType {
  Address address;
  bool present = false;
  /// Nothing in it matters before the program runs, so a back end may time kernels on it while it compiles.
  bool transient = false;
  /// For an output: the result is added to what is there.
  bool accumulate = false;

  explicit operator bool() const { return present; }
};

/// A node of a graph, bound to memory. Inputs and outputs are as graph/ops.h lists them.
struct Instruction {
  Operation op;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  /// As many bytes as Device::scratch_bytes asked for, with no particular contents.
  Address scratch;
};

/// The sizes of a product [m, k] · [k, n] whose operands are the instruction's first two inputs and first output.
struct ProductSizes {
  int64_t m, n, k;

  ProductSizes(const op::Matmul& product, const Instruction& call)
      : m(call.outputs[0].rows()),
        n(call.outputs[0].columns()),
        k(product.transpose_a ? call.inputs[0].rows() : call.inputs[0].columns()) {}
};

}  // namespace whelp
