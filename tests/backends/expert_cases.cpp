#include <fmt/format.h>

#include <array>
#include <cmath>

#include "backends/cases.h"
#include "core/arithmetic.h"
#include "graph/expert_functions.h"

// The logits are given and not computed, since another rounding would choose other experts.

namespace whelp::testing {
namespace {

using op::TokenSide;

enum class Load : uint8_t {
  even,
  uneven,  // the first and the last expert get no token, and the second nearly all
  same,    // all tokens choose the same experts
};

struct Mixture {
  int64_t tokens, experts;
  int top_k;
  Load load = Load::even;

  [[nodiscard]] std::string name() const {
    return fmt::format("{}_tokens_{}_of_{}{}", tokens, top_k, experts,
                       std::array{"", "_uneven", "_same"}[static_cast<int>(load)]);
  }

  /// No gradient reaches its logits.
  [[nodiscard]] Routing fixed_routing(Trial& t) const {
    std::vector<double> logits = t.random_normal(tokens * experts, {0, load == Load::same ? 0.0 : 1.0});
    for (int64_t token = 0; token < tokens && load == Load::uneven; ++token) {
      logits[token * experts] = logits[(token + 1) * experts - 1] = -16;
      if (token % 16 != 0) logits[token * experts + 1] = 4;
    }
    return route(t.input({t.dtype(), {tokens, experts}}, logits), {top_k, true});
  }
};

Trial::Spread for_terms(int64_t terms) { return {0, 1 / std::sqrt(static_cast<double>(terms))}; }

void observe_choices(Trial& t, const Routing& routing) {
  for (const Value value : {routing.picks, routing.chosen, routing.offsets, routing.choices, routing.slots}) {
    if (value) t.observe(value);
  }
}

/// Ties, zeros of both signs, infinities and NaN. Most weights are then NaN, but the choices are still defined.
Case odd_logits_case() {
  return {"route_odd_logits", [](Trial& t) {
            constexpr int64_t kExperts = 70;
            constexpr std::array kOdd{double{NAN}, -double{NAN}, -HUGE_VAL, -0.0, 0.0, -1.0, 1.0, HUGE_VAL};
            std::vector<double> logits;
            for (int64_t last = 0; last < std::ssize(kOdd); ++last) {
              logits.insert(logits.end(), kExperts, kOdd[last]);
              for (const double pick : t.random_integers(2 * kExperts, 0, last)) {
                logits.push_back(kOdd[static_cast<size_t>(pick)]);
              }
            }
            observe_choices(t, route(t.input({t.dtype(), {3 * std::ssize(kOdd), kExperts}}, logits), {9, true}, true));
            return Value{};
          }};
}

Case matmul_case(const Mixture& mixture, int64_t n, int64_t k, op::ExpertMatmul matmul) {
  const char* side = std::array{"", "_from_tokens", "_to_tokens"}[static_cast<int>(matmul.tokens)];
  return {fmt::format("expert_matmul_{}_{}x{}{}{}", mixture.name(), n, k, side, matmul.transposed ? "_transposed" : ""),
          [=](Trial& t) {
            const Routing routing = mixture.fixed_routing(t);
            const Value x = t.activation({mixture.tokens * (matmul.tokens == TokenSide::input ? 1 : mixture.top_k), k});
            const Shape shape = matmul.transposed ? Shape{mixture.experts * k, n} : Shape{mixture.experts * n, k};
            return expert_matmul(routing, x, t.weight(shape, for_terms(k)), matmul);
          }};
}

/// How a layer keeps its matrices.
struct Matrices {
  enum Kind : uint8_t { trained, frozen, codes } kind;
  /// Of LoRA, or 0.
  int64_t rank = 0;
};

Value base_product(Trial& t, const Routing& routing, Value x, int64_t rows, TokenSide side, Matrices::Kind kind) {
  const int64_t k = x.columns();
  if (kind == Matrices::trained) return expert_matmul(routing, x, t.weight({rows, k}, for_terms(k)), {side});
  if (kind == Matrices::frozen) {
    return expert_matmul(routing, x, t.frozen_weight({t.dtype(), {rows, k}}, for_terms(k)), {side});
  }
  const int64_t length = round_up(k, 4);
  std::vector<double> codes = t.random_integers(rows * length, -127, 127);
  for (int64_t i = 0; i < rows * length; ++i) codes[i] *= i % length < k ? 1 : 0;
  const double scale = for_terms(k).deviation / 64;
  const Value scales = t.variable({DType::f32, {rows}}, t.random_normal(rows, {scale, scale / 8}));
  return expert_matmul(routing, x, t.variable({DType::i8, {rows, length}}, codes), {side}, scales);
}

/// Its nodes are in the order in which a model appends them.
Value linear(Trial& t, const Routing& routing, Value x, int64_t n, TokenSide side, Matrices matrices) {
  const int64_t experts = routing.probabilities.columns();
  if (matrices.rank == 0) return base_product(t, routing, x, experts * n, side, matrices.kind);
  const Value a = t.weight({experts * matrices.rank, x.columns()}, for_terms(x.columns()));
  const Value b = t.weight({experts * n, matrices.rank}, for_terms(matrices.rank));
  const bool from_tokens = side == TokenSide::input;
  const Value low_rank = expert_matmul(routing, x, a, {from_tokens ? side : TokenSide::none, false, 0.75F});
  const Value base = base_product(t, routing, x, experts * n, side, matrices.kind);
  return base + expert_matmul(routing, low_rank, b, {from_tokens ? TokenSide::none : side});
}

/// One without gradients has none of a training step's readers, and is added to the residual stream.
Case layer_case(const Mixture& mixture, int64_t width, int64_t hidden, Matrices matrices) {
  const char* kind = std::array{"trained", "frozen", "codes"}[matrices.kind];
  return {fmt::format("experts_{}_{}x{}_{}_rank_{}", mixture.name(), width, hidden, kind, matrices.rank),
          [=](Trial& t) {
            const bool trains = matrices.kind == Matrices::trained || matrices.rank > 0;
            const Value residual = trains ? Value{} : t.computed({mixture.tokens, width}, {0, 0.1});
            const Routing routing = trains && mixture.load == Load::even
                                        ? route(t.activation({mixture.tokens, mixture.experts}), {mixture.top_k, true})
                                        : mixture.fixed_routing(t);
            const Value x = t.activation({mixture.tokens, width});
            const Value gate_up = linear(t, routing, x, 2 * hidden, TokenSide::input, matrices);
            const Value y = linear(t, routing, expert_swiglu(routing, gate_up), width, TokenSide::output, matrices);
            if (!trains) t.observe(residual + y);
            return trains ? y : Value{};
          }};
}

}  // namespace

Cases route_cases() {
  Cases cases{odd_logits_case()};
  for (const Mixture& mixture : std::initializer_list<Mixture>{
           {1, 2, 2}, {3, 7, 3}, {301, 128, 8}, {37, op::Route::kMostExperts, op::Route::kMostChosen}, {2100, 33, 2}}) {
    for (const bool normalizes : {false, true}) {
      cases.push_back({fmt::format("route_{}{}", mixture.name(), normalizes ? "_normalized" : ""), [=](Trial& t) {
                         const Value logits = t.activation({mixture.tokens, mixture.experts}, {3, 2});
                         const Routing routing = route(logits, {mixture.top_k, normalizes}, normalizes);
                         observe_choices(t, routing);
                         return concat(std::array{routing.weights, routing.probabilities});
                       }});
    }
  }
  cases.push_back({"route_weights", [](Trial& t) { return route(t.activation({19, 9}, {-150, 2}), {1}).weights; }});
  cases.push_back({"route_probabilities",
                   [](Trial& t) { return route(t.f32_weight({19, 9}, {150, 2}), {2, true}).probabilities; }});
  return cases;
}

Cases expert_matmul_cases() {
  Cases cases;
  for (const TokenSide side : {TokenSide::none, TokenSide::input, TokenSide::output}) {
    cases.push_back(matmul_case({1, 1, 1}, 1, 1, {side}));
    cases.push_back(matmul_case({3, 9, 2}, 37, 131, {side, false, 0.75F}));
    cases.push_back(matmul_case({75, 7, 3, Load::uneven}, 21, 35, {side, false, 2}));
    cases.push_back(matmul_case({75, 7, 3}, 35, 21, {side, true, 2}));
    cases.push_back(matmul_case({261, 5, 2, Load::uneven}, 72, 64, {side}));
    cases.push_back(matmul_case({300, 4, 1, Load::same}, 16, 136, {side}));
  }
  for (const bool transposed : {false, true}) {
    cases.push_back(matmul_case({19, 3, 2}, 1060, 20, {TokenSide::output, transposed}));
  }
  return cases;
}

Cases expert_layer_cases() {
  return {layer_case({37, 6, 2}, 21, 13, {Matrices::trained}),
          layer_case({150, 5, 2, Load::uneven}, 64, 64, {Matrices::trained}),
          layer_case({37, 6, 3}, 21, 13, {Matrices::frozen, 3}),
          layer_case({45, 16, 4}, 72, 40, {Matrices::frozen, 8}),
          layer_case({131, 4, 2, Load::same}, 128, 80, {Matrices::frozen, 16}),
          layer_case({1, 16, 4}, 264, 72, {Matrices::frozen}),
          layer_case({1, 16, 4}, 272, 48, {Matrices::codes}),
          layer_case({16, 5, 2, Load::uneven}, 21, 13, {Matrices::codes}),
          layer_case({70, 5, 2, Load::uneven}, 21, 13, {Matrices::codes}),
          layer_case({70, 9, 2}, 64, 64, {Matrices::frozen}),
          layer_case({70, 9, 2}, 64, 64, {Matrices::codes})};
}

Cases large_expert_cases() {
  return {layer_case({2101, 32, 4}, 512, 384, {Matrices::trained}),
          layer_case({2101, 32, 4}, 512, 384, {Matrices::frozen, 16}),
          layer_case({2101, 32, 4, Load::uneven}, 512, 384, {Matrices::frozen, 16})};
}

Cases cut_expert_cases() {
  return {layer_case({201, 7, 3}, 88, 44, {Matrices::trained}),
          layer_case({201, 7, 3, Load::uneven}, 87, 21, {Matrices::frozen, 3}),
          layer_case({201, 13, 3}, 88, 44, {Matrices::codes}), layer_case({16, 13, 5}, 88, 44, {Matrices::codes}),
          layer_case({201, 89, 2}, 8, 4, {Matrices::trained})};
}

}  // namespace whelp::testing
