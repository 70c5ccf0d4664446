#pragma once

#include <limits>

#include "backends/cpu/runtime/kernels.h"

namespace whelp::cpu {

/// A corner of a matrix of either storage type.
struct View {
  explicit View(const Operand& operand)
      : data(host_pointer(operand.address())), stride(operand.columns()), dtype(operand.dtype) {}
  explicit View(Floats floats) : data(reinterpret_cast<std::byte*>(floats.data)), stride(floats.stride) {}

  [[nodiscard]] View from(int64_t row, int64_t column = 0) const {
    View view = *this;
    view.data += (is_transposed ? column * stride + row : row * stride + column) * size_of(dtype);
    return view;
  }
  /// Of head vectors, those of one head.
  [[nodiscard]] View of_head(int64_t head, int64_t heads) const {
    View view = from(head);
    view.stride *= heads;
    return view;
  }
  [[nodiscard]] View transposed() const {
    View view = *this;
    view.is_transposed = !is_transposed;
    return view;
  }
  [[nodiscard]] Floats floats() const { return {reinterpret_cast<float*>(data), stride}; }

  std::byte* data;
  int64_t stride;
  DType dtype = DType::f32;
  bool is_transposed = false;
};

/// c [m, n] = a [m, k] · b [k, n]. c is not transposed.
struct ViewGemm {
  View a, b, c;
  int64_t m, n, k;
  bool accumulate = false;
  /// Row r of c is needed only before column r + reach. What the rest holds afterwards is not defined.
  int64_t reach = std::numeric_limits<int32_t>::max();
};

/// GEMMs within one thread's task. They are made for operands that are narrow strips of a large tensor: only b is
/// packed, and the next block comes from memory while this one is multiplied.
class LocalGemm {
 public:
  LocalGemm(Scratch& scratch, int parts, Machine machine);

  void operator()(const Instruction& call, int part, const ViewGemm& gemm) const;

 private:
  void multiply_into_f32(const Instruction& call, int part, const ViewGemm& gemm) const;
  void multiply_skinny(const ViewGemm& gemm, float* f32_a) const;
  [[nodiscard]] Floats gather(const View& block, int64_t rows, int64_t columns, float* copy) const;

  Machine machine_;
  Scratch::Arrays a_, panels_, c_;
};

struct Operands {
  View a, b, c;
};

/// A kernel for `count` GEMMs of one size that make up the first output. describe(call, index) finds each one.
Kernel batched_gemm(int64_t count, int64_t m, int64_t n, int64_t k, Machine machine,
                    const std::function<Operands(const Instruction&, int64_t)>& describe);

}  // namespace whelp::cpu
