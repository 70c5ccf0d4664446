#include "models/loss.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"

namespace whelp {
namespace {

/// With a vocabulary of 150,000 in 16 bits that is 4,096 tokens. More gain nothing, and fewer read the head more often.
constexpr int64_t kUsualLogitBytes = int64_t{5} << 28;
/// Where every token has a label, chunks cost a little time and save only memory.
constexpr int64_t kMostWholeLogitBytes = int64_t{4} << 30;
constexpr int64_t kLeastChunkTokens = 16;
/// Each is half the one before. They bound the padding of a pass's last chunk.
constexpr int kChunkSizes = 4;

/// The ports of a stage's chunk. Its rows are the tokens' indices, and −1 is padding.
std::string rows_port(size_t stage) { return fmt::format("rows.{}", stage); }
std::string targets_port(size_t stage) { return fmt::format("{}.{}", port::kTargets, stage); }
std::string loss_port(size_t stage) { return fmt::format("{}.{}", port::kLoss, stage); }

/// Calls after_loss(the loss, the index of the stage's first node) at the end of each repeating stage.
template <typename AfterLoss>
void add_chunks(const OutputHead& head, const LossShape& shape, AfterLoss after_loss) {
  Graph& graph = head.hidden.graph();
  const int64_t largest = largest_chunk(shape.chunk_tokens, head.hidden.rows());
  for (size_t stage = 1; stage <= kChunkSizes; ++stage) {
    const TensorType per_token{DType::i32, {largest >> (stage - 1)}};
    if (stage > 1 && per_token.elements() < kLeastChunkTokens) break;
    graph.append(op::NextStage{.repeats = true}, {}, {});
    const size_t first_node = graph.nodes.size();
    const Value logits = head.raw_logits(embedding(head.hidden, graph.input(rows_port(stage), per_token)));
    const Loss loss = cross_entropy(logits, graph.input(targets_port(stage), per_token), shape.classes, head.soft_cap);
    graph.output(loss_port(stage), shape.per_token ? loss.per_token : loss.total);
    after_loss(loss.total, first_node);
  }
  graph.append(op::NextStage{}, {}, {});
}

std::vector<int32_t> padded_part(std::span<const int32_t> values, int64_t first, int64_t count) {
  std::vector<int32_t> part(count, -1);
  std::copy_n(values.begin() + first, std::min(count, std::ssize(values) - first), part.begin());
  return part;
}

}  // namespace

int64_t chunk_tokens_within(int64_t bytes, int64_t classes, DType precision) {
  const int64_t most = std::max(bytes / (classes * size_of(precision)), kLeastChunkTokens);
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(most)));
}

int64_t usual_chunk_tokens(int64_t tokens, int64_t classes, DType precision, bool has_loss_mask) {
  if (!has_loss_mask && tokens * classes * size_of(precision) <= kMostWholeLogitBytes) return 0;
  return chunk_tokens_within(kUsualLogitBytes, classes, precision);
}

int64_t largest_chunk(int64_t chunk_tokens, int64_t tokens) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::min(chunk_tokens, tokens))));
}

Loss add_whole_loss(Value logits, int64_t classes, float soft_cap) {
  Graph& graph = logits.graph();
  const Loss loss =
      cross_entropy(logits, graph.input(port::kTargets, {DType::i32, {logits.rows()}}), classes, soft_cap);
  graph.output(port::kLoss, loss.total);
  return loss;
}

void add_loss(const OutputHead& head, const LossShape& shape) {
  if (shape.chunk_tokens != 0) return add_chunks(head, shape, [](Value, size_t) {});
  add_whole_loss(head.raw_logits(head.hidden), shape.classes, head.soft_cap);
}

std::vector<Value> add_loss_and_gradients(const OutputHead& head, const LossShape& shape, Value seed,
                                          std::span<const Value> sources, std::span<const Value> sums_so_far,
                                          const Seeded& auxiliary) {
  if (shape.chunk_tokens == 0) {
    const Loss loss = add_whole_loss(head.raw_logits(head.hidden), shape.classes, head.soft_cap);
    return differentiate({{loss.total, seed}, auxiliary}, sources, sums_so_far);
  }

  Graph& graph = head.hidden.graph();
  std::vector<Value> sums(sums_so_far.begin(), sums_so_far.end());
  sums.resize(sources.size());
  std::vector ends{head.hidden};
  std::vector totals{zeros(graph, head.hidden.type())};
  std::vector<size_t> trained;  // the head's matrices among the sources
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!head.reads(sources[i])) continue;
    trained.push_back(i);
    ends.push_back(sources[i]);
    totals.push_back(sums[i] ? sums[i] : zeros(graph, {full_precision(head.hidden.dtype()), sources[i].type().shape}));
  }
  add_chunks(head, shape, [&](Value loss, size_t first_node) {
    const std::vector<Value> terms = differentiate(loss, seed, ends, {}, first_node);
    for (size_t i = 0; i < terms.size(); ++i) totals[i] = accumulate_into(totals[i], terms[i]);
  });
  for (size_t i = 0; i < trained.size(); ++i) sums[trained[i]] = totals[i + 1];
  return differentiate({{head.hidden, totals.front()}, auxiliary}, sources, sums);
}

std::vector<PendingTensor> run_with_targets(Executable& executable, std::span<const int32_t> targets,
                                            std::vector<size_t>* stages) {
  std::vector<PendingTensor> losses;
  const auto run = [&](size_t stage) {
    executable.run_stage(stage);
    if (stages != nullptr) stages->push_back(stage);
  };
  const size_t last_stage = executable.stages() - 1;
  if (last_stage == 0) {
    executable.write(port::kTargets, targets);
    run(0);
    losses.push_back(executable.read(port::kLoss));
    return losses;
  }

  run(0);
  std::vector<int32_t> rows;
  std::vector<int32_t> labels;
  for (int32_t row = 0; row < std::ssize(targets); ++row) {
    if (targets[row] < 0) continue;
    rows.push_back(row);
    labels.push_back(targets[row]);
  }
  const auto tokens_of = [&](size_t stage) { return executable.input_type(rows_port(stage)).elements(); };
  const int64_t padded = round_up(std::ssize(rows), tokens_of(last_stage - 1));
  int64_t done = 0;
  for (size_t stage = 1; stage < last_stage; ++stage) {
    for (const int64_t tokens = tokens_of(stage); done + tokens <= padded; done += tokens) {
      executable.write<int32_t>(rows_port(stage), padded_part(rows, done, tokens));
      executable.write<int32_t>(targets_port(stage), padded_part(labels, done, tokens));
      run(stage);
      losses.push_back(executable.read(loss_port(stage)));
    }
  }
  run(last_stage);
  return losses;
}

}  // namespace whelp
