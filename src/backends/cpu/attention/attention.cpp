#include "backends/cpu/attention/attention_head.h"

// Compute-bound: two matmuls forward, and five backward, where the scores are computed again.

namespace whelp::cpu {
namespace {

/// The lanes past the last token see nothing.
QueryBlock causal_block(const Head& head, const op::Attention& attention, Range tokens) {
  const DropoutSite& dropout = attention.dropout;
  const int32_t* positions = data<int32_t>(head.call.inputs[op::Attention::kPositions]);
  const DropoutKey* key = data<DropoutKey>(head.call.inputs[op::Attention::kKey]);
  QueryBlock block{.begin = static_cast<int32_t>(tokens.begin),
                   .end = static_cast<int32_t>(tokens.end),
                   .kept_scale = dropout.scale()};
  for (int64_t q = 0; q < tokens.size(); ++q) {
    const auto t = static_cast<int32_t>(tokens.begin + q);
    block.first_key[q] = attention.first_key(t, positions != nullptr ? positions[head.first_token + t] : t);
    block.end_key[q] = t + 1;
    block.begin = std::min(block.begin, block.first_key[q] / 2 * 2);
    if (!dropout.active()) continue;
    const DropoutRow mask = dropout.row(*key, head.first_token + t, head.index);
    block.offset[q] = mask.offset;
    block.salt[q] = mask.salt;
    block.threshold = mask.threshold;
  }
  return block;
}

/// The gradients of the keys, or of the values. A head that has them to itself stores them at once. Otherwise every
/// head keeps its own until all are done, so that each is still a task and a group adds up in the order of its heads.
class KeyGradients {
 public:
  /// They go to dqkv, from the column `start` on.
  KeyGradients(AttentionLayout& layout, int64_t start, float factor, Machine machine)
      : shared_(layout.group > 1),
        start_(start),
        factor_(factor),
        sums_(layout.scratch.reserve(shared_ ? static_cast<int>(layout.tasks) : layout.split.parts(),
                                     layout.length * layout.padded)),
        rows_(machine.threads, layout.tasks / layout.group * layout.length, layout.group * layout.head_size) {}

  /// A head's sums, set to 0.
  [[nodiscard]] Floats start(const Head& head) const {
    const Floats sums = of(head);
    std::fill(sums[0], sums[head.layout.length], 0.F);
    return sums;
  }

  void finish_head(const Head& head) const {
    if (!shared_) store(head, {0, head.layout.length});
  }

  void finish_groups(const AttentionLayout& layout, const Instruction& call) const {
    if (!shared_) return;
    rows_.for_each([&](int part, int64_t row) {
      const Head first{layout, call, part, row / layout.length * layout.group};
      const int64_t t = row % layout.length;
      for (int other = 1; other < layout.group; ++other) {
        layout.simd->f32.add_to(of({layout, call, part, first.task + other})[t], of(first)[t], layout.head_size);
      }
      store(first, {t, t + 1});
    });
  }

 private:
  [[nodiscard]] Floats of(const Head& head) const {
    return {sums_.of(head.call, shared_ ? static_cast<int>(head.task) : head.part), head.layout.padded};
  }

  void store(const Head& head, Range tokens) const {
    head.scatter({of(head)[tokens.begin], head.layout.padded}, factor_, tokens.size(), Matrix(head.call.outputs[0]),
                 head.first_token + tokens.begin, start_ + head.kv_column);
  }

  bool shared_;
  int64_t start_;
  float factor_;
  Scratch::Arrays sums_;
  Split rows_;
};

}  // namespace

Kernel prepare(const op::Attention& attention, const Instruction& plan, Machine machine) {
  using Op = op::Attention;
  AttentionLayout layout({attention, plan}, plan.inputs[Op::kQkv], attention.length, attention.length, machine);
  const HeadScratch space(layout);
  const auto run = [=](const Instruction& call) {
    layout.split.for_each([&](int part, int64_t task) {
      const Head head{layout, call, part, task};
      float* log_sums = data<float>(call.outputs[Op::kLogSums]) + task * layout.length;
      space.gather_keys(head, Matrix(call.inputs[Op::kQkv]), head.first_token, layout.width(), {0, layout.length});
      Range{0, layout.length}.for_each_piece(kQueryBlock, [&](Range tokens) {
        space.attend(head, causal_block(head, attention, tokens), tokens, log_sums + tokens.begin);
      });
    });
  };
  return {run, layout.scratch.bytes()};
}

Kernel prepare(const op::AttentionGrad& grad, const Instruction& plan, Machine machine) {
  using Op = op::AttentionGrad;
  const int64_t length = grad.attention.length;
  AttentionLayout layout({grad.attention, plan}, plan.inputs[Op::kQkv], length, length, machine);
  const HeadScratch space(layout);
  const KeyGradients key_gradients(layout, layout.width(), layout.scale, machine);
  const KeyGradients value_gradients(layout, layout.width() + layout.kv_width(), 1, machine);
  const Scratch::Arrays score_gradients = layout.reserve(length, kQueryBlock);
  // The keys are summed both ways, which only pairs make a difference to.
  const bool gathers_keys_twice = layout.pairs != nullptr;
  const Scratch::Arrays summed_keys =
      gathers_keys_twice ? layout.reserve(layout.places(length), layout.padded) : space.keys;

  const auto run = [=](const Instruction& call) {
    const Matrix qkv(call.inputs[Op::kQkv]);
    const Matrix dy(call.inputs[Op::kDy]);
    const Matrix dqkv(call.outputs[0]);
    layout.split.for_each([&](int part, int64_t task) {
      const Head head{layout, call, part, task};
      const Floats dkeys = key_gradients.start(head);
      const Floats dvalues = value_gradients.start(head);
      const Floats dscores = head.lanes(score_gradients);
      const Floats probabilities = head.lanes(space.scores);
      const Floats dqueries = head.rows(space.mixed);
      const int64_t key_start = layout.width() + head.kv_column;
      head.gather_for_column_sums(qkv, head.first_token, key_start, length, head.rows(space.keys));
      head.gather_for_column_sums(qkv, head.first_token, key_start + layout.kv_width(), length,
                                  head.rows(space.values));
      if (gathers_keys_twice)
        head.gather_for_token_sums(qkv, head.first_token, key_start, length, head.rows(summed_keys));

      Range{0, length}.for_each_piece(kQueryBlock, [&](Range tokens) {
        const int64_t count = tokens.size();
        const QueryBlock block = causal_block(head, grad.attention, tokens);
        PerQuery<float> log_sums{};
        std::copy_n(data<float>(call.inputs[Op::kLogSums]) + task * length + tokens.begin, count, log_sums.begin());

        space.score(head, block, tokens);
        space.compare(head, block, head.rows(space.values), dy, tokens, 1, dscores);
        layout.simd->softmax_grad(block, log_sums, probabilities.data, dscores.data);
        space.add_to_keys(head, block, probabilities, dy, tokens, dvalues);
        space.add_to_keys(head, block, dscores, qkv, tokens, dkeys);
        space.sum_over_keys(head, block, dscores, head.rows(summed_keys), count, dqueries);
        head.scatter(dqueries, layout.scale, count, dqkv, head.first_token + tokens.begin, head.column);
      });
      key_gradients.finish_head(head);
      value_gradients.finish_head(head);
    });
    key_gradients.finish_groups(layout, call);
    value_gradients.finish_groups(layout, call);
  };
  return {run, layout.scratch.bytes()};
}

}  // namespace whelp::cpu
