#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/dtype.h"

// What reading and writing GGUF share.

namespace whelp {

static_assert(std::endian::native == std::endian::little, "GGUF is read and written in the host's byte order");

constexpr std::string_view kGgufMagic = "GGUF";
constexpr uint32_t kGgufVersion = 3;
/// Of a file without general.alignment.
constexpr int64_t kGgufAlignment = 32;

/// Of a key's value.
enum class GgufKind : uint8_t { u8, i8, u16, i16, u32, i32, f32, flag, text, array, u64, i64, f64 };

/// One of ggml's types of tensors.
struct GgufTensorType {
  uint32_t number = 0;
  std::string_view name;
  /// If whelp has it.
  std::optional<DType> dtype;
};

constexpr auto kGgufTensorTypes = std::to_array<GgufTensorType>({
    // clang-format off
    {0, "F32", DType::f32}, {1, "F16", DType::f16}, {30, "BF16", DType::bf16},
    {2, "Q4_0", DType::q4_0}, {3, "Q4_1", DType::q4_1}, {6, "Q5_0", DType::q5_0}, {7, "Q5_1", DType::q5_1},
    {8, "Q8_0", DType::q8_0}, {10, "Q2_K", DType::q2_k}, {11, "Q3_K", DType::q3_k}, {12, "Q4_K", DType::q4_k},
    {13, "Q5_K", DType::q5_k}, {14, "Q6_K", DType::q6_k}, {20, "IQ4_NL", DType::iq4_nl},
    {23, "IQ4_XS", DType::iq4_xs}, {35, "TQ2_0", DType::tq2_0},
    {9, "Q8_1"}, {15, "Q8_K"}, {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"},
    {22, "IQ2_S"}, {24, "I8"}, {25, "I16"}, {26, "I32"}, {27, "I64"}, {28, "F64"}, {29, "IQ1_M"}, {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}, {34, "TQ1_0"}, {39, "MXFP4"}, {40, "NVFP4"}, {41, "Q1_0"},
    // clang-format on
});

/// Of a type that GGUF has.
constexpr uint32_t gguf_number(DType dtype) {
  for (const GgufTensorType& type : kGgufTensorTypes) {
    if (type.dtype == dtype) return type.number;
  }
  return 0;
}

/// The place of one among several files, from a name such as "model-00001-of-00003.gguf".
struct GgufShard {
  static std::optional<GgufShard> parse(std::string_view name);

  /// That of another shard of the same model.
  [[nodiscard]] std::string name_of(int other) const;

  /// All that goes before the numbers.
  std::string stem;
  /// From 1.
  int number = 0;
  int count = 0;
};

}  // namespace whelp
