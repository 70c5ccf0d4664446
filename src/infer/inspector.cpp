#include "infer/inspector.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <ranges>
#include <tuple>

#include "core/error.h"
#include "data/batches/batch.h"
#include "infer/evaluator.h"
#include "infer/reservation.h"
#include "models/loss.h"
#include "nn/limits.h"
#include "weights/weights.h"

namespace whelp {
namespace {

constexpr size_t kShortestPass = 32;
/// The memory stays reserved between calls, so a chunk's logits get less than in an evaluation.
constexpr int64_t kMostLogitBytes = int64_t{256} << 20;

void write_tokens(Executable& executable, const Batch& batch) {
  write_text(executable, batch.tokens, batch.positions, batch.lengths);
}

/// Of each token that has a label, in order, and then of padding.
std::vector<float> token_losses(Executable& executable, const Batch& batch) {
  write_tokens(executable, batch);
  std::vector<float> losses;
  for (PendingTensor& chunk : run_with_targets(executable, batch.targets)) {
    const HostTensor part = converted(std::move(chunk).wait(), DType::f32);
    std::ranges::copy(part.as<float>(), std::back_inserter(losses));
  }
  return losses;
}

/// The first part of a scope that is a number, as in "model.layers.3.self_attn".
std::optional<int> number_in(std::string_view scope) {
  for (const auto part : std::views::split(scope, '.')) {
    const char* const end = part.data() + part.size();
    int number = 0;
    const auto [stop, error] = std::from_chars(part.data(), end, number);
    if (error == std::errc{} && stop == end && number >= 0 && number < kMaxLayers) return number;
  }
  return std::nullopt;
}

/// Of each tap. In a hybrid model only some layers have attention, and their scopes say which.
std::vector<int> layers_of(const Architecture& model, std::span<const Tap> taps) {
  std::vector<int> layers;
  const bool is_hybrid = memory_of(model).has_pooled_state();
  for (const Tap& tap : taps) {
    const int next = layers.empty() ? 0 : layers.back() + 1;
    layers.push_back(is_hybrid ? std::max(next, number_in(tap.scope).value_or(0)) : next);
  }
  return layers;
}

Pass begin_plain_pass(Graph& graph, const Architecture& model, const PassShape& shape) {
  per_token_input(graph, port::kTokens, shape);
  return begin_pass(model, shape, per_token_input(graph, port::kPositions, shape));
}

std::vector<Tap> taps_of(Graph& graph, const Architecture& model, Pass pass) {
  std::vector<Tap> taps;
  pass.taps = &taps;
  std::ignore = model.logits(Scope(pass), graph[graph.inputs.at(port::kTokens)]);
  return taps;
}

}  // namespace

std::vector<int> layers_with_attention(const Architecture& model) {
  Graph graph;
  return layers_of(model, taps_of(graph, model, begin_plain_pass(graph, model, {})));
}

Inspector::Inspector(Runtime weights, const Architecture& model, DType precision, WeightForm form)
    : runtime_(std::move(weights)), model_(&model), precision_(precision), form_(form) {}

int64_t Inspector::padded_length(size_t tokens) const {
  return std::min(static_cast<int64_t>(std::bit_ceil(std::max(tokens, kShortestPass))), model_->context());
}

Executable Inspector::load(const Plan& plan) {
  const int64_t allocated = runtime_.allocated_bytes();
  reserve_or_refuse(runtime_, {&plan, 1}, "fewer tokens, ");
  // They would hold on to the workspace that has just been outgrown.
  if (runtime_.allocated_bytes() > allocated) {
    scorers_.clear();
    probe_.reset();
  }
  return runtime_.load(plan);
}

Inspector::Scorer& Inspector::scorer_for(int64_t sequences, int64_t length) {
  const std::pair key(sequences, length);
  if (const auto found = scorers_.find(key); found != scorers_.end()) return found->second;
  PassShape shape{.sequences = sequences,
                  .length = length,
                  .precision = precision_,
                  .loss_chunk = chunk_tokens_within(kMostLogitBytes, model_->vocabulary(), DType::f32),
                  .token_losses = true};
  Executable executable = load(plan_largest_evaluation(runtime_, *model_, form_, shape, kUsualBatchBytes));
  return scorers_.emplace(key, Scorer{shape.sequences, std::move(executable)}).first->second;
}

std::vector<std::vector<float>> Inspector::logprobs(std::span<const std::vector<int32_t>> sequences,
                                                    const std::function<bool()>& stopped) {
  // The longest come first, so that their workspace serves the others.
  std::map<int64_t, std::vector<size_t>, std::greater<>> by_length;
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (sequences[i].size() > 1) by_length[padded_length(sequences[i].size() - 1)].push_back(i);
  }

