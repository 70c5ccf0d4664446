#include "infer/tracer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace whelp {
namespace {

const float* row_of(const HostTensor& matrix, int64_t row) { return &matrix.as<float>()[row * matrix.type.columns()]; }

void softmax(std::span<float> scores) {
  const float largest = std::ranges::max(scores);
  float total = 0;
  for (float& score : scores) total += score = std::exp(score - largest);
  for (float& score : scores) score /= total;
}

/// The probabilities that op::Attention never stores.
std::vector<float> softmax_attention(const Inspector::Tapped& tap) {
  const int64_t tokens = tap.qkv.type.rows();
  const int64_t head_size = tap.qkv.type.columns() / (tap.heads + 2 * tap.heads / tap.group);
  const float scale = 1 / std::sqrt(static_cast<float>(head_size));
  std::vector<float> attention(tap.heads * tokens * tokens);
  for (int64_t head = 0; head < tap.heads; ++head) {
    const int64_t key_column = (tap.heads + head / tap.group) * head_size;
    for (int64_t t = 0; t < tokens; ++t) {
      const float* query = row_of(tap.qkv, t) + head * head_size;
      const int64_t first = std::max<int64_t>(t + 1 - tap.window, 0);
      const std::span row(&attention[(head * tokens + t) * tokens + first], t + 1 - first);
      for (int64_t s = first; s <= t; ++s) {
        row[s - first] = scale * std::transform_reduce(query, query + head_size, row_of(tap.qkv, s) + key_column, 0.0F);
      }
      softmax(row);
    }
  }
  return attention;
}

/// Each head's keys · keysᵀ below the diagonal. A neuron adds only to the pairs of tokens on which it is not 0.
std::vector<float> linear_attention_scores(const HostTensor& keys, int heads) {
  const int64_t tokens = keys.type.rows();
  const int64_t neurons = keys.type.columns() / heads;
  std::vector<float> scores(heads * tokens * tokens);
  std::vector<std::pair<int64_t, float>> earlier;
  for (int64_t neuron = 0; neuron < keys.type.columns(); ++neuron) {
    earlier.clear();
    for (int64_t t = 0; t < tokens; ++t) {
      const float key = row_of(keys, t)[neuron];
      if (key == 0) continue;
      float* row = &scores[(neuron / neurons * tokens + t) * tokens];
      for (const auto& [s, other] : earlier) row[s] += key * other;
      earlier.emplace_back(t, key);
    }
  }
  return scores;
}

}  // namespace

Trace trace_layer(Inspector& inspector, std::span<const int32_t> tokens, int layer) {
  const Inspector::Tapped tap = inspector.tap(tokens, layer);
  Trace trace{.heads = tap.heads};
  if (tap.keys.bytes.empty()) {
    trace.attention = softmax_attention(tap);
    return trace;
  }
  trace.attention = linear_attention_scores(tap.keys, tap.heads);
  trace.neurons = tap.excitation.type.columns() / tap.heads;
  for (const float excitation : tap.excitation.as<float>()) trace.firing.push_back(std::max(excitation, 0.0F));
  return trace;
}

}  // namespace whelp
