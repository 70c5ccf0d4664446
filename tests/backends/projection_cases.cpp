#include <fmt/format.h>

#include <array>
#include <cmath>

#include "backends/cases.h"
#include "graph/neuron_functions.h"
#include "graph/passes/autodiff.h"

// BDH's operations on neurons together with the matmuls before them, which a device may fuse.

namespace whelp::testing {
namespace {

struct Sizes {
  int64_t sequences, length;
  int heads;
  int64_t neurons, width;

  [[nodiscard]] int64_t tokens() const { return sequences * length; }
  [[nodiscard]] Shape matrix() const { return {heads * neurons, width}; }
};

/// Moves the newest source to multiples of 1/4, and its first column to `first`. With 1/8 on one side and 1/4 on the
/// other, a dot product is an odd multiple of 1/32, and so never at a ReLU's kink.
Value on_grid(Trial& t, Value source, double first) {
  std::vector<double>& values = t.data(t.sources().back());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = i % source.columns() == 0 ? first : std::round(4 * values[i]) / 4;
  return source;
}

Codes random_codes(Trial& t, const Shape& shape, int64_t scales) {
  return {t.input({DType::i8, shape}, t.random_integers(shape[0] * shape[1], -127, 127)),
          t.input({DType::f32, {scales}}, t.random_normal(scales, {0.008, 0.001}))};
}

/// Attention and, with `v`, the gate, added up with about equal weight.
Value layer(Trial& t, const Sizes& s, Value u, Value v, float dropout) {
  const DType ranged = t.dtype() == DType::f16 ? DType::f32 : t.dtype();
  // Runs that are near and far, a jump between them, and padding.
  std::vector<double> positions(s.tokens());
  for (int64_t i = 0; i < s.tokens(); ++i) positions[i] = static_cast<double>(i < 40 ? i : 2'000'000'011 + i);
  positions.back() = -1;
  const auto [keys, fired] = relu_rotate(cast(u, ranged), t.integers(positions), {s.heads}, true);
  t.observe(fired);
  const Trial::Spread small{0, 1 / std::sqrt(static_cast<double>(s.length * s.neurons))};
  const Value values = t.input({ranged, {s.tokens(), s.width}}, t.random_normal(s.tokens() * s.width, small));
  const Value o = cast(linear_attention(keys, values, {s.heads, s.length}), t.dtype());
  if (!v) return o;
  const TensorType decoder{t.dtype(), {s.heads * s.neurons, s.heads * s.width}};
  const Trial::Spread spread{0, 1 / std::sqrt(static_cast<double>(decoder.rows()))};
  return matmul(relu_gate(u, v, dropout), t.input(decoder, t.random_normal(decoder.elements(), spread))) +
         reshape(o, {s.tokens(), s.heads * s.width});
}

Value of_floats(Trial& t, const Sizes& s, bool gated, float dropout) {
  const auto vectors = [&](int64_t rows) { return on_grid(t, t.activation({rows, s.width}, {0, 0.5}), 0.125); };
  const auto matrix = [&] { return on_grid(t, t.weight(s.matrix(), {0, 0.5}), 0.25); };
  const Value x = vectors(s.tokens());
  const Value u = matmul(x, matrix(), {.transpose_b = true});
  if (!gated) return layer(t, s, u, {}, 0);
  const Value recalled = vectors(s.tokens() * s.heads);
  return layer(t, s, u, head_matmul(recalled, matrix(), {s.heads}), dropout);
}

/// Codes have no gradient, so it stops at their matmuls.
Value of_codes(Trial& t, const Sizes& s) {
  const auto project = [&](int64_t rows) {
    const Codes x = random_codes(t, {rows, s.width}, rows);
    return integer_matmul(x, random_codes(t, s.matrix(), s.heads), {s.heads}, t.dtype(), rows > s.tokens());
  };
  const std::vector projections{project(s.tokens()), project(s.tokens() * s.heads)};
  const Value y = layer(t, s, projections[0], projections[1], 0.25F);
  t.observe(y);
  const Value seed = t.input(y.type(), t.random_normal(y.type().elements(), {0, 1}));
  for (const Value gradient : differentiate(y, seed, projections, {})) t.observe(gradient);
  return {};
}

/// The matmul's only gradient is the matrix's.
Value read_out_of_codes(Trial& t, const Sizes& s, int offset) {
  const int64_t neurons = 2 * s.heads * s.neurons;
  const Codes y = random_codes(t, {s.tokens(), neurons}, s.tokens());
  t.observe(integer_matmul(y, random_codes(t, {s.width, neurons}, 1), {1, offset}, t.dtype()));
  return matmul(dequantize(y, offset, t.dtype(), neurons), t.weight({neurons, s.width}, {0, 0.1}));
}

Cases cases_of(std::initializer_list<Sizes> sizes) {
  Cases cases;
  for (const Sizes& s : sizes) {
    const auto add = [&](const char* name, const std::function<Value(Trial&)>& build) {
      cases.push_back(
          {fmt::format("{}_{}x{}_{}x{}x{}", name, s.sequences, s.length, s.heads, s.neurons, s.width), build});
    };
    add("projected_attention", [=](Trial& t) { return of_floats(t, s, false, 0); });
    add("projected_layer", [=](Trial& t) { return of_floats(t, s, true, 0); });
    add("projected_layer_dropout", [=](Trial& t) { return of_floats(t, s, true, 0.25F); });
    add("projected_codes", [=](Trial& t) { return of_codes(t, s); });
    add("read_out_of_codes", [=](Trial& t) { return read_out_of_codes(t, s, 0); });
    add("read_out_of_unsigned_codes", [=](Trial& t) { return read_out_of_codes(t, s, 128); });
  }
  return cases;
}

}  // namespace

Cases projection_cases() { return cases_of({{3, 7, 1, 24, 16}, {2, 72, 2, 136, 16}}); }

Cases large_projection_cases() { return cases_of({{3, 264, 3, 4232, 144}}); }

}  // namespace whelp::testing
