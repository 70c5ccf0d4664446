#include <fmt/format.h>

#include <array>
#include <cmath>

#include "backends/cases.h"
#include "core/arithmetic.h"
#include "graph/neuron_functions.h"

// Every case only observes: gradients come from the rewrite, which tests/train checks on whole models.

namespace whelp::testing {
namespace {

using Build = std::function<void(Trial&)>;

void add(Cases& cases, std::string name, const Build& build) {
  cases.push_back({std::move(name), [=](Trial& t) {
                     build(t);
                     return Value{};
                   }});
}

Value random_scales(Trial& t, int64_t count) {
  return t.input({DType::f32, {count}}, t.random_normal(count, {1e-3, 1e-4}));
}

/// Each row ends in its zeros.
Value random_codes(Trial& t, int64_t rows, int64_t columns, int64_t lowest, int64_t highest) {
  const int64_t length = round_up(columns, 4);
  std::vector<double> codes = t.random_integers(rows * length, lowest, highest);
  for (int64_t i = 0; i < std::ssize(codes); ++i) codes[i] = i % length < columns ? codes[i] : 0;
  return t.input({DType::i8, {rows, length}}, codes);
}

Value random_packed(Trial& t, int64_t rows, int64_t columns, int bits) {
  const int64_t row_bytes = packed_row_bytes(columns, bits);
  const std::vector<double> codes = t.random_integers(rows * columns, bits == 8 ? -127 : -1, bits == 8 ? 127 : 1);
  std::vector<uint8_t> bytes(rows * row_bytes);
  for (int64_t i = 0; i < rows * columns; ++i) {
    pack_code(&bytes[i / columns * row_bytes], i % columns, bits,
              bits == 1 && codes[i] == 0 ? 1 : static_cast<int>(codes[i]));
  }
  std::vector<double> values(bytes.size());
  for (size_t i = 0; i < bytes.size(); ++i) values[i] = static_cast<int8_t>(bytes[i]);
  return t.variable({DType::i8, {rows, row_bytes}}, values);
}

void observe(Trial& t, const Codes& x) {
  t.observe(x.codes);
  t.observe(x.scales);
}

struct MatmulShape {
  int64_t tokens;
  int heads;
  int64_t n, k;
};

constexpr std::array<MatmulShape, 6> kShapes{
    {{1, 1, 1, 1}, {5, 3, 7, 10}, {131, 2, 70, 37}, {256, 2, 128, 256}, {70, 1, 24, 4099}, {3, 1, 5, 65536}}};

}  // namespace

Cases code_cases() {
  Cases cases;
  for (const auto [rows, columns] : {std::array<int64_t, 2>{1, 1}, {6, 7}, {66, 256}, {4, 9001}, {2, 32768}}) {
    const auto size = fmt::format("{}x{}", rows, columns);
    for (const CodeRange range : {CodeRange{127}, {7}, {255, true}, {15, true}, {100, false, true}}) {
      add(cases, fmt::format("quantize_{}_{}", range.qmax, size), [=](Trial& t) {
        std::vector<double> values = t.random_normal(rows * columns, {0, 3});
        if (rows > 1) std::fill_n(values.begin(), columns, 0);
        observe(t, quantize(t.input({t.dtype(), {rows, columns}}, values), range));
      });
      // Whole numbers over a scale of 2 are ties and pass qmax. The other scales are not positive.
      add(cases, fmt::format("quantize_given_{}_{}", range.qmax, size), [=](Trial& t) {
        const Value x = t.input({t.dtype(), {rows, columns}}, t.random_integers(rows * columns, -256, 256));
        std::vector<double> scales(rows);
        for (int64_t r = 0; r < rows; ++r) scales[r] = std::array{2.0, 0.0, -1.0}[r % 3];
        t.observe(quantize(x, range, t.input({DType::f32, {rows}}, scales)).codes);
        t.observe(quantize(x, range, t.input({DType::f32, {1}}, {0.5})).codes);
      });
    }
    for (const WeightFormat format :
         {WeightFormat::int8, WeightFormat::ternary, WeightFormat::binary, WeightFormat::bitnet}) {
      add(cases, fmt::format("quantize_weights_{}_{}", static_cast<int>(format), size), [=](Trial& t) {
        std::vector<double> values = t.random_normal(3 * rows * columns, {0, 0.02});
        std::fill_n(values.begin(), rows * columns, 0);
        observe(t, quantize_weights(t.variable({full_precision(t.dtype()), {3 * rows, columns}}, values), format, 3));
      });
    }
    add(cases, "unpack_codes_" + size, [=](Trial& t) {
      for (const int bits : {1, 2}) t.observe(unpack_codes(random_packed(t, rows, columns, bits), bits, columns));
    });
    for (const int64_t block : {32, 5, 1000}) {
      add(cases, fmt::format("pack_state_{}_{}", block, size), [=](Trial& t) {
        std::vector<double> values = t.random_normal(rows * columns, {0, 50});
        std::fill_n(values.begin(), std::min<int64_t>(64, rows * columns / 2), 0);
        const Codes packed = pack_state(t.input({full_precision(t.dtype()), {rows, columns}}, values), block);
        observe(t, packed);
        t.observe(unpack_state(packed, block, full_precision(t.dtype())));
      });
    }
    add(cases, "rearrange_" + size, [=](Trial& t) {
      const Value codes = random_codes(t, 2 * rows, columns, -128, 127);
      const int64_t length = codes.columns();
      t.observe(rearrange(codes, {{columns, 1}, {2 * rows + 3, length, 2 * rows}}, {columns, 2 * rows + 3}));
      const Value x = t.input({t.dtype(), {6, rows, columns}}, t.random_normal(6 * rows * columns, {0, 1}));
      t.observe(rearrange(
          x, {{2, 3 * rows * columns}, {rows, columns}, {3, rows * columns}, {columns + 1, 1, (columns + 1) / 2}},
          {2 * rows, 3 * (columns + 1)}));
    });
  }
  // Its code is 0, so only the scale can show it.
  for (const int64_t columns : {7, 40000}) {
    add(cases, fmt::format("nan_reaches_the_scale_{}", columns), [=](Trial& t) {
      std::vector<double> values = t.random_normal(2 * columns, {0, 1});
      values[columns + 3] = NAN;
      observe(t, quantize(t.input({t.dtype(), {2, columns}}, values), {}));
      const Value f32_values = t.variable({full_precision(t.dtype()), {2, columns}}, values);
      observe(t, pack_state(f32_values, 5));
      for (const WeightFormat format : {WeightFormat::int8, WeightFormat::ternary})
        observe(t, quantize_weights(f32_values, format, 2));
    });
  }
  for (const auto [tokens, heads, n, k] : kShapes) {
    for (const int offset : {0, 128}) {
      for (const bool per_head : {false, true}) {
        add(cases, fmt::format("integer_sums_{}x{}x{}x{}_{}_{}", tokens, heads, n, k, offset, per_head), [=](Trial& t) {
          // The longest sums are made of the largest terms.
          const int64_t lowest = k > 60000 ? 126 : -127;
          const Value a = random_codes(t, tokens * (per_head ? heads : 1), k, lowest - offset / 128, 127);
          t.observe(
              integer_matmul({a}, {random_codes(t, heads * n, k, lowest, 127)}, {heads, offset}, DType::i32, per_head));
        });
      }
    }
  }
  return cases;
}

Cases scaled_code_cases() {
  Cases cases;
  for (const auto [tokens, heads, n, k] :
       std::vector<MatmulShape>{kShapes[1], kShapes[2], kShapes[3], kShapes[4], {2, 1, 3, 140001}}) {
    const auto size = fmt::format("{}x{}x{}x{}", tokens, heads, n, k);
    const int64_t lowest = k > 60000 ? 126 : -127;
    for (const bool per_head : {false, true}) {
      add(cases, fmt::format("integer_matmul_{}_{}", size, per_head), [=](Trial& t) {
        const int64_t rows = tokens * (per_head ? heads : 1);
        const int offset = per_head ? 0 : 128;
        const Codes a{random_codes(t, rows, k, lowest, 127), random_scales(t, per_head ? rows : 1)};
        const Codes b{random_codes(t, heads * n, k, lowest, 127), random_scales(t, heads)};
        t.observe(integer_matmul(a, b, {heads, offset}, t.dtype(), per_head));
        t.observe(dequantize(a, offset, t.dtype(), k));
        t.observe(dequantize(b, 0, t.dtype(), k));
      });
    }
    for (const int bits : {8, 2, 1}) {
      if (k > 60000) continue;
      add(cases, fmt::format("sparse_codes_{}_{}", size, bits), [=](Trial& t) {
        const Codes matrix{random_packed(t, heads * n, k, bits), random_scales(t, heads)};
        const auto random_rows = [&](int64_t rows, int64_t columns, int64_t low, int64_t high) {
          const Value codes = random_codes(t, rows, columns, low, high);
          return Codes{codes, t.input({DType::f32, {rows}}, t.random_normal(rows, {0.5, 0.1}))};
        };
        t.observe(neuron_dots(random_rows(2, k, -127, 127), matrix, {heads, bits}, t.dtype()));
        const Value where = t.input({t.dtype(), {2, heads * n}}, t.random_normal(2 * n * heads, {0, 1}));
        t.observe(neuron_dots(random_rows(int64_t{2} * heads, k, -127, 127), matrix, {heads, bits}, t.dtype(), where));
        const Codes decoder{matrix.codes, random_scales(t, 1)};
        t.observe(neuron_sum(random_rows(2, heads * n, -1, 1), decoder, {bits, 0}, t.dtype(), k));
        t.observe(neuron_sum(random_rows(2, heads * n, -128, 127), decoder, {bits, 128}, t.dtype(), k));
      });
    }
  }
  return cases;
}

}  // namespace whelp::testing
