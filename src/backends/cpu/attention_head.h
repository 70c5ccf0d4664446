#pragma once

#include <cmath>

#include "backends/cpu/kernels.h"

// A thread takes one head of one sequence: it copies the keys and values together as f32, then takes kQueryBlock
// queries at a time against only the keys that they see. So no more than one block's scores exist at once.

namespace whelp::cpu {

/// The sizes, the threads and the scratch of an attention of any kind.
struct AttentionLayout : HeadSizes {
  AttentionLayout(const HeadSizes& sizes, const Operand& qkv, int64_t sequence_length, int64_t most_keys,
                  Machine machine)
      : HeadSizes(sizes),
        simd(machine.simd),
        rows(&simd->rows(qkv.dtype)),
        length(sequence_length),
        keys(most_keys),
        tasks(qkv.rows() / length * heads),
        split(machine.threads, tasks, length * keys * head_size / 4) {}

  /// A matrix for each thread.
  Scratch::Arrays reserve(int64_t row_count, int64_t columns) {
    return scratch.reserve(split.parts(), row_count * columns);
  }

  const Routines* simd;
  const RowRoutines* rows;
  int64_t length;
  int64_t keys;
  /// One for each head of each sequence.
  int64_t tasks;
  /// The length of a head's rows in scratch. What is in the padding reaches only the padding of products.
  int64_t padded = round_up(head_size, kQueryBlock);
  float scale = 1 / std::sqrt(static_cast<float>(head_size));
  Split split;
  Scratch scratch;
};

/// One head of one sequence, on one thread.
struct Head {
  const AttentionLayout& layout;
  const Instruction& call;
  int part;
  int64_t task;
  int64_t sequence = task / layout.heads;
  int index = static_cast<int>(task % layout.heads);
  int64_t first_token = sequence * layout.length;
  /// Among the queries, and among the keys or the values.
  int64_t column = index * layout.head_size;
  int64_t key_column = layout.key_column(index);

  /// A matrix in scratch with a row for each token.
  [[nodiscard]] Floats rows(Scratch::Arrays arrays) const { return {arrays.of(call, part), layout.padded}; }
  /// One with a lane for each query of a block.
  [[nodiscard]] Floats lanes(Scratch::Arrays arrays) const { return {arrays.of(call, part), kQueryBlock}; }

  /// Copies a head's worth of columns, from `start` on, of `count` rows.
  void gather(const Matrix& source, int64_t row, int64_t start, int64_t count, Floats target) const {
    for (int64_t r = 0; r < count; ++r) layout.rows->widen(source.at(row + r, start), target[r], layout.head_size);
  }

  void scatter(Floats source, float factor, int64_t count, const Matrix& target, int64_t row, int64_t start) const {
    for (int64_t r = 0; r < count; ++r) {
      layout.rows->narrow(source[r], factor, target.at(row + r, start), layout.head_size);
    }
  }

  /// result [the block's keys, kQueryBlock] = factor · of_keys · of_queriesᵀ
  void pair_up(const QueryBlock& block, Floats of_keys, Floats of_queries, int64_t count, float factor,
               Floats transposed, Floats result) const {
    for (int64_t d = 0; d < layout.head_size; ++d) {
      for (int64_t q = 0; q < count; ++q) transposed[d][q] = factor * of_queries[q][d];
      std::fill(transposed[d] + count, transposed[d] + kQueryBlock, 0.F);
    }
    layout.simd->multiply(
        {from(block, of_keys), false, transposed, result, span(block), kQueryBlock, layout.head_size});
  }

  /// of_queries = weightsᵀ · of_keys
  void sum_over_keys(const QueryBlock& block, Floats weights, Floats of_keys, int64_t count, Floats of_queries) const {
    layout.simd->multiply({weights, true, from(block, of_keys), of_queries, count, layout.padded, span(block)});
  }

  /// of_keys += weights · of_queries
  void add_to_keys(const QueryBlock& block, Floats weights, Floats of_queries, int64_t count, Floats of_keys) const {
    layout.simd->multiply({weights, false, of_queries, from(block, of_keys), span(block), layout.padded, count, true});
  }

 private:
  static Floats from(const QueryBlock& block, Floats of_keys) { return {of_keys[block.begin], of_keys.stride}; }
  static int64_t span(const QueryBlock& block) { return block.end - block.begin; }
};

/// The scratch that every pass needs, and the forward pass over one block.
struct HeadScratch {
  explicit HeadScratch(AttentionLayout& layout)
      : keys(layout.reserve(layout.keys, layout.padded)),
        values(layout.reserve(layout.keys, layout.padded)),
        queries(layout.reserve(kQueryBlock, layout.padded)),
        transposed(layout.reserve(layout.head_size, kQueryBlock)),
        scores(layout.reserve(layout.keys, kQueryBlock)),
        mixed(layout.reserve(kQueryBlock, layout.padded)) {}

  /// In a row of `source`, the keys start at `offset` and the values follow.
  void gather_keys(const Head& head, const Matrix& source, int64_t row, int64_t offset, int64_t count) const {
    head.gather(source, row, offset + head.key_column, count, head.rows(keys));
    head.gather(source, row, offset + head.layout.key_width() + head.key_column, count, head.rows(values));
  }

  void score(const Head& head, const QueryBlock& block, Range tokens) const {
    head.gather(Matrix(head.call.inputs[0]), head.first_token + tokens.begin, head.column, tokens.size(),
                head.rows(queries));
    head.pair_up(block, head.rows(keys), head.rows(queries), tokens.size(), head.layout.scale, head.lanes(transposed),
                 head.lanes(scores));
  }

  /// Writes the block's part of y, and of log_sums unless that is null.
  void attend(const Head& head, const QueryBlock& block, Range tokens, float* log_sums) const {
    const AttentionLayout& layout = head.layout;
    PerQuery<float> tops;
    PerQuery<float> sums;
    score(head, block, tokens);
    layout.simd->softmax(block, head.lanes(scores).data, tops, sums);
    head.sum_over_keys(block, head.lanes(scores), head.rows(values), tokens.size(), head.rows(mixed));

    const Matrix y(head.call.outputs[0]);
    const Floats result = head.rows(mixed);
    for (int64_t q = 0; q < tokens.size(); ++q) {
      const int64_t token = head.first_token + tokens.begin + q;
      if (block.end_key[q] == 0) {
        y.zero(token, head.column, layout.head_size);
      } else {
        layout.rows->narrow(result[q], 1 / sums[q], y.at(token, head.column), layout.head_size);
      }
      if (log_sums != nullptr) log_sums[q] = tops[q] + std::log(sums[q]);
    }
  }

  Scratch::Arrays keys, values, queries, transposed, scores, mixed;
};

}  // namespace whelp::cpu
