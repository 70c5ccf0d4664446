#pragma once

#include <fmt/format.h>

#include <utility>

#include "api/tensor/call.h"
#include "core/error.h"
#include "graph/functions.h"
#include "whelp/low_bit.h"

// What the functions of whelp/low_bit.h share. Their graphs see every tensor as a matrix, and scales as a vector.

namespace whelp {

/// A TensorCall whose arguments are only read, and have elements.
class LowBitCall : public TensorCall {
 public:
  using TensorCall::TensorCall;

  /// These give the argument's index.
  size_t add_floats(const Tensor& tensor, const std::string& name);
  size_t add_scales(const Tensor& scales, const std::string& name, const std::vector<Shape>& shapes);
  /// The graph sees i8, with or without the padding.
  size_t add_codes(const Quantized& x, const std::string& name);

  /// Refuses a float type that the device does not compute in.
  void require_precision(DType dtype, const std::string& name) const;
  /// For an operand of a float matmul: a GPU's library is told that all are aligned as whelp's own tensors are.
  void require_aligned(const Tensor& tensor, const std::string& name) const;
  /// Refuses a shape that is none of `shapes`.
  void require_shape(const Tensor& tensor, const std::string& name, const std::vector<Shape>& shapes) const;

  template <typename... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) const {
    refuse("{}: {}", function(), fmt::format(message, std::forward<Args>(args)...));
  }

  /// check(), which also refuses a tensor without elements.
  const TensorType& check_filled(const Tensor& tensor, const std::string& name, std::initializer_list<DType> types);
};

TensorType as_matrix(const TensorType& type);

/// Of the values that checked codes stand for.
Shape shape_of(const Quantized& x);

/// Those that the scales of activations may have: one for each row, one for each token, and one for all.
std::vector<Shape> scale_shapes(const Shape& activations);

/// rearrange(), unless that would only copy x.
Value arranged(Value x, const std::vector<op::Rearrange::Axis>& axes, const Shape& shape);

/// Cuts a matrix's rows short, or fills them up with zeros.
Value with_columns(Value x, int64_t columns);

/// The sizes of a tensor [B, H, T, ...]. The graph's operations keep a token's heads together, as [B, T, H, ...].
struct HeadRows {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t length = 1;

  [[nodiscard]] int64_t tokens() const { return batch * length; }

  /// The first `columns` of x [B · H · T, ...] → [B · T, H · columns]
  [[nodiscard]] Value to_tokens(Value x, int64_t columns) const;
  /// x [B · H · T, ...] → [B · T · H, columns], filled up with zeros
  [[nodiscard]] Value to_head_vectors(Value x, int64_t columns) const;
  /// Either of those → [B · H · T, columns]
  [[nodiscard]] Value to_heads(Value x) const;
};

}  // namespace whelp
