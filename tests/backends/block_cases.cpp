#include <fmt/format.h>

#include <cmath>

#include "backends/cases.h"
#include "graph/expert_functions.h"

namespace whelp::testing {
namespace {

using op::TokenSide;

/// An odd number of blocks, so that rows start at every alignment.
int64_t odd_length(DType type) { return block_of(type) * (block_of(type) == 32 ? 11 : 3); }

Value matrix_of(Trial& t, DType type, int64_t rows, int64_t columns) {
  return t.blocks({type, {rows, columns}}, 1 / std::sqrt(static_cast<double>(columns)));
}

Value vector_of(Trial& t, DType dtype, int64_t size, double mean) {
  return t.frozen_weight({dtype, {size}}, {mean, 0.3});
}

/// Int8 codes, with the largest in every 16, times a power of two that changes with the row and every 256 columns.
Value unspoilt_by_rounding(Trial& t, int64_t rows, int64_t columns) {
  std::vector<double> values = t.random_integers(rows * columns, -127, 127);
  for (int64_t i = 0; i < rows * columns; ++i) {
    if (i % 16 == i / 16 % 16) values[i] = std::copysign(127, values[i]);
    values[i] = std::ldexp(values[i], -5 - static_cast<int>((i / columns + i % columns / 256) % 3));
  }
  return t.input({t.dtype(), {rows, columns}}, values);
}

Case lookup_case(DType type, int64_t rows, int64_t columns) {
  return {fmt::format("blocks_{}_{}x{}", type, rows, columns), [=](Trial& t) {
            const Value table = matrix_of(t, type, rows, columns);
            t.observe(dequantize_blocks({table}, t.dtype()));
            std::vector<double> ids = t.random_integers(rows, -2, rows + 1);
            ids.insert(ids.end(), {0, static_cast<double>(rows - 1), -1, static_cast<double>(rows)});
            t.observe(embedding(table, t.integers(ids), t.dtype()));
            return Value{};
          }};
}

Case stack_case(int64_t rows, int64_t columns) {
  return {"blocks_stacked", [=](Trial& t) {
            t.observe(dequantize_blocks(
                {matrix_of(t, DType::q4_k, rows, columns), matrix_of(t, DType::q6_k, 3, columns),
                 t.frozen_weight({t.dtype(), {5, columns}}, {0, 0.05}), matrix_of(t, DType::q5_0, rows + 2, columns)},
                t.dtype()));
            return Value{};
          }};
}

Case matmul_case(DType type, int64_t m, int64_t n, int64_t k, bool is_head) {
  return {fmt::format("quantized_matmul_{}_{}x{}x{}", type, m, n, k), [=](Trial& t) {
            const Value x = t.activation({m, k});
            const Value matrix = matrix_of(t, type, n, k);
            if (is_head) t.observe(quantized_matmul(x, matrix, {}, {}, true));
            return quantized_matmul(x, matrix, {}, is_head ? Value{} : t.weight({n}));
          }};
}

/// A step or a prefill, as the number of rows says. A result needs several sums: one alone may cancel, and leave only
/// the rounding of its weights.
Case decoding_case(DType type, const std::vector<int64_t>& row_counts, int64_t n, int64_t k) {
  return {fmt::format("decoding_{}_{}x{}", type, n, k), [=](Trial& t) {
            const Value matrix = matrix_of(t, type, n, k);
            for (const int64_t rows : row_counts) {
              const Value x = unspoilt_by_rounding(t, rows, k);
              const bool upcast = rows % 2 == 0;
              const Value bias = upcast ? Value{} : vector_of(t, t.dtype(), n, 0);
              t.observe(rows <= op::Gemv::kMostRows ? gemv(x, matrix, {.bias = bias, .upcast = upcast})
                                                    : quantized_matmul(x, matrix, {.may_round = true}, bias, upcast));
            }
            return Value{};
          }};
}

Case experts_case(DType type, int64_t tokens, int64_t n, int64_t k, bool may_round) {
  return {fmt::format("expert_blocks_{}_{}_tokens{}", type, tokens, may_round ? "_may_round" : ""), [=](Trial& t) {
            constexpr int64_t kExperts = 5;
            constexpr int kChosen = 2;
            const Value logits = t.input({t.dtype(), {tokens, kExperts}}, t.random_normal(tokens * kExperts, {0, 1}));
            const Routing routing = route(logits, {kChosen, true});
            const Value matrices = matrix_of(t, type, kExperts * n, k);
            for (const TokenSide side : {TokenSide::input, TokenSide::output}) {
              const int64_t rows = tokens * (side == TokenSide::input ? 1 : kChosen);
              const Value x =
                  may_round ? unspoilt_by_rounding(t, rows, k) : t.frozen_weight({t.dtype(), {rows, k}}, {});
              t.observe(expert_matmul(routing, x, matrices, {.tokens = side, .may_round = may_round}));
            }
            return Value{};
          }};
}

/// Every way in which FusedGemv begins and ends.
Case mlp_case(DType type, int64_t rows) {
  return {fmt::format("gemv_mlp_{}_{}", type, rows), [=](Trial& t) {
            constexpr int64_t kWidth = 256;
            constexpr int64_t kHidden = 512;
            const Value x = t.computed({rows, kWidth}, {0.2, 1});
            const Value gain = vector_of(t, full_precision(t.dtype()), kWidth, 1);
            const Value normalized = rms_norm(x, gain);
            const Value gate = gemv(normalized, matrix_of(t, type, kHidden, kWidth));
            const Value up = gemv(normalized, matrix_of(t, type, kHidden, kWidth));
            t.observe(x + gemv(silu_gate(gate, up), matrix_of(t, type, kWidth, kHidden)));
            const Value centered = layer_norm(x, gain, vector_of(t, gain.dtype(), kWidth, 0));
            t.observe(gelu(gemv(centered, matrix_of(t, type, 36, kWidth), {.bias = vector_of(t, t.dtype(), 36, 0)})));
            return Value{};
          }};
}

/// With LoRA, in the order in which a model appends its nodes.
Case expert_layer_case(DType type, int64_t tokens) {
  return {fmt::format("expert_layer_{}_{}", type, tokens), [=](Trial& t) {
            constexpr int64_t kExperts = 3;
            constexpr int64_t kWidth = 256;
            constexpr int64_t kRank = 8;
            const Value logits = t.input({t.dtype(), {tokens, kExperts}}, t.random_normal(tokens * kExperts, {0, 1}));
            const Routing routing = route(logits, {2, true});
            const Value x = t.computed({tokens, kWidth});
            const op::ExpertMatmul up{.tokens = TokenSide::input, .may_round = true};
            const op::ExpertMatmul down{.tokens = TokenSide::output, .may_round = true};
            const Value a = t.frozen_weight({t.dtype(), {kExperts * kRank, kWidth}}, {0, 0.05});
            const Value b = t.frozen_weight({t.dtype(), {kExperts * 2 * kWidth, kRank}}, {0, 0.3});
            const Value low_rank = expert_matmul(routing, x, a, {.tokens = TokenSide::input, .factor = 0.75F});
            const Value base = expert_matmul(routing, x, matrix_of(t, type, kExperts * 2 * kWidth, kWidth), up);
            const Value hidden = expert_swiglu(routing, base + expert_matmul(routing, low_rank, b, {}));
            t.observe(x + expert_matmul(routing, hidden, matrix_of(t, type, kExperts * kWidth, kWidth), down));
            return Value{};
          }};
}

}  // namespace

Cases block_cases() {
  Cases cases{stack_case(7, 768)};
  for (const DType type : kBlockTypes) cases.push_back(lookup_case(type, 37, odd_length(type)));
  return cases;
}

Cases block_matmul_cases(std::span<const DType> types) {
  Cases cases;
  for (const DType type : types) {
    const int64_t k = odd_length(type);
    const int64_t block = block_of(type);
    cases.insert(cases.end(),
                 {matmul_case(type, 19, 37, k, false), matmul_case(type, 4, 72, block, true),
                  decoding_case(type, {1, 2, 3, 9, 16, 35}, 17, k), decoding_case(type, {7, 15}, 1, 3 * block),
                  decoding_case(type, {1, 4, 18}, 100, 9 * block), decoding_case(type, {150}, 68, block),
                  experts_case(type, 1, 12, k, true), experts_case(type, 2, 16, block, false),
                  experts_case(type, 21, 16, k, true), experts_case(type, 21, 12, block, false)});
  }
  return cases;
}

Cases fused_block_cases(std::span<const DType> types) {
  Cases cases{expert_layer_case(types[0], 1), expert_layer_case(types[0], 19)};
  for (const DType type : types) cases.insert(cases.end(), {mlp_case(type, 1), mlp_case(type, 9)});
  return cases;
}

Cases large_block_cases() { return {matmul_case(DType::q6_k, 2, 16500, 4096, false)}; }

Cases cut_block_cases() {
  return {lookup_case(DType::q5_1, 650, 64),
          matmul_case(DType::q8_0, 12, 452, 64, true),
          matmul_case(DType::q8_0, 5, 450, 64, false),
          decoding_case(DType::q8_0, {3}, 452, 64),
          experts_case(DType::q8_0, 2, 100, 64, false),
          experts_case(DType::q8_0, 21, 100, 64, false)};
}

}  // namespace whelp::testing
