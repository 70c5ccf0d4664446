#include "infer/comparison.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/passes/trim.h"
#include "infer/scores.h"
#include "io/messages.h"
#include "nn/activations.h"

namespace whelp {
namespace {

constexpr const char* kHidden = "hidden";
constexpr const char* kDivergences = "divergences";
constexpr const char* kTopGaps = "top_gaps";

/// The tokens whose logits are held at once. A GEMV might round its input, so there are too many for one.
constexpr int64_t kLeastChunk = 2 * op::Gemv::kMostRows;
constexpr int64_t kMostChunk = 256;
constexpr int64_t kMostLogitBytes = int64_t{64} << 20;

/// The forward pass, up to the input of the output head.
Graph body_graph(const Architecture& model, const PassShape& shape) {
  Graph graph;
  graph.output(kHidden, add_forward(graph, model, shape).hidden);
  return graph;
}

/// Applies both output heads to the tokens that have labels, a chunk at a time, and sums up what they predict.
class Heads {
 public:
  /// If a model's weights are given, its runtime gets those of the head from them.
  Heads(const LoadedModel& model, const LoadedModel& reference, DType precision, const StoredWeights& weights = {},
        const StoredWeights& reference_weights = {})
      : precision_(precision),
        classes_(std::min(model.model.vocabulary(), reference.model.vocabulary())),
        chunk_(std::clamp(chunk_tokens_within(kMostLogitBytes, classes_, DType::f32), kLeastChunk, kMostChunk)),
        reference_(load_reference(reference, reference_weights)),
        model_(load_model(model, reference.runtime, weights)) {}

  void add(const HostTensor& hidden, const HostTensor& reference_hidden, std::span<const int32_t> targets) {
    std::vector<int64_t> rows;
    for (int64_t row = 0; row < std::ssize(targets); ++row) {
      if (targets[row] != kIgnored) rows.push_back(row);
    }
    for (int64_t first = 0; first < std::ssize(rows); first += chunk_) {
      const std::span taken = std::span(rows).subspan(first, std::min(chunk_, std::ssize(rows) - first));
      run(reference_, reference_hidden, targets, taken);
      run(model_, hidden, targets, taken);
      collect(std::ssize(taken));
    }
  }

  [[nodiscard]] Divergence result() const {
    if (!std::isfinite(sum_ + loss_ + reference_loss_)) fail_on_broken_logits();
    const auto tokens = static_cast<double>(tokens_);
    const double variance = std::max(squares_ - sum_ * sum_ / tokens, 0.0) / std::max(tokens - 1, 1.0);
    return {.kl = std::max(sum_ / tokens, 0.0),
            .kl_stderr = std::sqrt(variance / tokens),
            .top_agreement = static_cast<double>(agreements_) / tokens,
            .loss = loss_ / tokens,
            .reference_loss = reference_loss_ / tokens,
            .tokens = tokens_};
  }

 private:
  /// The two runtimes share this variable.
  static VariableName logits_name() { return {Role::cache, "reference_logits"}; }
  Value reference_logits(Graph& graph) const { return graph.variable(logits_name(), {DType::f32, {chunk_, classes_}}); }

  /// Adds the head and its loss. Gives the logits, less the largest of each row.
  Value add_head(Graph& graph, const Architecture& model) const {
    const OutputHead head = add_forward(graph, model, {.precision = precision_, .token_losses = true});
    const Value raw = head.raw_logits(graph.input(kHidden, {head.hidden.dtype(), {chunk_, head.hidden.columns()}}));
    const Value logits = soft_capped(slice(raw, 0, classes_), head.soft_cap);
    const Value shifted = logits - row_max(logits);
    add_whole_loss(raw, model.vocabulary(), head.soft_cap);
    return shifted;
  }

  static Executable load_head(Graph graph, const LoadedModel& model, const StoredWeights& weights) {
    use_inference_weights(graph, model.form);
    trim(graph);
    return load_graph(model.runtime, std::move(graph), weights);
  }

  [[nodiscard]] Executable load_reference(const LoadedModel& reference, const StoredWeights& weights) const {
    Graph graph;
    graph.store(reference_logits(graph), add_head(graph, reference.model));
    return load_head(std::move(graph), reference, weights);
  }

  [[nodiscard]] Executable load_model(const LoadedModel& model, const Runtime& of_reference,
                                      const StoredWeights& weights) const {
    Graph graph;
    const Value q = add_head(graph, model.model);
    const Value p = reference_logits(graph);
    const Value total = row_sum(exp(p));
    graph.output(kDivergences, row_sum(exp(p) * (p - q)) / total + log(row_sum(exp(q)) / total));
    // Both are 0 at their top tokens, and below that elsewhere.
    graph.output(kTopGaps, row_max(p + q));
    model.runtime.adopt(logits_name(), of_reference.variables().at(logits_name()));
    return load_head(std::move(graph), model, weights);
  }

