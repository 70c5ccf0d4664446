#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cases.h"

namespace whelp::testing {
namespace {

/// Documents of these lengths, again and again, whatever the sequences. A negative length is so much padding. Without
/// any, there are no positions.
Value documents(Trial& t, const std::vector<int>& lengths, int64_t tokens) {
  if (lengths.empty()) return {};
  std::vector<double> positions;
  for (size_t index = 0; std::ssize(positions) < tokens; ++index) {
    const int length = lengths[index % lengths.size()];
    for (int i = 0; i < std::abs(length); ++i) positions.push_back(length < 0 ? -1 : i);
  }
  positions.resize(tokens);
  return t.integers(positions);
}

struct Decoding {
  static constexpr int64_t kSequences = 7;

  /// Sequences that are fresh in a slot full of NaN, far along, moving to another slot, padded after one token, padded
  /// after most, all padding, and without a slot.
  Decoding(Trial& t, int64_t length, DType dtype, int64_t width) {
    constexpr int64_t kSlots = 8;
    const std::array<int64_t, kSequences> starts{0, 141, 5, 9, 0, 0, 30};
    const std::array<int64_t, kSequences> tokens{length, length, length, 1, length - length / 4, 0, length};
    std::vector<double> all;
    for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
      for (int64_t i = 0; i < length; ++i)
        all.push_back(static_cast<double>(i < tokens[sequence] ? starts[sequence] + i : -1));
    }
    positions = t.integers(all);
    std::vector<double> states = t.random_normal(kSlots * width, {0, 0.5});
    std::fill_n(states.begin(), width, NAN);
    cache.slots = t.input({DType::i32, {kSequences, 2}}, {0, 0, 7, 7, 2, 4, 1, 1, 3, 6, 5, 5, kSlots, kSlots});
    cache.pool = t.variable({dtype, {kSlots, width}}, states);
  }

  Value positions;
  StateSlots cache;
};

struct DeltaSizes {
  const char* name;
  int sequences;
  op::DeltaRule rule;
  std::vector<int> documents;
  double log_decay = -0.05;
  /// A large mean makes all keys nearly the same, which is the hardest for the chunked form.
  Trial::Spread qkv = {0, 1};
  /// With such keys and hardly any decay, the decay's gradient is what is left of sums that cancel. Tensor cores in 16
  /// bits leave up to 3% of noise in it, so it is compared only in wider types.
  bool decay_cancels = false;
};

std::string name_of(const op::DeltaRule& rule) {
  return fmt::format("{}_{}to{}_{}x{}", rule.length, rule.key_heads, rule.value_heads, rule.key_size, rule.value_size);
}

Value new_delta_rule(Trial& t, const DeltaSizes& s, Value positions, const StateSlots& cache = {}) {
  const int64_t tokens = s.sequences * s.rule.length;
  const Shape per_head{tokens, s.rule.value_heads};
  const Value qkv = t.activation({tokens, s.rule.qkv_width()}, s.qkv);
  const Trial::Spread decays{s.log_decay, -s.log_decay / 5};
  const bool learns_decay = !s.decay_cancels || size_of(t.rounding()) > 2;
  const Value log_decay =
      learns_decay ? t.f32_weight(per_head, decays) : t.frozen_weight({full_precision(t.dtype()), per_head}, decays);
  const Value beta = t.f32_weight(per_head, {0.6, 0.1});
  return delta_rule(s.rule, qkv, log_decay, beta, positions, cache);
}

Cases delta_cases(std::initializer_list<DeltaSizes> sizes) {
  Cases cases;
  for (const DeltaSizes& s : sizes) {
    cases.push_back({fmt::format("delta_rule_{}_{}x{}", s.name, s.sequences, name_of(s.rule)), [s](Trial& t) {
                       return new_delta_rule(t, s, documents(t, s.documents, s.sequences * s.rule.length));
                     }});
  }
  return cases;
}

Case cached_delta_case(const op::DeltaRule& rule) {
  return {"cached_delta_rule_" + name_of(rule), [=](Trial& t) {
            const Decoding decoding(t, rule.length, full_precision(t.dtype()), rule.state_width());
            t.observe(new_delta_rule(t, {"", Decoding::kSequences, rule}, decoding.positions, decoding.cache));
            return Value{};
          }};
}

}  // namespace

