#include "infer/tracer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace whelp {
namespace {

/// Lengths are powers of two from this one, so that most edits of a text keep the plan.
constexpr size_t kShortestPass = 32;

/// The rows of an output that belong to the text, as f32.
class Rows {
 public:
  Rows(PendingTensor pending, int64_t count)
      : tensor_(std::move(pending).wait().to(DType::f32)), count_(count), columns_(tensor_.type.shape[1]) {}

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] std::span<const float> all() const { return tensor_.as<float>().first(count_ * columns_); }
  [[nodiscard]] const float* operator[](int64_t row) const { return &all()[row * columns_]; }

 private:
  HostTensor tensor_;
  int64_t count_, columns_;
};

void softmax(std::span<float> scores) {
  const float largest = std::ranges::max(scores);
  float total = 0;
  for (float& score : scores) total += score = std::exp(score - largest);
  for (float& score : scores) score /= total;
}

/// The probabilities that op::Attention never stores.
std::vector<float> softmax_attention(const Rows& qkv, const Tap& tap) {
  const int64_t tokens = qkv.count();
  const int64_t head_size = qkv.columns() / (tap.heads + 2 * tap.heads / tap.group);
  const float scale = 1 / std::sqrt(static_cast<float>(head_size));
  std::vector<float> attention(tap.heads * tokens * tokens);
  for (int64_t head = 0; head < tap.heads; ++head) {
    const int64_t key_column = (tap.heads + head / tap.group) * head_size;
    for (int64_t t = 0; t < tokens; ++t) {
      const float* query = qkv[t] + head * head_size;
      const std::span row(&attention[(head * tokens + t) * tokens], t + 1);
      for (int64_t s = 0; s <= t; ++s) {
        row[s] = scale * std::transform_reduce(query, query + head_size, qkv[s] + key_column, 0.0F);
      }
      softmax(row);
    }
  }
  return attention;
}

/// Each head's keys · keysᵀ below the diagonal. A neuron adds only to the pairs of tokens on which it is not 0.
std::vector<float> linear_attention_scores(const Rows& keys, int heads) {
  const int64_t tokens = keys.count();
  const int64_t neurons = keys.columns() / heads;
  std::vector<float> scores(heads * tokens * tokens);
  std::vector<std::pair<int64_t, float>> earlier;
  for (int64_t neuron = 0; neuron < keys.columns(); ++neuron) {
    earlier.clear();
    for (int64_t t = 0; t < tokens; ++t) {
      const float key = keys[t][neuron];
      if (key == 0) continue;
      float* row = &scores[(neuron / neurons * tokens + t) * tokens];
      for (const auto& [s, other] : earlier) row[s] += key * other;
      earlier.emplace_back(t, key);
    }
  }
  return scores;
}

}  // namespace

Tracer::Tracer(Runtime& runtime, const Architecture& model, DType precision, WeightForm weights)
    : runtime_(&runtime), model_(&model), precision_(precision), weights_(weights) {}

Trace Tracer::trace(std::span<const int32_t> tokens, int layer) {
  const auto length =
      std::min(static_cast<int64_t>(std::bit_ceil(std::max(tokens.size(), kShortestPass))), model_->context());
  if (!loaded_ || loaded_->length != length || loaded_->layer != layer) {
    loaded_.reset();
    Tap tap;
    const Plan plan(runtime_->device(),
                    tapped_graph(*model_, {.length = length, .precision = precision_}, weights_, layer, tap));
    loaded_ = Loaded{length, layer, {tap.heads, tap.group}, runtime_->load(plan)};
  }

  // No token sees a later one, so what pads the text changes nothing in it.
  std::vector<int32_t> padded(length);
  std::ranges::copy(tokens, padded.begin());
  std::vector<int32_t> positions(length);
  std::iota(positions.begin(), positions.end(), 0);
  Executable& pass = loaded_->executable;
  pass.write<int32_t>(port::kTokens, padded);
  pass.write<int32_t>(port::kPositions, positions);
  pass.run();

  const auto read = [&](const char* output) { return Rows(pass.read(output), std::ssize(tokens)); };
  Trace trace{.heads = loaded_->tap.heads};
  if (!model_->is_recurrent()) {
    trace.attention = softmax_attention(read(port::kQkv), loaded_->tap);
    return trace;
  }
  trace.attention = linear_attention_scores(read(port::kKeys), trace.heads);
  const Rows excitation = read(port::kExcitation);
  trace.neurons = excitation.columns() / trace.heads;
  trace.firing.resize(excitation.all().size());
  std::ranges::transform(excitation.all(), trace.firing.begin(), [](float value) { return std::max(value, 0.0F); });
  return trace;
}

}  // namespace whelp
