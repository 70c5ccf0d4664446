#include "backends/cpu/attention_head.h"

// Arithmetic bounds these: two products forward, and five backward, where the scores are computed again.

namespace whelp::cpu {
namespace {

/// The lanes past the last token see nothing.
QueryBlock causal_block(const Head& head, const DropoutSite& dropout, Range tokens) {
  const int32_t* positions = data<int32_t>(head.call.inputs[op::Attention::kPositions]);
  const DropoutKey* key = data<DropoutKey>(head.call.inputs[op::Attention::kKey]);
  QueryBlock block{.begin = static_cast<int32_t>(tokens.begin),
                   .end = static_cast<int32_t>(tokens.end),
                   .kept_scale = dropout.scale()};
  for (int64_t q = 0; q < tokens.size(); ++q) {
    const auto t = static_cast<int32_t>(tokens.begin + q);
    block.first_key[q] = positions != nullptr ? t - std::clamp(positions[head.first_token + t], 0, t) : 0;
    block.end_key[q] = t + 1;
    block.begin = std::min(block.begin, block.first_key[q]);
    if (!dropout.active()) continue;
    const DropoutRow mask = dropout.row(*key, head.first_token + t, head.index);
    block.offset[q] = mask.offset;
    block.salt[q] = mask.salt;
    block.threshold = mask.threshold;
  }
  return block;
}

}  // namespace

Kernel prepare(const op::Attention& attention, const Instruction& plan, Machine machine) {
  using Op = op::Attention;
  AttentionLayout layout(plan.inputs[Op::kQkv], attention.heads, attention.length, attention.length, machine);
  const HeadScratch space(layout);
  const auto run = [=](const Instruction& call) {
    layout.split.for_each([&](int part, int64_t task) {
      const Head head{layout, call, part, task};
      float* log_sums = data<float>(call.outputs[Op::kLogSums]) + task * layout.length;
      space.gather_keys(head, Matrix(call.inputs[Op::kQkv]), head.first_token, layout.width, layout.length);
      Range{0, layout.length}.for_each_piece(kQueryBlock, [&](Range tokens) {
        space.attend(head, causal_block(head, attention.dropout, tokens), tokens, log_sums + tokens.begin);
      });
    });
  };
  return {run, layout.scratch.bytes()};
}

Kernel prepare(const op::AttentionGrad& grad, const Instruction& plan, Machine machine) {
  using Op = op::AttentionGrad;
  const int64_t length = grad.attention.length;
  AttentionLayout layout(plan.inputs[Op::kQkv], grad.attention.heads, length, length, machine);
  const HeadScratch space(layout);
  const Scratch::Arrays key_gradients = layout.reserve(length, layout.padded);
  const Scratch::Arrays value_gradients = layout.reserve(length, layout.padded);
  const Scratch::Arrays score_gradients = layout.reserve(length, kQueryBlock);

  const auto run = [=](const Instruction& call) {
    const Matrix dqkv(call.outputs[0]);
    layout.split.for_each([&](int part, int64_t task) {
      const Head head{layout, call, part, task};
      const Floats dkeys = head.rows(key_gradients);
      const Floats dvalues = head.rows(value_gradients);
      const Floats dscores = head.lanes(score_gradients);
      const Floats probabilities = head.lanes(space.scores);
      const Floats dy = head.rows(space.mixed);
      const Floats dqueries = dy;  // once that has been used
      space.gather_keys(head, Matrix(call.inputs[Op::kQkv]), head.first_token, layout.width, length);
      std::fill(dkeys[0], dkeys[length], 0.F);
      std::fill(dvalues[0], dvalues[length], 0.F);

      Range{0, length}.for_each_piece(kQueryBlock, [&](Range tokens) {
        const int64_t count = tokens.size();
        const QueryBlock block = causal_block(head, grad.attention.dropout, tokens);
        PerQuery<float> log_sums{};
        std::copy_n(data<float>(call.inputs[Op::kLogSums]) + task * length + tokens.begin, count, log_sums.begin());

        space.score(head, block, tokens);
        head.gather(Matrix(call.inputs[Op::kDy]), head.first_token + tokens.begin, 0, count, dy);
        head.pair_up(block, head.rows(space.values), dy, count, 1, head.lanes(space.transposed), dscores);
        layout.simd->softmax_grad(block, log_sums, probabilities.data, dscores.data);
        head.add_to_keys(block, probabilities, dy, count, dvalues);
        head.add_to_keys(block, dscores, head.rows(space.queries), count, dkeys);
        head.sum_over_keys(block, dscores, head.rows(space.keys), count, dqueries);
        head.scatter(dqueries, layout.scale, count, dqkv, head.first_token + tokens.begin, 0);
      });
      head.scatter(dkeys, layout.scale, length, dqkv, head.first_token, layout.width);
      head.scatter(dvalues, 1, length, dqkv, head.first_token, 2 * layout.width);
    });
  };
  return {run, layout.scratch.bytes()};
}

}  // namespace whelp::cpu
