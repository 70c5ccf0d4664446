#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/low_bit_format.h"

namespace whelp {

/// Those from q4_0 on are GGUF's blocks, laid out as in its files; see core/blocks.h. A tensor of them has the shape of
/// the weights that it stands for, and each of its rows is whole blocks.
enum class DType : uint8_t {
  // clang-format off
  f64, f32, f16, bf16, e4m3, e5m2, i32, i8,
  q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, tq2_0,
  // clang-format on
};

constexpr std::array kBlockTypes{DType::q4_0,   DType::q4_1,   DType::q5_0, DType::q5_1, DType::q8_0,
                                 DType::q2_k,   DType::q3_k,   DType::q4_k, DType::q5_k, DType::q6_k,
                                 DType::iq4_nl, DType::iq4_xs, DType::tq2_0};

constexpr bool is_blocks(DType dtype) { return dtype >= DType::q4_0; }

/// Of a type that is_blocks.
constexpr LowBitLayout format_of(DType dtype) {
  switch (dtype) {
    case DType::q4_0: return {"q4_0", 4, 32, 18, 32};
    case DType::q4_1: return {"q4_1", 4, 32, 20, 32, true};
    case DType::q5_0: return {"q5_0", 5, 32, 22, 32};
    case DType::q5_1: return {"q5_1", 5, 32, 24, 32, true};
    case DType::q8_0: return {"q8_0", 8, 32, 34, 32};
    case DType::q2_k: return {"q2_k", 2, 256, 84, 16, true};
    case DType::q3_k: return {"q3_k", 3, 256, 110, 16};
    case DType::q4_k: return {"q4_k", 4, 256, 144, 32, true};
    case DType::q5_k: return {"q5_k", 5, 256, 176, 32, true};
    case DType::q6_k: return {"q6_k", 6, 256, 210, 16};
    case DType::iq4_nl: return {"iq4_nl", 4, 32, 18, 32};
    case DType::iq4_xs: return {"iq4_xs", 4, 256, 136, 32};
    case DType::tq2_0: return {"tq2_0", 2, 256, 66, 256};
    default: return packed_format(8);
  }
}

/// The bytes of an element, or of a block.
constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    case DType::e4m3:
    case DType::e5m2:
    case DType::i8: return 1;
    default: return format_of(dtype).block_bytes;
  }
}

/// The elements that size_of counts the bytes of.
constexpr int64_t block_of(DType dtype) { return is_blocks(dtype) ? format_of(dtype).block : 1; }

/// The elements must be whole blocks.
constexpr int64_t bytes_of(DType dtype, int64_t elements) { return elements / block_of(dtype) * size_of(dtype); }

/// These two hold codes, which mean nothing without a scale.
constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

constexpr bool is_float(DType dtype) { return dtype <= DType::bf16; }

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
    case DType::i32: return "i32";
    case DType::i8: return "i8";
    default: return format_of(dtype).name;
  }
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