Cases convolution_cases() {
  struct Sizes {
    int64_t sequences, channels;
    op::Convolution convolution;
    bool has_bias;
    std::vector<int> documents;
    bool is_frozen = false;
  };
  const std::vector packed{1, 3, 70, -2, 2};
  Cases cases;
  for (const Sizes& s : std::initializer_list<Sizes>{{1, 5, {4, 1, true}, true, {}},
                                                     {3, 7, {3, 2, false}, true, {}},
                                                     {2, 131, {2, 67, true}, false, packed},
                                                     {2, 72, {3, 150, false}, true, packed},
                                                     {2, 1040, {4, 116, true}, false, packed},
                                                     {3, 24, {4, 37, true}, false, packed, true}}) {
    const auto& [taps, length, silu] = s.convolution;
    const auto name = fmt::format("convolution_{}x{}x{}_{}", s.sequences, length, s.channels, taps);
    const auto convolve = [s](Trial& t, int64_t sequences, Value positions, const StateSlots& cache) {
      const Shape weights{s.channels, 1, s.convolution.taps};
      const Value x = t.activation({sequences * s.convolution.length, s.channels});
      const Value weight =
          s.is_frozen ? t.frozen_weight({full_precision(t.dtype()), weights}, {0, 1}) : t.f32_weight(weights);
      return convolution(s.convolution, x, weight, s.has_bias ? t.f32_weight({s.channels}) : Value{}, positions, cache);
    };
    cases.push_back({name, [=](Trial& t) {
                       return convolve(t, s.sequences, documents(t, s.documents, s.sequences * s.convolution.length),
                                       {});
                     }});
    if (s.channels > 1000) continue;
    cases.push_back({"cached_" + name, [=](Trial& t) {
                       const Decoding decoding(t, s.convolution.length, t.dtype(),
                                               (s.convolution.taps - 1) * s.channels);
                       t.observe(convolve(t, Decoding::kSequences, decoding.positions, decoding.cache));
                       return Value{};
                     }});
  }
  return cases;
}

Cases delta_rule_cases() {
  const std::vector packed{1, 3, 70, -2, 52, 9};
  return delta_cases({{"plain", 3, {1, 1, 5, 7, 2}, {}},
                      {"packed", 2, {2, 6, 7, 5, 67}, packed},
                      {"packed", 2, {1, 2, 24, 40, 150}, packed},
                      {"strong_decay", 1, {2, 2, 8, 8, 131}, packed, -9},
                      {"repeated_keys", 1, {2, 2, 8, 8, 131}, {}, -0.1, {1, 0.4}},
                      {"lasting_repeated_keys", 1, {2, 2, 8, 8, 131}, {}, -0.002, {1, 0.4}, true}});
}

Cases cached_delta_rule_cases() {
  return {cached_delta_case({2, 6, 7, 5, 1}), cached_delta_case({1, 1, 5, 7, 3}), cached_delta_case({1, 2, 24, 40, 1}),
          cached_delta_case({1, 2, 24, 40, 90})};
}

Cases large_delta_rule_cases() {
  Cases cases = delta_cases(
      {{"packed", 2, {1, 2, 128, 128, 150}, {64, 1, 3, 70, 140}}, {"plain", 1, {2, 2, 128, 128, 256}, {}, -0.01}});
  for (const int length : {1, 70}) cases.push_back(cached_delta_case({1, 2, 128, 128, length}));
  return cases;
}

Cases gated_norm_cases() {
  Cases cases;
  for (const auto [tokens, heads, size] : {std::array<int64_t, 3>{1, 1, 8}, {37, 3, 40}, {131, 4, 128}}) {
    cases.push_back({fmt::format("gated_norm_{}x{}x{}", tokens, heads, size), [=](Trial& t) {
                       const Value x = t.activation({tokens, heads * size}, {0.5, 2});
                       const Value gate = t.activation({tokens, heads * size}, {0, 2});
                       const Value weight = size == 8 ? t.frozen_weight({full_precision(t.dtype()), {size}}, {1, 0.3})
                                                      : t.f32_weight({size}, {1, 0.3});
                       return gelu(gated_norm(x, gate, weight, 0.01F));
                     }});
  }
  return cases;
}

}  // namespace whelp::testing
