#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "backends/cases.h"
#include "core/arithmetic.h"
#include "core/sampling.h"

namespace whelp::testing {
namespace {

/// x times a new matrix of n rows.
Value new_gemv(Trial& t, Value x, int64_t n, bool coded, GemvOptions options = {}) {
  const int64_t k = x.columns();
  const double deviation = 1 / std::sqrt(static_cast<double>(k));
  if (!coded) return gemv(x, t.variable({t.dtype(), {n, k}}, t.random_normal(n * k, {0, deviation})), options);
  const int64_t length = round_up(k, 4);
  std::vector<double> codes = t.random_integers(n * length, -127, 128);
  for (int64_t i = 0; i < n * length; ++i) codes[i] *= i % length < k ? 1 : 0;
  options.scales = t.variable({DType::f32, {n}}, t.random_normal(n, {deviation / 64, deviation / 512}));
  return gemv(x, t.variable({DType::i8, {n, length}}, codes), options);
}

Value vector(Trial& t, DType dtype, int64_t size, double mean) {
  return t.variable({dtype, {size}}, t.random_normal(size, {mean, 0.3}));
}

/// Sequences that are fresh, far along, running off their table, in a block that does not exist, and at the start of a
/// block. Their blocks are scattered over the pool, and those that they do not see are missing.
Case cached_attention_case(const op::CachedAttention& attention, int length, int64_t head_size, int table_blocks = 5) {
  constexpr int kBlockTokens = op::CachedAttention::kBlockTokens;
  constexpr int kPoolBlocks = 19;
  const auto name = fmt::format("cached_attention_{}_{}x{}_window{}", length, attention.heads, head_size,
                                std::min(attention.window, table_blocks * kBlockTokens));
  return {name, [=](Trial& t) {
            const std::array starts{0, 141, table_blocks * kBlockTokens - 3, 5, 128};
            std::vector<double> positions;
            std::vector<double> tables(starts.size() * table_blocks, -1);
            for (int sequence = 0, taken = 0; const int start : starts) {
              for (int i = 0; i < length; ++i) positions.push_back(start + i);
              const int end = std::min(static_cast<int>(ceil_div(start + length, kBlockTokens)), table_blocks);
              for (int entry = attention.first_key(start) / kBlockTokens; entry < end; ++entry) {
                tables[sequence * table_blocks + entry] = start == 5 ? kPoolBlocks : ++taken * 7 % kPoolBlocks;
              }
              ++sequence;
            }
            if (length > 1) positions[length - 1] = -1;
            const int64_t width = attention.heads * head_size;
            const TensorType type{t.dtype(), {int64_t{kPoolBlocks} * kBlockTokens, 2 * width / attention.group}};
            const Value pool = t.variable(type, t.random_normal(type.elements(), {0, 1}));
            const Value qkv = t.activation({std::ssize(positions), width + type.columns()});
            const Value table_values = t.input({DType::i32, {std::ssize(starts), table_blocks}}, tables);
            t.observe(cached_attention(attention, qkv, t.integers(positions), table_values, pool));
            return Value{};
          }};
}

Case sample_case(int64_t classes, int64_t columns, double deviation) {
  return {fmt::format("sample_{}_{}", classes, deviation), [=](Trial& t) {
            const std::vector<Sampling> kinds{{.temperature = 0},
                                              {.temperature = 0, .repetition_penalty = 5},
                                              {},
                                              {.temperature = 0.3F, .repetition_penalty = 1.5F},
                                              {.temperature = 2, .top_k = 1},
                                              {.temperature = 2, .top_k = 5},
                                              {.top_k = 1 << 30},
                                              {.top_p = 0},
                                              {.temperature = 1.5F, .top_p = 0.41F},
                                              {.temperature = 3, .min_p = 0.6F},
                                              {1.2F, 40, 0.77F, 0.05F, 1.1F}};
            // Each kind with three keys, and then padding.
            const int64_t rows = 3 * std::ssize(kinds) + 1;
            std::vector<double> settings;
            for (uint32_t row = 0; row < rows; ++row) {
              Sampling sampling = kinds[row % kinds.size()];
              sampling.key_low = row * 0x9e3779b9U;
              sampling.key_high = ~row;
              sampling.dropped = row % 2 * 1000;
              const auto words = std::bit_cast<std::array<int32_t, kSamplingWords>>(sampling);
              settings.insert(settings.end(), words.begin(), words.end());
            }
            // In 16 bits the data is rounded, which gives ties. The padding would always be sampled.
            std::vector<double> logits = t.random_normal(rows * columns, {-1, deviation});
            for (int64_t i = 0; i < rows * columns; ++i) logits[i] += i % columns < classes ? 0 : 64;
            std::vector<double> starts = t.random_integers(rows, 0, 5000);
            starts.back() = -1;
            const TensorType bits{DType::i32, {rows, ceil_div(classes, 32)}};
            const Value positions = t.variable({DType::i32, {rows}}, starts);
            const Value seen = t.variable(bits, t.random_integers(bits.elements(), -(1LL << 31), 1LL << 31));
            const Value given = t.input({DType::i32, {rows, kSamplingWords}}, settings);
            const Value scores = t.input({full_precision(t.dtype()), {rows, columns}}, logits);
            // The second sampling sees what the first has changed.
            for (int turn = 0; turn < 2; ++turn) t.observe(sample(scores, given, positions, seen, classes));
            return Value{};
          }};
}

/// Rows with a NaN, with no finite top, with few finite logits, and with ties at 0, where the next float is denormal.
Case odd_logits_case() {
  return {
      "sample_odd_logits", [](Trial& t) {
        constexpr int64_t kClasses = 131;
        constexpr int64_t kRows = 20;
        std::vector<double> logits(kRows * kClasses, -HUGE_VAL);
        const auto row_of = [&](int64_t row) { return logits.begin() + row * kClasses; };
        std::fill(row_of(1), row_of(3), 1);
        row_of(1)[kClasses - 1] = NAN;
        row_of(2)[70] = HUGE_VAL;
        std::vector<double> settings;
        for (uint32_t row = 0; row < kRows; ++row) {
          if (row >= 3) {
            std::fill_n(row_of(row) + 60, 8, 0);
            std::fill_n(row_of(row) + 120, 11, -0.5);
            row_of(row)[row] = 1;
          }
          const Sampling sampling{.top_k = row % 2 == 0 ? 0 : 3, .top_p = row % 3 == 0 ? 0.1F : 0.5F, .key_low = row};
          const auto words = std::bit_cast<std::array<int32_t, kSamplingWords>>(sampling);
          settings.insert(settings.end(), words.begin(), words.end());
        }
        const TensorType bits{DType::i32, {kRows, ceil_div(kClasses, 32)}};
        const Value positions = t.variable({DType::i32, {kRows}}, std::vector<double>(kRows, 7));
        const Value seen = t.variable(bits, std::vector<double>(bits.elements(), 0));
        const Value given = t.input({DType::i32, {kRows, kSamplingWords}}, settings);
        t.observe(
            sample(t.input({full_precision(t.dtype()), {kRows, kClasses}}, logits), given, positions, seen, kClasses));
        return Value{};
      }};
}

}  // namespace

Cases cached_attention_cases() {
  return {cached_attention_case({3}, 1, 64), cached_attention_case({2}, 6, 7), cached_attention_case({2}, 70, 32),
          cached_attention_case({1}, 2, 256), cached_attention_case({6, 3}, 1, 64), cached_attention_case({4, 2}, 9, 7),
          cached_attention_case({2, 2}, 1, 512), cached_attention_case({1}, 5, 260),
          // Windows: of the token alone, within a block, over several, and far along the tables of a long and of the
          // longest context.
          cached_attention_case({2, 1, 1}, 1, 8), cached_attention_case({2, 2, 6}, 41, 16),
          cached_attention_case({4, 2, 101}, 1, 32), cached_attention_case({2, 1, 101}, 11, 7),
          cached_attention_case({2, 2, 150}, 1, 16, 513), cached_attention_case({2, 2, 70}, 1, 16, 16384)};
}

Cases gemv_cases() {
  Cases cases;
  for (const bool coded : {false, true}) {
    for (const auto [rows, k, n] : {std::array<int64_t, 3>{1, 1, 1},
                                    {1, 768, 70},
                                    {1, 3072, 33},
                                    {1, 64, 9001},
                                    {2, 9000, 5},
                                    {3, 37, 131},
                                    {5, 130, 4100},
                                    {7, 576, 52},
                                    {9, 16, 13000},
                                    {13, 264, 40},
                                    {19, 100, 21}}) {
      const auto name = [&](const char* kind) {
        return fmt::format("gemv_{}_{}x{}x{}{}", kind, rows, k, n, coded ? "_int8" : "");
      };
      cases.push_back({name("gpt2"), [=](Trial& t) {
                         const DType sums = full_precision(t.dtype());
                         const Value x = t.computed({rows, k}, {2, 1});
                         const Value weight = vector(t, sums, k, 1);
                         const Value normed = layer_norm(x, weight, vector(t, sums, k, 0));
                         const Value hidden = gelu(new_gemv(t, normed, n, coded, {.bias = vector(t, t.dtype(), n, 0)}));
                         t.observe(hidden);
                         t.observe(x + new_gemv(t, hidden, k, coded, {.bias = vector(t, t.dtype(), k, 0)}));
                         return Value{};
                       }});
      cases.push_back({name("llama"), [=](Trial& t) {
                         const Value x = t.computed({rows, k}, {0.5, 1});
                         const Value normed = rms_norm(x, vector(t, full_precision(t.dtype()), k, 1));
                         const Value gate = new_gemv(t, normed, n, coded);
                         t.observe(silu_gate(gate, new_gemv(t, normed, n, coded)));
                         t.observe(new_gemv(t, x, n, coded, {.upcast = true}));
                         if (k > 1) t.observe(new_gemv(t, layer_norm(x, {}, {}), n, coded, {.upcast = true}));
                         return Value{};
                       }});
    }
  }
  return cases;
}

Cases sample_cases() {
  return {sample_case(1, 1, 1),         sample_case(7, 16, 1),        sample_case(65, 80, 3),
          sample_case(1001, 1003, 0.1), sample_case(50257, 50304, 3), odd_logits_case()};
}

}  // namespace whelp::testing