  std::vector<std::vector<float>> results(sequences.size());
  for (const auto& [length, indices] : by_length) {
    const auto most = static_cast<size_t>(std::max<int64_t>(kUsualBatchTokens / length, 1));
    for (std::span waiting(indices); !waiting.empty() && !(stopped && stopped());) {
      Scorer& scorer = scorer_for(static_cast<int64_t>(std::bit_floor(std::min(waiting.size(), most))), length);
      const std::span taken = waiting.first(scorer.sequences);
      waiting = waiting.subspan(taken.size());

      Batch batch = Batch::blank(scorer.sequences, length);
      for (int64_t row = 0; row < scorer.sequences; ++row) {
        const std::vector<int32_t>& ids = sequences[taken[row]];
        std::copy(ids.begin(), ids.end() - 1, &batch.tokens[row * length]);
        std::copy(ids.begin() + 1, ids.end(), &batch.targets[row * length]);
        batch.set_length(row, std::ssize(ids) - 1);
      }
      const std::vector<float> losses = token_losses(scorer.executable, batch);
      auto loss = losses.begin();
      for (const size_t index : taken) {
        results[index].resize(sequences[index].size() - 1);
        for (float& logprob : results[index]) logprob = -*loss++;
      }
    }
  }
  return results;
}

Pass Inspector::begin_probe(Graph& graph, size_t tokens) const {
  return begin_plain_pass(graph, *model_, {.length = padded_length(tokens), .precision = precision_});
}

Inspector::Outputs Inspector::probe(Graph graph, std::span<const int32_t> tokens) {
  const int64_t length = padded_length(tokens.size());
  std::vector<std::string> names;
  names.reserve(graph.outputs.size());
  for (const auto& output : graph.outputs) names.push_back(output.first);
  if (!probe_ || probe_->length != length || probe_->outputs != names) {
    probe_.reset();
    use_inference_weights(graph, form_);
    probe_ = Probe{length, names, load(Plan(runtime_.device(), std::move(graph)))};
  }

  // No token sees a later one, so what pads the text changes nothing in it.
  Batch batch = Batch::blank(1, length);
  std::ranges::copy(tokens, batch.tokens.begin());
  batch.set_length(0, std::ssize(tokens));
  write_tokens(probe_->executable, batch);
  probe_->executable.run();

  Outputs outputs;
  for (const std::string& name : names) {
    HostTensor& rows = outputs[name] = converted(probe_->executable.read(name).wait(), DType::f32);
    rows.type.shape = {std::ssize(tokens), rows.type.columns()};
    rows.bytes.resize(rows.type.bytes());
  }
  return outputs;
}

Inspector::Outputs Inspector::activations(std::span<const int32_t> tokens, std::span<const std::string> names) {
  std::map<std::string, Value> values;
  for (const std::string& name : names) values[name] = {};
  Graph graph;
  Pass pass = begin_probe(graph, tokens.size());
  pass.activations = &values;
  std::ignore = model_->logits(Scope(pass), graph[graph.inputs.at(port::kTokens)]);
  for (const auto& [name, value] : values) graph.output(name, value);
  return probe(std::move(graph), tokens);
}

Inspector::Tapped Inspector::tap(std::span<const int32_t> tokens, int layer) {
  Graph graph;
  const std::vector<Tap> taps = taps_of(graph, *model_, begin_probe(graph, tokens.size()));
  const std::vector<int> layers = layers_of(*model_, taps);
  const auto place = std::ranges::find(layers, layer);
  if (layers.empty()) refuse("the model has no attention to trace");
  if (place == layers.end())
    refuse("layer {} has no attention to trace; these have: {}", layer, fmt::join(layers, ", "));

  const Tap& found = taps[place - layers.begin()];
  const auto name = [&](const char* part) { return fmt::format("{} of layer {}", part, layer); };
  for (const auto& [part, value] :
       {std::pair{"qkv", found.qkv}, {"excitation", found.excitation}, {"keys", found.keys}}) {
    if (value) graph.output(name(part), value);
  }
  Outputs outputs = probe(std::move(graph), tokens);
  const auto take = [&](const char* part) { return std::move(outputs[name(part)]); };
  return {found.heads, found.group, found.window, take("qkv"), take("excitation"), take("keys")};
}

}  // namespace whelp
