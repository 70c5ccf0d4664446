#pragma once

#include <cstdint>
#include <span>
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

/// A tensor on a device. One that is larger than DeviceInfo::max_tensor_bytes lies in several pieces.
struct DeviceTensor : TensorType {
  /// Of each piece but the last; see graph/passes/pieces.h.
  int64_t piece_bytes = 0;
  std::vector<Address> pieces;

  /// For a device whose tensors are never cut. An absent operand's is null.
  [[nodiscard]] Address address() const { return pieces.empty() ? Address{} : pieces.front(); }
};

/// An input or output of an instruction.
struct Operand : DeviceTensor {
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

/// A LayerNorm instruction's operands in the places of a ResidualNorm's, for back ends that have one kernel for both.
inline Instruction as_residual_norm(const Instruction& call) {
  using Op = op::LayerNorm;
  return {.op = op::ResidualNorm{*call.op.as<Op>()},
          .inputs = {call.inputs[Op::kX], {}, call.inputs[Op::kWeight], call.inputs[Op::kBias], {}},
          .outputs = {{}, call.outputs[Op::kY], call.outputs[Op::kStatistics]}};
}

/// Likewise, a Gemv as a FusedGemv.
inline Instruction as_fused_gemv(Instruction call) {
  call.op = op::FusedGemv{};
  call.inputs.resize(op::FusedGemv::kOther + 1);
  return call;
}

/// The operands of one of an optimizer's tensors, to be indexed by op::Update::TensorInput.
inline std::span<const Operand> updated_tensor(const Instruction& call, size_t index) {
  using Op = op::Update;
  return std::span(call.inputs).subspan(Op::kFirstTensor + index * Op::kInputsPerTensor, Op::kInputsPerTensor);
}

/// How a row of an attention's first input, qkv, is laid out.
struct HeadSizes {
  int heads, group;
  int64_t head_size;

  template <typename Attention>
  HeadSizes(const Attention& attention, const Instruction& call)
      : heads(attention.heads),
        group(attention.group),
        head_size(call.inputs[0].columns() / (heads + 2 * heads / group)) {}

  /// The keys start here, and the values a key width later.
  [[nodiscard]] constexpr int64_t width() const { return heads * head_size; }
  [[nodiscard]] constexpr int64_t kv_width() const { return width() / group; }
  [[nodiscard]] constexpr int64_t row_length() const { return width() + 2 * kv_width(); }
  /// Of a head's keys among the keys, and of its values among the values.
  [[nodiscard]] constexpr int64_t kv_column(int head) const { return head / group * head_size; }
};

/// The sizes of a matmul [m, k] · [k, n] whose operands are the instruction's first two inputs and first output.
struct MatmulSizes {
  int64_t m, n, k;

  MatmulSizes(const op::Matmul& matmul, const Instruction& call)
      : m(call.outputs[0].rows()),
        n(call.outputs[0].columns()),
        k(matmul.transpose_a ? call.inputs[0].rows() : call.inputs[0].columns()) {}
};

}  // namespace whelp
