#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace whelp {

enum class DType : uint8_t { f64, f32, bf16, i32 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return 8;
    case DType::bf16: return 2;
    case DType::f32:
    case DType::i32: break;
  }
  return 4;
}

constexpr bool is_float(DType dtype) { return dtype != DType::i32; }

/// The type of the sums, statistics and master weights that go with values of `dtype`.
constexpr DType wide(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

/// The name that users see; fmt finds it too.
constexpr std::string_view format_as(DType dtype) {
  switch (dtype) {
    case DType::f64: return "f64";
    case DType::f32: return "f32";
    case DType::bf16: return "bf16";
    case DType::i32: break;
  }
  return "i32";
}

/// Rounds to the nearest bfloat16, ties to even. NaN stays NaN.
constexpr uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return static_cast<uint16_t>((bits >> 16) | 0x40U);
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

constexpr float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace whelp
