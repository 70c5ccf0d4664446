#include "weights/packed_ternary.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

constexpr int kBits = 2;
constexpr int kCodesInByte = 8 / kBits;

bool holds_a_three(uint8_t byte) { return (byte & (byte >> 1) & 0b01010101) != 0; }

}  // namespace

std::vector<TensorSource::Entry> packed_ternary_entries(const Parameter& matrix, const std::string& key) {
  if (matrix.shape[0] % kCodesInByte != 0) {
    refuse("{} has {} rows, but a packed ternary matrix needs a multiple of {}", quote(key), matrix.shape[0],
           kCodesInByte);
  }
  return {{key, {DType::i8, {matrix.shape[0] / kCodesInByte, matrix.shape[1]}}},
          {ternary_scale_key(key), {DType::f32, {1}}}};
}

StoredWeight read_packed_ternary(const Parameter& matrix, const TensorView& bytes, const TensorView& scale) {
  const std::span stored(reinterpret_cast<const uint8_t*>(bytes.bytes.data()), bytes.bytes.size());
  if (std::ranges::any_of(stored, holds_a_three)) refuse("{} holds a code that is not ternary", quote(matrix.name));

  PackedMatrix packed{HostTensor::zeros({DType::i8, {matrix.shape[0], packed_row_bytes(matrix.shape[1], kBits)}}),
                      scale.to(DType::f32)};
  float& factor = packed.scales.as<float>()[0];
  const float given = factor;
  if (matrix.quantization.stored == Quantization::Stored::codes_and_divisor) factor = 1 / factor;
  if (!std::isfinite(given) || !std::isfinite(factor)) refuse("{} cannot have the scale {}", quote(matrix.name), given);

  const int64_t quarter = bytes.type.rows();
  const int64_t columns = bytes.type.columns();
  for (int64_t r = 0; r < matrix.shape[0]; ++r) {
    const uint8_t* from = &stored[r % quarter * columns];
    uint8_t* row = &packed.codes.as<uint8_t>()[r * packed.codes.type.columns()];
    for (int64_t c = 0; c < columns; ++c) pack_code(row, c, kBits, packed_code(from + c, r / quarter, kBits));
  }
  return StoredWeight(std::move(packed));
}

}  // namespace whelp
