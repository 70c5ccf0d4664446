#include <fmt/format.h>

#include <array>
#include <cmath>

#include "backends/cases.h"
#include "backends/rope_inputs.h"

// The operations of graph/ops/stacked.h, alone and among the matmuls that a Llama has around them.

namespace whelp::testing {
namespace {

using Bands = std::vector<op::LoraUp::Band>;

/// It keeps the size of a sum of so many terms.
Trial::Spread for_terms(int64_t terms) { return {0, 1 / std::sqrt(static_cast<double>(terms))}; }

Value times_transposed(Value x, Value matrix) { return matmul(x, matrix, {.transpose_b = true}); }

Value up_from(Trial& t, Value low_rank, const Bands& bands, int64_t columns) {
  int64_t rows = 0;
  for (const op::LoraUp::Band& band : bands) rows += band.columns;
  const int64_t rank = low_rank.columns() / std::ssize(bands);
  return lora_up({bands, 0.75F}, low_rank, t.weight({rows, rank}, for_terms(rank)), columns);
}

/// Its nodes are in the order in which models/lora.cpp appends them.
Value adapted_linear(Trial& t, Value x, const Bands& bands, int64_t columns, int64_t rank) {
  const Value frozen =
      times_transposed(x, t.frozen_weight({t.dtype(), {columns, x.columns()}}, for_terms(x.columns())));
  const Value low_rank = times_transposed(x, t.weight({std::ssize(bands) * rank, x.columns()}, for_terms(x.columns())));
  return frozen + up_from(t, low_rank, bands, columns);
}

Case lora_mlp(int64_t tokens, int64_t width, int64_t hidden, int64_t rank, op::SwiGlu glu = {}) {
  return {fmt::format("lora_mlp_{}x{}x{}_rank_{}{}", tokens, width, hidden, rank, glu.gelu ? "_gelu" : ""),
          [=](Trial& t) {
            const Value x = t.activation({tokens, width});
            const Value gate_up = adapted_linear(t, x, {{0, hidden}, {hidden, hidden}}, 2 * hidden, rank);
            return adapted_linear(t, swiglu(gate_up, glu), {{0, width}}, width, rank);
          }};
}

Case trained_mlp(int64_t tokens, int64_t width, int64_t hidden, op::SwiGlu glu = {}) {
  return {fmt::format("{}_mlp_{}x{}x{}", glu.gelu ? "geglu" : "swiglu", tokens, width, hidden), [=](Trial& t) {
            const Value x = t.activation({tokens, width});
            const Value y = swiglu(times_transposed(x, t.weight({2 * hidden, width}, for_terms(width))), glu);
            return times_transposed(y, t.weight({width, hidden}, for_terms(hidden)));
          }};
}

}  // namespace

Cases swiglu_cases() {
  Cases cases;
  for (const auto [rows, columns] :
       {std::array<int64_t, 2>{1, 1}, {3, 7}, {37, 131}, {64, 384}, {1201, 72}, {5, 4104}}) {
    cases.push_back({fmt::format("swiglu_{}x{}", rows, columns),
                     [=](Trial& t) { return swiglu(t.computed({rows, 2 * columns}, {0, 2})); }});
    cases.push_back({fmt::format("geglu_{}x{}", rows, columns),
                     [=](Trial& t) { return swiglu(t.computed({rows, 2 * columns}, {0, 2}), {.gelu = true}); }});
  }
  cases.push_back({"swiglu_of_large_values", [](Trial& t) { return swiglu(t.activation({9, 80}, {0, 50})); }});
  cases.push_back(
      {"geglu_of_large_values", [](Trial& t) { return swiglu(t.activation({9, 80}, {0, 50}), {.gelu = true}); }});
  return cases;
}

Cases qk_rotary_cases() {
  Cases cases;
  for (const auto [tokens, heads, kv_heads, size, pairs] : {std::array<int, 5>{2, 1, 1, 4, 2},
                                                            {5, 4, 2, 6, 3},
                                                            {131, 6, 2, 64, 32},
                                                            {37, 3, 3, 96, 48},
                                                            {70, 16, 8, 128, 64},
                                                            {33, 2, 1, 256, 128},
                                                            {50, 5, 1, 80, 40},
                                                            {2100, 2, 1, 16, 8},
                                                            {9, 2, 1, 32, 5},
                                                            {21, 3, 1, 256, 32},
                                                            {6, 2, 1, 512, 256},
                                                            {4, 2, 2, 16, 0}}) {
    for (const std::string norm : {"no", "frozen", "trained"}) {
      cases.push_back(
          {fmt::format("qk_rotary_{}_{}+{}x{}_{}_pairs_{}_norm", tokens, heads, kv_heads, size, pairs, norm),
           [=](Trial& t) {
             const auto [rope, positions, lengths] = rope_inputs(t, tokens, size, pairs);
             const auto weight = [&] {
               if (norm == "trained") return t.f32_weight({size}, {1, 0.3});
               return norm == "frozen" ? t.frozen_weight({full_precision(t.dtype()), {size}}, {1, 0.3}) : Value{};
             };
             const Value qkv = t.computed({tokens, int64_t{heads + 2 * kv_heads} * size}, {0.5, 2});
             const Value query_weight = weight();
             const Value key_weight = weight();
             // Scaled, so that the gradient too may work in place.
             return qk_rotary({rope, heads, kv_heads, 0.01F}, qkv, positions, query_weight, key_weight, lengths) * 0.5F;
           }});
    }
  }
  return cases;
}

Cases lora_cases() {
  struct Sizes {
    int64_t tokens, rank, columns;
    Bands bands;
  };
  Cases cases;
  for (const Sizes& s : std::initializer_list<Sizes>{
           {3, 1, 5, {{0, 5}}},
           {37, 3, 50, {{1, 7}, {8, 13}, {30, 19}}},
           {130, 4, 192, {{0, 128}, {128, 64}}},
           {300, 8, 256, {{0, 128}, {128, 64}, {192, 64}}},
           {257, 16, 1024, {{0, 512}, {512, 256}, {768, 256}}},
           {1, 16, 128, {{0, 128}}},
           {1100, 16, 200, {{0, 200}}},
           {75, 16, 512, {{0, 256}, {384, 128}}},
           {75, 16, 320, {{128, 96}}},
           {64, 16, 131, {{0, 66}, {66, 65}}},
           {200, 32, 576, {{0, 288}, {288, 288}}},
           {141, 64, 384, {{0, 256}, {256, 64}, {320, 64}}},
       }) {
    const auto add = [&](const char* name, const std::function<Value(Trial&)>& build) {
      cases.push_back(
          {fmt::format("{}_{}x{}_rank_{}_in_{}_bands", name, s.tokens, s.columns, s.rank, s.bands.size()), build});
    };
    const auto term = [s](Trial& t) {
      return up_from(t, t.activation({s.tokens, std::ssize(s.bands) * s.rank}), s.bands, s.columns);
    };
    add("lora_up", term);
    add("lora_up_added", [=](Trial& t) {
      const Value sum = t.computed({s.tokens, s.columns});
      return sum + term(t);
    });
    add("lora_linear", [s](Trial& t) {
      return adapted_linear(t,
                            t.activation({s.tokens, s.rank < 8       ? 21
                                                    : s.tokens > 200 ? 72
                                                                     : 320}),
                            s.bands, s.columns, s.rank);
    });
  }
  return cases;
}

Cases stacked_mlp_cases() {
  return {lora_mlp(1, 16, 32, 8),
          lora_mlp(37, 24, 96, 16),
          lora_mlp(128, 64, 256, 16),
          lora_mlp(301, 40, 352, 16),
          lora_mlp(203, 32, 1056, 8),
          lora_mlp(1100, 16, 64, 16),
          lora_mlp(50, 24, 72, 32),
          trained_mlp(1, 8, 64),
          trained_mlp(37, 72, 192),
          trained_mlp(256, 64, 128),
          trained_mlp(301, 136, 320),
          trained_mlp(19, 21, 35),
          lora_mlp(301, 40, 352, 16, {.gelu = true}),
          lora_mlp(37, 24, 96, 8, {.gelu = true}),
          trained_mlp(37, 72, 192, {.gelu = true})};
}

Cases large_stacked_cases() { return {lora_mlp(4203, 1024, 1600, 16), trained_mlp(4203, 1024, 1600)}; }

}  // namespace whelp::testing
