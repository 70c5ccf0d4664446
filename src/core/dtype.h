#pragma once

#include <cstdint>
#include <string_view>

namespace whelp {

enum class DType : uint8_t { f64, f32, f16, bf16, e4m3, e5m2, i32, i8 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return 8;
    case DType::f16:
    case DType::bf16: return 2;
    case DType::e4m3:
    case DType::e5m2:
    case DType::i8: return 1;
    case DType::f32:
    case DType::i32: break;
  }
  return 4;
}

/// These two hold codes, which mean nothing without a scale.
constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

constexpr bool is_float(DType dtype) { return dtype != DType::i32 && size_of(dtype) > 1; }

/// The type of the sums, statistics and master weights that go with values of `dtype`.
constexpr DType full_precision(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

/// The name that users see; fmt finds it too.
constexpr std::string_view format_as(DType dtype) {
  switch (dtype) {
    case DType::f64: return "f64";
    case DType::f32: return "f32";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::e4m3: return "e4m3";
    case DType::e5m2: return "e5m2";
    case DType::i8: return "i8";
    case DType::i32: break;
  }
  return "i32";
}

/// What --precision chooses.
struct Precision {
  /// Of activations and of the weights' working copies.
  DType dtype = DType::f32;
  /// In training, the matmuls with hidden matrices are in fp8.
  bool fp8 = false;
};

constexpr std::string_view format_as(Precision precision) { return precision.fp8 ? "fp8" : format_as(precision.dtype); }

}  // namespace whelp
