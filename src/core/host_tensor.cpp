#include "core/host_tensor.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/blocks.h"
#include "core/error.h"
#include "core/small_floats.h"

namespace whelp {
namespace {

template <typename Visitor>
void visit_storage(DType dtype, Visitor visitor) {
  switch (dtype) {
    case DType::f64: return visitor(double{});
    case DType::f32: return visitor(float{});
    case DType::f16: return visitor(F16{});
    case DType::bf16: return visitor(Bf16{});
    case DType::e4m3: return visitor(E4m3{});
    case DType::e5m2: return visitor(E5m2{});
    case DType::i32: return visitor(int32_t{});
    case DType::i8: return visitor(int8_t{});
    default: fail("nothing is converted to {}: blocks are made by rounding", dtype);
  }
}

template <typename To, typename From>
To element_cast(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_class_v<From>) {
    return element_cast<To>(value.value());
  } else if constexpr (std::is_class_v<To>) {
    return To::from(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

void convert_elements(const void* source, DType source_type, void* target, DType target_type, int64_t count) {
  visit_storage(source_type, [&]<typename From>(From) {
    visit_storage(target_type, [&]<typename To>(To) {
      for (int64_t i = 0; i < count; ++i) {
        From element;
        std::memcpy(&element, static_cast<const std::byte*>(source) + i * sizeof(From), sizeof(From));
        static_cast<To*>(target)[i] = element_cast<To>(element);
      }
    });
  });
}

void dequantize_blocks(const std::byte* source, DType source_type, float* target, int64_t count) {
  visit_blocks(source_type, [&]<typename Block>(Block block) {
    constexpr int kWeights = kFormatOf<Block>.block;
    for (int64_t index = 0; index < count / kWeights; ++index) {
      std::memcpy(&block, source + index * sizeof(Block), sizeof(Block));
      dequantize_block(block, target + index * kWeights);
    }
  });
}

}  // namespace

void convert(const void* source, DType source_type, void* target, DType target_type, int64_t count) {
  if (!is_blocks(source_type)) return convert_elements(source, source_type, target, target_type, count);
  std::array<float, 2048> floats{};
  for (int64_t first = 0; first < count; first += std::ssize(floats)) {
    const int64_t length = std::min(std::ssize(floats), count - first);
    dequantize_blocks(static_cast<const std::byte*>(source) + bytes_of(source_type, first), source_type, floats.data(),
                      length);
    convert_elements(floats.data(), DType::f32, static_cast<std::byte*>(target) + bytes_of(target_type, first),
                     target_type, length);
  }
}

HostTensor HostTensor::zeros(TensorType type) {
  std::vector<std::byte> bytes(type.bytes());
  return {std::move(type), std::move(bytes)};
}

HostTensor HostTensor::from(TensorType type, std::span<const double> values) {
  if (std::ssize(values) != type.elements()) fail("{} values cannot fill {}", values.size(), type);
  HostTensor tensor = zeros(std::move(type));
  convert(values.data(), DType::f64, tensor.bytes.data(), tensor.type.dtype, std::ssize(values));
  return tensor;
}

TensorView TensorView::elements(int64_t first, int64_t count) const {
  return {{type.dtype, {count}}, bytes.subspan(bytes_of(type.dtype, first), bytes_of(type.dtype, count))};
}

TensorView TensorView::rows(int64_t first, int64_t count) const {
  return {{type.dtype, {count, type.columns()}}, bytes.subspan(first * type.row_bytes(), count * type.row_bytes())};
}

HostTensor TensorView::to(DType dtype) const {
  if (dtype == type.dtype) return {type, {bytes.begin(), bytes.end()}};
  HostTensor result = HostTensor::zeros({dtype, type.shape});
  convert(bytes.data(), type.dtype, result.bytes.data(), dtype, type.elements());
  return result;
}

std::vector<double> HostTensor::values() const {
  std::vector<double> result(type.elements());
  convert(bytes.data(), type.dtype, result.data(), DType::f64, type.elements());
  return result;
}

}  // namespace whelp
