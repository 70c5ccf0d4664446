#include <gtest/gtest.h>

#include "backends/cases.h"
#include "graph/neuron_functions.h"
#include "support/devices.h"

// The CPU cuts BDH's operations into blocks that are larger than the parity cases. These sizes pass each of them.

namespace whelp::testing {
namespace {

constexpr int kHeads = 2;
constexpr int64_t kNeurons = 2102;
constexpr int64_t kAll = kHeads * kNeurons;

void compare(const std::function<Value(Trial&)>& build) {
  const Case test{"blocks", build};
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const bool accumulate : {false, true}) {
      const Results expected = Trial(test, {DType::f64, dtype, accumulate}).run(*open_device("reference"), false);
      for (const int threads : {1, 5}) {
        const auto device = open_device("cpu", {.portable = threads > 1, .threads = threads});
        const Results actual = Trial(test, {dtype, dtype, accumulate}).run(*device, false);
        for (const auto& [name, values] : expected) {
          EXPECT_LE(relative_error(actual.at(name), values), dtype == DType::f32 ? 2e-5 : 1.5e-2)
              << name << ' ' << format_as(dtype) << ' ' << threads << ' ' << accumulate;
        }
      }
    }
  }
}

Value random_variable(Trial& t, const TensorType& type) {
  return t.variable(type, t.random_normal(type.elements(), {0, 1}));
}

Value codes(Trial& t, const Shape& shape, int64_t lowest) {
  const TensorType type{DType::i8, shape};
  return t.variable(type, t.random_integers(type.elements(), lowest, 127));
}

Value scales(Trial& t, int64_t count) {
  return t.variable({DType::f32, {count}}, t.random_normal(count, {0.02, 0.004}));
}

TEST(CpuBlocks, Matmuls) {
  compare([](Trial& t) {
    const Value vectors = t.activation({int64_t{261} * kHeads, 19});
    return head_matmul(vectors, t.weight({int64_t{530} * kHeads, 19}), {kHeads});
  });
  compare([](Trial& t) {
    const Value y = t.activation({261, 530});
    return matmul(y, t.weight({530, 19}));
  });
}

TEST(CpuBlocks, LinearAttention) {
  for (const auto [length, neurons] : {std::array<int64_t, 2>{531, 10}, {2, 530}, {37, 530}}) {
    compare([=](Trial& t) {
      const Value keys = t.activation({length, kHeads * neurons}, {0.2, 0.5});
      const Value values = t.activation({length, 9});
      return linear_attention(keys, values, {kHeads, length}, {},
                              random_variable(t, {t.dtype(), {kHeads * neurons, 9}}));
    });
  }
}

TEST(CpuBlocks, RotationAndGate) {
  compare([](Trial& t) {
    const Value u = t.activation({2, kAll});
    const auto [keys, fired] = relu_rotate(u, t.integers({1999, 7}), {kHeads}, true);
    t.observe(fired);
    return keys + relu_gate(u, t.activation({2, kAll}), 0.25F);
  });
}

TEST(CpuBlocks, RecurrentStep) {
  for (const int64_t width : {21, 64}) {
    compare([=](Trial& t) {
      const Value keys = random_variable(t, {t.dtype(), {2, kAll}});
      const Value values = random_variable(t, {t.dtype(), {2, width}});
      t.observe(recurrent_step(keys, values, {random_variable(t, {full_precision(t.dtype()), {2 * kAll, width}})},
                               {kHeads, 32}));
      const RecurrentState packed{codes(t, {2 * kAll, width}, -127), scales(t, (2 * kAll * width + 31) / 32),
                                  random_variable(t, {t.dtype(), {22, kAll}}),
                                  random_variable(t, {t.dtype(), {22, width}}), t.integers({10, 1})};
      t.observe(recurrent_step(keys, values, packed, {kHeads, 32}));
      return Value{};
    });
  }
}

TEST(CpuBlocks, SparseMatmuls) {
  compare([](Trial& t) {
    constexpr int64_t kWidth = 96;
    const Value fired = random_variable(t, {t.dtype(), {1, kAll}});
    const Value floats = random_variable(t, {t.dtype(), {kAll, kWidth}});
    t.observe(neuron_dots(random_variable(t, {t.dtype(), {kHeads, kWidth}}), floats, kHeads, fired));
    t.observe(neuron_sum(fired, floats));
    const Codes x{codes(t, {kHeads, kWidth}, -127), scales(t, kHeads)};
    const Codes y = quantize(fired, {255, true});
    t.observe(y.codes);
    for (const int bits : {8, 2, 1}) {
      const Codes matrix{codes(t, {kAll, packed_row_bytes(kWidth, bits)}, -127), scales(t, 1)};
      t.observe(neuron_dots(x, matrix, {kHeads, bits}, t.dtype(), fired));
      t.observe(neuron_sum(y, matrix, {bits, 128}, t.dtype(), kWidth));
    }
    return Value{};
  });
}

}  // namespace
}  // namespace whelp::testing
