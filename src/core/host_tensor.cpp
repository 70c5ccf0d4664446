#include "core/host_tensor.h"

#include <cstring>
#include <type_traits>
#include <utility>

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

}  // namespace

void convert(const void* source, DType source_type, void* target, DType target_type, int64_t count) {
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
  return {{type.dtype, {count}}, bytes.subspan(first * size_of(type.dtype), count * size_of(type.dtype))};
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
