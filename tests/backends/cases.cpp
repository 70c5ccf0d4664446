#include "backends/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/rope_inputs.h"

namespace whelp::testing {
namespace {

struct Size {
  int64_t rows;
  int64_t columns;
};

/// One element, odd sizes, whole vectors, more rows than blocks of threads, and rows wider than a warp holds.
constexpr std::array<Size, 8> kSizes{
    {{1, 1}, {3, 7}, {37, 131}, {64, 384}, {2501, 72}, {70, 768}, {5, 4104}, {3, 1031}}};

Value norm_with_weights(Trial& t, Value x) {
  const Value weight = t.f32_weight({x.columns()}, {1, 0.3});
  return layer_norm(x, weight, t.f32_weight({x.columns()}));
}

Value linear(Trial& t, Value x, int64_t outputs) {
  const Value weight = t.weight({x.columns(), outputs}, {0, 1 / std::sqrt(static_cast<double>(x.columns()))});
  return matmul(x, weight, {.bias = t.weight({outputs})});
}

/// Documents of 1 to 45 tokens, the first of which claims to have begun before its sequence.
std::vector<double> packed_positions(Trial& t, int64_t tokens, int longest = 45) {
  std::vector<double> positions{3};
  while (std::ssize(positions) < tokens) {
    const double length = t.random_integers(1, 1, longest)[0];
    for (int i = 0; i < length; ++i) positions.push_back(i);
  }
  positions.resize(tokens);
  return positions;
}

/// Of documents with these lengths, again and again. Every sequence begins with a new one.
std::vector<double> positions_of(const std::vector<int>& documents, int sequences, int length) {
  std::vector<double> positions;
  for (size_t index = 0; std::ssize(positions) < int64_t{sequences} * length; ++index) {
    const int room = length - static_cast<int>(positions.size() % length);
    for (int i = 0; i < std::min(documents[index % documents.size()], room); ++i) positions.push_back(i);
  }
  return positions;
}

}  // namespace

Cases row_cases() {
  Cases cases;
  for (const auto [rows, columns] : kSizes) {
    const Shape shape{rows, columns};
    const auto add = [&](const char* name, const std::function<Value(Trial&)>& build) {
      cases.push_back({fmt::format("{}_{}x{}", name, rows, columns), build});
    };
    add("add", [=](Trial& t) {
      const Value a = t.computed(shape);
      return a + t.activation(shape);
    });
    add("gelu", [=](Trial& t) { return gelu(t.computed(shape, {0, 2})); });
    add("reshape", [=](Trial& t) { return gelu(reshape(t.computed({rows, 2 * columns}), {2 * rows, columns})); });
    add("dropout", [=](Trial& t) { return dropout(dropout(t.computed(shape), 0.25F), 0.1F); });
    add("sum_rows", [=](Trial& t) {
      t.observe(sum_rows(t.activation(shape, {1, 1})));
      return Value{};
    });
    if (columns == 1) continue;  // a norm of one element is a constant
    add("layer_norm", [=](Trial& t) { return norm_with_weights(t, t.activation(shape, {3, 2})); });
    add("bare_layer_norm", [=](Trial& t) { return layer_norm(t.activation(shape), {}, {}, 0.1F); });
    add("residual_rms_norm", [=](Trial& t) {
      const Value branch = linear(t, t.activation({rows, 8}), columns);
      const Value sum = t.activation(shape, {2, 1}) + branch;
      return gelu(sum + rms_norm(sum, t.f32_weight({columns}, {1, 0.3}), 0.01F));
    });
    for (const float probability : {0.0F, 0.3F}) {
      add(probability > 0 ? "residual_dropout_norm" : "residual_norm", [=](Trial& t) {
        const Value branch = dropout(linear(t, t.activation({rows, 8}), columns), probability);
        const Value sum = t.activation(shape) + branch;
        return gelu(sum + gelu(norm_with_weights(t, sum)));
      });
    }
  }
  // More workgroups than one dimension of a WebGPU grid holds.
  cases.push_back({"layer_norm_70001x4", [](Trial& t) { return norm_with_weights(t, t.activation({70001, 4})); }});
  cases.push_back({"gelu_of_large_values", [](Trial& t) { return gelu(t.activation({9, 40}, {0, 300})); }});
  cases.push_back(
      {"layer_norm_far_from_zero", [](Trial& t) { return norm_with_weights(t, t.activation({6, 96}, {60, 1})); }});
  return cases;
}

Cases conversion_cases() {
  Cases cases;
  for (const auto [rows, columns] : kSizes) {
    const Shape shape{rows, columns};
    cases.push_back({fmt::format("widened_bf16_{}x{}", rows, columns), [=](Trial& t) {
                       t.observe(cast(t.frozen_weight({DType::bf16, shape}, {0, 1}), full_precision(t.dtype())));
                       return Value{};
                     }});
    cases.push_back({fmt::format("sum_from_zeros_{}x{}", rows, columns), [=](Trial& t) {
                       const Value a = t.activation({rows, 8}, {1, 1});
                       Graph& graph = a.graph();
                       t.observe(zeros(graph, {full_precision(t.dtype()), shape}));
                       const Value sum = zeros(graph, {t.dtype(), shape});
                       graph.append(op::NextStage{.repeats = true}, {}, {});
                       t.observe(accumulate_into(sum, matmul(a, t.weight({8, columns}, {1, 1}))));
                       graph.append(op::NextStage{}, {}, {});
                       return Value{};
                     }});
  }
  return cases;
}

Cases matmul_cases() {
  Cases cases;
  for (const auto [m, n, k] :
       {std::array<int64_t, 3>{1, 1, 1}, {1, 200, 136}, {3, 5, 7}, {67, 131, 35}, {256, 192, 128}, {12, 20, 1100}}) {
    for (const int transposes : {0, 1, 2, 3}) {
      const bool flip_a = (transposes & 1) != 0;
      const bool flip_b = (transposes & 2) != 0;
      const auto name = fmt::format("matmul_{}{}_{}x{}x{}", flip_a ? 't' : 'n', flip_b ? 't' : 'n', m, n, k);
      cases.push_back({name, [=](Trial& t) {
                         const Value a = t.activation(flip_a ? Shape{k, m} : Shape{m, k});
                         const Value b = t.weight(flip_b ? Shape{n, k} : Shape{k, n});
                         return matmul(a, b, {flip_a, flip_b, flip_a == flip_b ? t.weight({n}) : Value{}});
                       }});
      cases.push_back({"batched_" + name, [=](Trial& t) {
                         const Value a = t.activation(flip_a ? Shape{3, k, m} : Shape{3, m, k});
                         const Value b = t.activation(flip_b ? Shape{3, n, k} : Shape{3, k, n});
                         const Value addend = flip_a == flip_b ? t.activation({3, m, n}, {0, 3}) : Value{};
                         t.observe(batched_matmul(a, b, {{flip_a, flip_b}, 0.5F, -2}, addend));
                         return Value{};
                       }});
    }
    cases.push_back({fmt::format("mlp_{}x{}x{}", m, n, k),
                     [=](Trial& t) { return linear(t, gelu(linear(t, t.activation({m, k}), n)), k); }});
    cases.push_back({fmt::format("mlp_without_bias_{}x{}x{}", m, n, k), [=](Trial& t) {
                       const Value x = t.activation({m, k}, {0, 0.2});
                       const Value weight = t.weight({n, k});
                       return matmul(gelu(matmul(x, weight, {.transpose_b = true})), weight);
                     }});
    if (m * k == 1) continue;  // a lone sum may cancel, and then its relative error says nothing
    cases.push_back({fmt::format("mlp_inference_{}x{}x{}", m, n, k), [=](Trial& t) {
                       const Value x = t.computed({m, k});
                       t.observe(x + linear(t, gelu(linear(t, x, n)), k));
                       return Value{};
                     }});
  }
  return cases;
}

Cases embedding_cases() {
  Cases cases;
  for (const auto [entries, width, tokens] :
       {std::array<int64_t, 3>{1, 1, 1}, {5, 7, 3}, {3, 72, 1500}, {300, 131, 700}, {5000, 520, 97}}) {
    cases.push_back({fmt::format("embedding_{}x{}_{}", entries, width, tokens), [=](Trial& t) {
                       const Value table = t.weight({entries, width});
                       const int64_t stray = tokens > 3 ? 1 : 0;
                       return embedding(table, t.integers(t.random_integers(tokens, -stray, entries - 1 + stray)));
                     }});
  }
  cases.push_back({"embedding_of_activations", [](Trial& t) {
                     const Value table = t.activation({20, 24});
                     return embedding(table, t.integers({19, 0, 19, 4}));
                   }});
  return cases;
}

Cases large_attention_cases() {
  const auto large = [](std::string_view kind, float probability, int group, bool packed, int size = 64,
                        int32_t window = op::Attention{}.window) {
    return Case{fmt::format("attention_large_{}_{}", kind, size), [=](Trial& t) {
                  constexpr int kHeads = 12;
                  constexpr int kLength = 1091;
                  constexpr int64_t kTokens = int64_t{5} * kLength;
                  const Value qkv = t.activation({kTokens, int64_t{kHeads + 2 * kHeads / group} * size}, {0, 1.2});
                  const Value positions = packed ? t.integers(packed_positions(t, kTokens, 900)) : Value{};
                  return attention(qkv, {kHeads, kLength, probability, positions, group, window});
                }};
  };
  return {large("plain", 0, 1, false),           large("dropout", 0.2F, 1, false), large("grouped", 0, 2, false),
          large("packed", 0.2F, 2, true),        large("packed", 0, 4, true, 96),  large("packed", 0, 2, true, 128),
          large("window", 0, 3, true, 128, 300), large("packed", 0, 6, true, 256)};
}

Cases document_attention_cases() {
  struct Sizes {
    const char* name;
    int sequences, length, heads, group, head_size;
    /// Without any, the sequences are not packed.
    std::vector<int> documents;
    int32_t window = op::Attention{}.window;
    float dropout = 0;
    double deviation = 1.2;
  };
  const std::vector uneven{1, 16, 70, 300, 2, 127, 129, 64};
  const std::vector<int> none;
  const int32_t all = op::Attention{}.window;
  Cases cases;
  for (const Sizes& s : std::initializer_list<Sizes>{
           {"packed", 2, 512, 4, 4, 64, uneven},
           {"packed", 2, 397, 2, 1, 64, uneven},
           {"packed", 1, 640, 3, 3, 96, uneven},
           {"packed", 2, 203, 2, 1, 96, uneven},
           {"packed", 2, 384, 4, 2, 128, uneven},
           {"packed", 2, 391, 2, 2, 128, uneven},
           {"packed", 1, 512, 2, 2, 256, uneven},
           {"packed", 2, 150, 2, 1, 256, uneven},
           {"packed", 2, 150, 2, 2, 512, uneven},
           {"dropout_window_40", 1, 99, 2, 1, 328, none, 40, 0.2F},
           {"packed", 2, 333, 2, 2, 80, uneven},
           {"tiny_documents", 3, 128, 4, 2, 128, {1, 1, 16, 3, 16, 16}},
           {"tiny_sequences", 9, 16, 4, 2, 128, {16, 5, 11}},
           {"one_document", 1, 530, 2, 2, 128, {530}},
           {"unpacked", 2, 300, 2, 2, 64, none},
           {"unpacked", 1, 259, 2, 1, 96, none},
           {"unpacked", 2, 256, 2, 2, 128, none},
           {"unpacked", 1, 200, 2, 2, 256, none},
           {"unpacked", 1, 145, 2, 2, 80, none},
           {"window_100", 1, 600, 2, 2, 64, none, 100},
           {"window_128", 1, 512, 2, 2, 128, none, 128},
           {"window_200_packed", 1, 700, 2, 2, 128, {30, 500, 170}, 200},
           {"window_33_packed", 2, 261, 2, 1, 256, uneven, 33},
           {"window_2_packed", 1, 300, 2, 2, 96, uneven, 2},
           {"dropout_packed", 2, 391, 2, 2, 128, uneven, all, 0.2F},
           {"dropout_packed", 1, 256, 2, 2, 256, uneven, all, 0.2F},
           {"dropout_window_70_packed", 1, 420, 2, 1, 96, uneven, 70, 0.2F},
           {"large_scores", 1, 400, 2, 2, 128, uneven, all, 0, 4},
       }) {
    cases.push_back(
        {fmt::format("attention_{}_{}x{}_{}of{}x{}", s.name, s.sequences, s.length, s.group, s.heads, s.head_size),
         [s](Trial& t) {
           const int64_t columns = int64_t{s.heads + 2 * s.heads / s.group} * s.head_size;
           const Value qkv = t.activation({int64_t{s.sequences} * s.length, columns}, {0, s.deviation});
           const Value positions =
               s.documents.empty() ? Value{} : t.integers(positions_of(s.documents, s.sequences, s.length));
           return attention(qkv, {s.heads, s.length, s.dropout, positions, s.group, s.window});
         }});
  }
  return cases;
}

Cases attention_cases() {
  Cases cases;
  for (const auto [sequences, length, heads, size] : {std::array<int, 4>{1, 1, 1, 8},
                                                      {2, 5, 3, 7},
                                                      {3, 64, 2, 32},
                                                      {2, 131, 2, 64},
                                                      {2, 256, 3, 64},
                                                      {1, 70, 2, 40},
                                                      {1, 96, 1, 128},
                                                      {1, 33, 1, 256}}) {
    for (const std::string kind : {"plain", "dropout", "packed"}) {
      const float probability = kind == "plain" ? 0 : 0.2F;
      const int64_t tokens = int64_t{sequences} * length;
      cases.push_back({fmt::format("attention_{}_{}x{}_{}x{}", kind, sequences, length, heads, size),
                       [=](Trial& t) {
                         const Value qkv = t.activation({tokens, int64_t{3} * heads * size}, {0, 1.2});
                         const Value positions = kind == "packed" ? t.integers(packed_positions(t, tokens)) : Value{};
                         return attention(qkv, {heads, length, probability, positions});
                       },
                       kind == "dropout"});
    }
  }
  for (const auto [length, size, window] : {std::array<int, 3>{9, 7, 3}, {131, 64, 40}}) {
    for (const bool packed : {false, true}) {
      cases.push_back(
          {fmt::format("attention_window_{}_of_{}x{}{}", window, length, size, packed ? "_packed" : ""), [=](Trial& t) {
             const Value qkv = t.activation({int64_t{2} * length, int64_t{4} * size}, {0, 1.2});
             const Value positions = packed ? t.integers(packed_positions(t, qkv.rows(), 90)) : Value{};
             return attention(qkv, {2, length, 0, positions, 2, window});
           }});
    }
  }
  // The gradient of the bias before it.
  for (const auto [length, size] : {std::array<int, 2>{5, 6}, {70, 32}, {131, 64}}) {
    cases.push_back({fmt::format("attention_of_linear_{}x{}", length, size), [=](Trial& t) {
                       const Value qkv = linear(t, t.activation({int64_t{2} * length, 8}), int64_t{4} * size);
                       const Value positions = size == 6 ? t.integers(packed_positions(t, qkv.rows())) : Value{};
                       return attention(qkv, {2, length, 0, positions, 2});
                     }});
  }
  // Less than a tile, and so many tiles that documents both span them and leave some out.
  for (const auto [length, longest] : {std::array<int, 2>{9, 0}, {449, 0}, {449, 200}}) {
    cases.push_back({fmt::format("attention_tiles_{}_documents_to_{}", length, longest), [=](Trial& t) {
                       const Value qkv = t.activation({length, int64_t{4} * 64}, {0, 1.2});
                       if (longest == 0) return attention(qkv, {2, length, 0, {}, 2});
                       return attention(qkv, {2, length, 0.2F, t.integers(packed_positions(t, length, longest)), 2});
                     }});
  }
  for (const auto [length, heads, group, size] : {std::array<int, 4>{5, 4, 2, 6}, {131, 6, 3, 64}, {128, 2, 2, 64}}) {
    for (const bool packed : {false, true}) {
      cases.push_back(
          {fmt::format("attention_grouped_{}_{}of{}x{}{}", length, group, heads, size, packed ? "_packed" : ""),
           [=](Trial& t) {
             const int64_t tokens = int64_t{2} * length;
             const Value qkv = t.activation({tokens, int64_t{heads + 2 * heads / group} * size}, {0, 1.2});
             return attention(qkv,
                              {heads, length, 0, packed ? t.integers(packed_positions(t, tokens)) : Value{}, group});
           }});
    }
  }
  for (const auto [length, heads, group, size, pairs] : {std::array<int, 5>{5, 4, 2, 6, 3},
                                                         {131, 6, 3, 64, 32},
                                                         {128, 2, 2, 64, 32},
                                                         {7, 2, 1, 10, 2},
                                                         {40, 4, 2, 64, 8},
                                                         {3, 2, 2, 8, 0}}) {
    cases.push_back({fmt::format("rotary_{}_{}of{}x{}_{}_pairs", length, group, heads, size, pairs), [=](Trial& t) {
                       const auto [rope, positions, lengths] = rope_inputs(t, length, size, pairs);
                       const Shape keys{length, int64_t{heads / group} * size};
                       const Value q = t.activation({length, int64_t{heads} * size});
                       const Value k = t.activation(keys);
                       const Value v = t.activation(keys);
                       return rotary(rope, q, k, v, positions, lengths);
                     }});
  }
  return cases;
}

Cases loss_cases() {
  Cases cases;
  for (const auto [tokens, classes, columns] : {std::array<int64_t, 3>{2, 2, 2},
                                                {9, 7, 7},
                                                {1300, 65, 80},
                                                {11, 1001, 1003},
                                                {7, 3000, 3072},
                                                {5, 50257, 50304},
                                                {3, 151000, 151040}}) {
    for (const bool training : {true, false}) {
      const auto name = fmt::format("cross_entropy_{}_{}x{}", training ? "training" : "evaluation", tokens, classes);
      cases.push_back({name, [=](Trial& t) {
                         std::vector<double> targets = t.random_integers(tokens, 0, classes);
                         targets.front() = static_cast<double>(classes - 1);
                         targets.back() = -1;
                         const Value logits = t.computed({tokens, columns}, {training ? -150.0 : 150.0, 3});
                         const Loss loss = cross_entropy(logits, t.integers(targets), classes);
                         t.observe(loss.per_token);
                         if (!training) t.observe(loss.total);
                         return training ? loss.total : Value{};
                       }});
    }
  }
  for (const auto [classes, columns] : {std::array<int64_t, 2>{7, 7}, {2001, 2048}}) {
    cases.push_back({fmt::format("cross_entropy_soft_capped_{}", classes), [=](Trial& t) {
                       std::vector<double> targets = t.random_integers(9, 0, classes - 1);
                       targets.back() = -1;
                       const Loss loss =
                           cross_entropy(t.computed({9, columns}, {0, 6}), t.integers(targets), classes, 4);
                       t.observe(loss.per_token);
                       return loss.total;
                     }});
  }
  return cases;
}

Cases all_cases() {
  Cases cases;
  for (const auto family : {row_cases,         primitive_cases,   activation_cases,    conversion_cases,
                            matmul_cases,      embedding_cases,   attention_cases,     cached_attention_cases,
                            loss_cases,        clip_cases,        optimizer_cases,     neuron_cases,
                            projection_cases,  code_cases,        scaled_code_cases,   gemv_cases,
                            sample_cases,      swiglu_cases,      qk_rotary_cases,     lora_cases,
                            stacked_mlp_cases, convolution_cases, delta_rule_cases,    cached_delta_rule_cases,
                            gated_norm_cases,  route_cases,       expert_matmul_cases, expert_layer_cases}) {
    std::ranges::move(family(), std::back_inserter(cases));
  }
  for (Cases blocks : {block_cases(), block_matmul_cases({{DType::q5_1}})}) {
    std::ranges::move(blocks, std::back_inserter(cases));
  }
  return cases;
}

}  // namespace whelp::testing
