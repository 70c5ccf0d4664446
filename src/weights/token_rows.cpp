#include "weights/token_rows.h"

#include <algorithm>
#include <functional>

#include "weights/weights.h"

namespace whelp {

HostTensor read_token_table(const Runtime& runtime, const Parameter& table, std::span<const int32_t> tokens) {
  HostTensor whole = read_weight(runtime, table);
  HostTensor sums = gather_rows(whole, tokens);
  const HostTensor terms = read_weight(runtime, token_rows_of(table, std::ssize(tokens)));
  std::ranges::transform(sums.as<float>(), terms.as<float>(), sums.as<float>().begin(), std::plus{});
  replace_rows(whole, tokens, sums);
  return whole;
}

HostTensor gather_rows(const TensorView& table, std::span<const int32_t> tokens) {
  const int64_t width = table.type.columns();
  HostTensor rows = HostTensor::zeros({DType::f32, {std::ssize(tokens), width}});
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    convert(table.elements(tokens[row] * width, width).bytes.data(), table.type.dtype, &rows.as<float>()[row * width],
            DType::f32, width);
  }
  return rows;
}

HostTensor without_rows(const TensorView& table, std::span<const int32_t> tokens) {
  HostTensor result{table.type, {table.bytes.begin(), table.bytes.end()}};
  const int64_t row_bytes = table.type.row_bytes();
  // A block of zero bytes has a scale and an offset of 0.
  for (const int32_t token : tokens) std::fill_n(&result.bytes[token * row_bytes], row_bytes, std::byte{});
  return result;
}

void replace_rows(HostTensor& table, std::span<const int32_t> tokens, const TensorView& rows) {
  const int64_t width = table.type.columns();
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    convert(rows.elements(row * width, width).bytes.data(), rows.type.dtype,
            &table.bytes[tokens[row] * width * size_of(table.type.dtype)], table.type.dtype, width);
  }
}

}  // namespace whelp
