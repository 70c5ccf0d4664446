#include "api/tensor/low_bit_call.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "graph/memory_planner.h"

namespace whelp {
namespace {

std::vector<op::Rearrange::Axis> tokens_first(const HeadRows& rows, int64_t stride, int64_t columns) {
  return {{rows.batch, rows.heads * rows.length * stride},
          {rows.length, stride},
          {rows.heads, rows.length * stride},
          {columns, 1, std::min(columns, stride)}};
}

}  // namespace

const TensorType& LowBitCall::check_filled(const Tensor& tensor, const std::string& name,
                                           std::initializer_list<DType> types) {
  const TensorType& type = check(tensor, name, types);
  if (type.elements() == 0) reject("{} is {}, and must have elements", name, type);
  return type;
}

size_t LowBitCall::add_floats(const Tensor& tensor, const std::string& name) {
  const TensorType& type = check_filled(tensor, name, {DType::f32, DType::f16, DType::bf16});
  require_precision(type.dtype, name);
  return add_view(tensor, as_matrix(type));
}

size_t LowBitCall::add_scales(const Tensor& scales, const std::string& name, const std::vector<Shape>& shapes) {
  const int64_t count = check(scales, name, {DType::f32}).elements();
  if (count != 1) require_shape(scales, name, shapes);
  return add_view(scales, {DType::f32, {count}});
}

size_t LowBitCall::add_codes(const Quantized& x, const std::string& name) {
  const TensorType& type = check_filled(x.codes, name + ".codes", {DType::i32, DType::i8});
  const int64_t per_element = size_of(type.dtype);
  const int64_t row_bytes = type.columns() * per_element;
  if (x.columns > row_bytes || x.columns <= row_bytes - per_element) {
    reject("{0}.columns is {1}, which does not fit {0}.codes, {2}: an i32 holds four codes, and an i8 one", name,
           x.columns, type);
  }
  if (x.offset != 0 && x.offset != 128) reject("{}.offset must be 0 or 128, not {}", name, x.offset);
  return add_view(x.codes, {DType::i8, {type.rows(), row_bytes}});
}

void LowBitCall::require_precision(DType dtype, const std::string& name) const {
  const DeviceInfo& info = Internals::of(device()).device->info();
  if (std::ranges::find(info.precisions, dtype) != info.precisions.end()) return;
  reject("{} is {}, and must be {} on {}", name, dtype, fmt::join(info.precisions, " or "), info.id);
}

void LowBitCall::require_aligned(const Tensor& tensor, const std::string& name) const {
  const DeviceInfo& info = Internals::of(device()).device->info();
  if (!info.is_asynchronous || Internals::of(tensor).storage->foreign_address % kTensorAlignment == 0) return;
  reject("the address of {} must be a multiple of {} bytes on {}: use a copy of it", name, kTensorAlignment, info.id);
}

void LowBitCall::require_shape(const Tensor& tensor, const std::string& name, const std::vector<Shape>& shapes) const {
  if (std::ranges::find(shapes, tensor.shape()) != shapes.end()) return;
  std::vector<std::string> wanted;
  for (const Shape& shape : shapes) {
    std::string text = fmt::format("[{}]", fmt::join(shape, ", "));
    if (std::ranges::find(wanted, text) == wanted.end()) wanted.push_back(std::move(text));
  }
  reject("{} is {}, and must have the shape {}", name, Internals::type_of(tensor), fmt::join(wanted, " or "));
}

TensorType as_matrix(const TensorType& type) { return {type.dtype, {type.rows(), type.columns()}}; }

Shape shape_of(const Quantized& x) {
  Shape shape = x.codes.shape();
  if (!shape.empty()) shape.pop_back();
  shape.push_back(x.columns);
  return shape;
}

std::vector<Shape> scale_shapes(const Shape& activations) {
  std::vector<Shape> shapes;
  if (activations.size() > 1) shapes.emplace_back(activations.begin(), activations.end() - 1);
  if (activations.size() == 4) shapes.push_back({activations[0], 1, activations[2]});
  shapes.push_back({1});
  return shapes;
}

Value arranged(Value x, const std::vector<op::Rearrange::Axis>& axes, const Shape& shape) {
  bool is_copy = shape == x.type().shape;
  int64_t dense_stride = 1;
  for (const auto& [size, stride, taken] : std::views::reverse(axes)) {
    is_copy = is_copy && taken == size && (size == 1 || stride == dense_stride);
    dense_stride *= size;
  }
  return is_copy ? x : rearrange(x, axes, shape);
}

Value with_columns(Value x, int64_t columns) {
  return arranged(x, {{x.rows(), x.columns()}, {columns, 1, std::min(columns, x.columns())}}, {x.rows(), columns});
}

Value HeadRows::to_tokens(Value x, int64_t columns) const {
  return arranged(x, tokens_first(*this, x.columns(), columns), {tokens(), heads * columns});
}

Value HeadRows::to_head_vectors(Value x, int64_t columns) const {
  return arranged(x, tokens_first(*this, x.columns(), columns), {tokens() * heads, columns});
}

Value HeadRows::to_heads(Value x) const {
  const int64_t columns = x.type().elements() / (tokens() * heads);
  return arranged(x, {{batch, length * heads * columns}, {heads, columns}, {length, heads * columns}, {columns, 1}},
                  {tokens() * heads, columns});
}

}  // namespace whelp