  void run(Executable& head, const HostTensor& hidden, std::span<const int32_t> targets,
           std::span<const int64_t> rows) const {
    const int64_t row_bytes = hidden.type.row_bytes();
    std::vector<std::byte> chunk(chunk_ * row_bytes);
    std::vector<int32_t> labels(chunk_, kIgnored);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      std::copy_n(&hidden.bytes[rows[i] * row_bytes], row_bytes, &chunk[i * row_bytes]);
      labels[i] = targets[rows[i]];
    }
    head.write(kHidden, chunk);
    head.write<int32_t>(port::kTargets, labels);
    head.run();
  }

  void collect(int64_t tokens) {
    const std::vector<double> divergences = model_.read(kDivergences).wait().values();
    const std::vector<double> gaps = model_.read(kTopGaps).wait().values();
    for (int64_t i = 0; i < tokens; ++i) {
      sum_ += divergences[i];
      squares_ += divergences[i] * divergences[i];
      if (gaps[i] == 0) ++agreements_;
    }
    loss_ += model_.read(port::kLoss).wait().values()[0];
    reference_loss_ += reference_.read(port::kLoss).wait().values()[0];
    tokens_ += tokens;
  }

  DType precision_;
  /// The rows that both heads have.
  int64_t classes_;
  int64_t chunk_;
  Executable reference_, model_;
  double sum_ = 0, squares_ = 0, loss_ = 0, reference_loss_ = 0;
  int64_t agreements_ = 0, tokens_ = 0;
};

}  // namespace

void check_same_vocabulary(const Architecture& model, const Tokenizer& tokenizer, const Architecture& reference,
                           const Tokenizer& reference_tokenizer, std::string_view name) {
  // An embedding may have spare rows, which one tokenizer names and the other does not.
  const int64_t own = std::min(tokenizer.size(), model.vocabulary());
  const int64_t other = std::min(reference_tokenizer.size(), reference.vocabulary());
  if (std::max(own, other) > std::min(model.vocabulary(), reference.vocabulary())) {
    refuse("cannot compare models whose vocabularies differ: {} has {} tokens, not {}", name, other, own);
  }
  for (int32_t id = 0; id < std::min(own, other); ++id) {
    if (tokenizer.bytes(id) == reference_tokenizer.bytes(id)) continue;
    refuse("cannot compare models whose vocabularies differ: token {} of {} is {}, not {}", id, name,
           quote(reference_tokenizer.bytes(id)), quote(tokenizer.bytes(id)));
  }
}

std::optional<Divergence> compare(const LoadedModel& model, const LoadedModel& reference, const Examples& examples,
                                  const PassShape& shape, const std::function<bool()>& cancelled) {
  const auto load_body = [&](const LoadedModel& loaded) {
    Graph graph = body_graph(loaded.model, shape);
    use_inference_weights(graph, loaded.form);
    trim(graph);
    return load_graph(loaded.runtime, std::move(graph), {});
  };
  const auto hidden_of = [](Executable& body, const Batch& batch) {
    write_text(body, batch.tokens, batch.positions, batch.lengths);
    body.run();
    return body.read(kHidden).wait();
  };
  Executable body = load_body(model);
  Executable reference_body = load_body(reference);
  Heads heads(model, reference, shape.precision);
  for (int64_t index = 0; index < ceil_div(examples.sequences(), shape.sequences); ++index) {
    if (cancelled && cancelled()) return std::nullopt;
    const Batch batch = examples.evaluation_batch(shape.sequences, index).chunk(0, shape.length);
    heads.add(hidden_of(body, batch), hidden_of(reference_body, batch), batch.targets);
  }
  return heads.result();
}

Divergence compare(Device& device, const StoredModel& model, const StoredModel& reference, const TextSample& sample,
                   const std::function<void()>& poll) {
  const auto hidden_of = [&](const StoredModel& stored) {
    const Graph graph = body_graph(stored.model, sample.shape);
    LayerwisePass pass(device, graph, stored.weights, sample, poll);
    pass.run_through(graph.nodes.size() - 1);
    return pass[graph.outputs.at(kHidden)];
  };
  const std::vector<HostTensor> hidden = hidden_of(model);
  const std::vector<HostTensor> reference_hidden = hidden_of(reference);

  Runtime of_reference(device);
  Runtime of_model(device);
  Heads heads({of_model, model.model, WeightForm::trained}, {of_reference, reference.model, WeightForm::trained},
              sample.shape.precision, model.weights, reference.weights);
  for (size_t index = 0; index < sample.batches.size(); ++index) {
    poll();
    heads.add(hidden[index], reference_hidden[index], sample.batches[index].targets);
  }
  return heads.result();
}

}  // namespace whelp
