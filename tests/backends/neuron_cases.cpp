#include <fmt/format.h>

#include <array>

#include "backends/cases.h"
#include "graph/neuron_functions.h"

namespace whelp::testing {
namespace {

struct Sizes {
  int64_t sequences, length;
  int heads;
  int64_t neurons, width;

  [[nodiscard]] int64_t tokens() const { return sequences * length; }
  [[nodiscard]] Shape neuron_tensor() const { return {tokens(), heads * neurons}; }
  [[nodiscard]] Shape head_vectors() const { return {tokens() * heads, width}; }
  [[nodiscard]] Shape matrix() const { return {heads * neurons, width}; }
  [[nodiscard]] Shape state() const { return {sequences * heads * neurons, width}; }
};

constexpr std::array<Sizes, 5> kSizes{
    {{2, 1, 1, 2, 3}, {2, 5, 3, 14, 7}, {1, 131, 2, 70, 36}, {2, 64, 2, 136, 64}, {1, 256, 2, 256, 128}}};

/// The type of keys and scores.
DType ranged(const Trial& t) { return t.dtype() == DType::f16 ? DType::f32 : t.dtype(); }

/// Near 0, where a ReLU has no slope to measure, there are none.
Value off_the_kink(Trial& t, const Shape& shape) {
  const Value x = t.activation(shape);
  for (double& value : t.data(t.sources().back())) value = std::abs(value) < 0x1p-8 ? 0.5 : value;
  return x;
}

/// Two thirds are 0.
Value sparse_input(Trial& t, const TensorType& type) {
  std::vector<double> values = t.random_normal(type.elements(), {0, 1});
  for (double& value : values) value = std::abs(value) < 1 ? 0 : value;
  return t.input(type, values);
}

Value random_variable(Trial& t, const TensorType& type) {
  return t.variable(type, t.random_normal(type.elements(), {0, 1}));
}

Value rotation(Trial& t, const Sizes& s) {
  std::vector<double> positions = t.random_integers(s.tokens(), 0, 300);
  positions.front() = 2'000'000'011;
  if (s.tokens() > 2) positions.back() = -1;
  const auto [keys, fired] = relu_rotate(off_the_kink(t, s.neuron_tensor()), t.integers(positions), {s.heads}, true);
  t.observe(fired);
  return keys;
}

Value attention(Trial& t, const Sizes& s, bool packed, bool with_state) {
  const Value keys = cast(t.activation(s.neuron_tensor(), {0.2, 0.5}), ranged(t));
  const Value values = cast(t.activation({s.tokens(), s.width}), ranged(t));
  std::vector<double> positions(s.tokens());
  for (int64_t i = 0; i < s.tokens(); ++i) positions[i] = static_cast<double>((i + 3) % 37);
  const TensorType state{ranged(t), s.state()};
  return linear_attention(keys, values, {s.heads, s.length}, packed ? t.integers(positions) : Value{},
                          with_state ? t.input(state, t.random_normal(state.elements(), {0, 2})) : Value{});
}

/// The first sequence starts anew, and any other goes on.
Value state_update(Trial& t, const Sizes& s) {
  const Value keys = sparse_input(t, {ranged(t), s.neuron_tensor()});
  const Value values = sparse_input(t, {ranged(t), {s.tokens(), s.width}});
  const Value state = random_variable(t, {full_precision(t.dtype()), s.state()});
  std::vector<double> positions(s.tokens());
  for (int64_t i = 0; i < s.tokens(); ++i) positions[i] = static_cast<double>(i + (s.sequences == 1 ? 9 : 0));
  const Value before = forget_state(state, t.integers(positions), s.length);
  state.graph().store(state, before + key_value_sums(keys, values, {s.heads, s.length}));
  return {};
}

Value step(Trial& t, Sizes s, bool packed) {
  constexpr int64_t kWindow = 5;
  constexpr int64_t kBlock = 32;
  s.length = 1;
  const Value keys = sparse_input(t, {ranged(t), s.neuron_tensor()});
  const Value values = t.input({ranged(t), {s.sequences, s.width}}, t.random_normal(s.sequences * s.width, {0, 1}));
  RecurrentState state;
  if (packed) {
    const int64_t elements = s.state()[0] * s.width;
    const int64_t blocks = (elements + kBlock - 1) / kBlock;
    state.state = t.variable({DType::i8, s.state()}, t.random_integers(elements, -127, 127));
    state.scales = t.variable({DType::f32, {blocks}}, t.random_normal(blocks, {0.02, 0.004}));
    state.recent_keys = random_variable(t, {ranged(t), {s.sequences * kWindow, s.heads * s.neurons}});
    state.recent_values = random_variable(t, {ranged(t), {s.sequences * kWindow, s.width}});
    state.recent_count = t.integers(s.sequences == 1 ? std::vector<double>{3} : std::vector<double>{0, kWindow - 1});
  } else {
    state.state = random_variable(t, {full_precision(t.dtype()), s.state()});
  }
  t.observe(recurrent_step(keys, values, state, {s.heads, kBlock}));
  return {};
}

Value sparse_matmuls(Trial& t, Sizes s) {
  s.length = 1;
  const Value matrix = random_variable(t, {t.dtype(), s.matrix()});
  const auto random = [&](const Shape& shape) { return random_variable(t, {t.dtype(), shape}); };
  t.observe(neuron_dots(random({s.tokens(), s.width}), matrix, s.heads));
  const Value where = random(s.neuron_tensor());
  t.observe(neuron_dots(random(s.head_vectors()), matrix, s.heads, where));
  t.observe(neuron_sum(sparse_input(t, {t.dtype(), s.neuron_tensor()}), matrix));
  return {};
}

}  // namespace

Cases neuron_cases() {
  Cases cases;
  for (const Sizes& s : kSizes) {
    const auto add = [&](const char* name, const std::function<Value(Trial&)>& build) {
      cases.push_back(
          {fmt::format("{}_{}x{}_{}x{}x{}", name, s.sequences, s.length, s.heads, s.neurons, s.width), build});
    };
    add("cast", [=](Trial& t) {
      // A cast to the same type is no operation, and the sum keeps the gradient from being the seed itself.
      const Value x = t.activation(s.neuron_tensor());
      t.observe(cast(x + x, DType::f32));
      return cast(x + x, full_precision(t.dtype()));
    });
    add("head_matmul", [=](Trial& t) {
      const Value vectors = t.activation(s.head_vectors());
      return head_matmul(vectors, t.weight(s.matrix()), {s.heads});
    });
    add("relu_rotate", [=](Trial& t) { return rotation(t, s); });
    for (const float probability : {0.0F, 0.25F}) {
      add(probability > 0 ? "relu_gate_dropout" : "relu_gate", [=](Trial& t) {
        const Value u = off_the_kink(t, s.neuron_tensor());
        return relu_gate(u, off_the_kink(t, s.neuron_tensor()), probability);
      });
    }
    add("linear_attention", [=](Trial& t) { return attention(t, s, false, false); });
    add("linear_attention_packed", [=](Trial& t) { return attention(t, s, true, false); });
    add("linear_attention_state", [=](Trial& t) { return attention(t, s, false, true); });
    add("state_update", [=](Trial& t) { return state_update(t, s); });
    add("recurrent_step", [=](Trial& t) { return step(t, s, false); });
    add("recurrent_step_packed", [=](Trial& t) { return step(t, s, true); });
    add("sparse_matmuls", [=](Trial& t) { return sparse_matmuls(t, s); });
  }
  // Long enough for a device to leave out scores that nothing sees.
  cases.push_back({"linear_attention_long", [](Trial& t) { return attention(t, {2, 521, 2, 6, 5}, false, false); }});
  return cases;
}

}  // namespace whelp::testing
