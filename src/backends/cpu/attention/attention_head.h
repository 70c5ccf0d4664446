#pragma once

#include <cmath>
#include <cstring>

#include "backends/cpu/runtime/kernels.h"
#include "backends/cpu/simd/pairs.h"

// A thread takes one head of one sequence: it copies the keys and values together, then takes kQueryBlock queries at a
// time against only the keys that they see. So no more than one block's scores exist at once.
//
// The matmuls' operands are f32, or pairs of bf16 where the chip is faster with those. Pairs lie along a matmul's
// sum, so what is summed over a head's columns is gathered in one way, and what is summed over tokens in another.

namespace whelp::cpu {

/// The sizes, the threads and the scratch of an attention of any kind.
struct AttentionLayout : HeadSizes {
  AttentionLayout(const HeadSizes& sizes, const Operand& qkv, int64_t sequence_length, int64_t most_keys,
                  Machine machine)
      : HeadSizes(sizes),
        simd(machine.simd),
        rows(&simd->rows(qkv.dtype)),
        pairs(qkv.dtype == DType::bf16 && head_size % 2 == 0 ? machine.pairs : nullptr),
        multiply(pairs != nullptr ? pairs->multiply : simd->multiply),
        length(sequence_length),
        keys(most_keys),
        tasks(qkv.rows() / length * heads),
        split(machine.threads, tasks, length * keys * head_size / 4) {}

  /// A matrix for each thread.
  Scratch::Arrays reserve(int64_t row_count, int64_t columns) {
    return scratch.reserve(split.parts(), row_count * columns);
  }

  /// How many places so many terms of a sum take in an operand.
  [[nodiscard]] int64_t places(int64_t terms) const { return pairs != nullptr ? ceil_div(terms, 2) : terms; }

  const Routines* simd;
  const RowRoutines* rows;
  /// Null if the matmuls are of f32.
  const PairRoutines* pairs;
  void (*multiply)(SmallGemm);
  int64_t length;
  int64_t keys;
  /// One for each head of each sequence.
  int64_t tasks;
  /// The length of a head's rows in scratch. What is in the padding reaches only the padding of matmuls.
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
  int64_t kv_column = layout.kv_column(index);

  /// A matrix in scratch with a row for each token.
  [[nodiscard]] Floats rows(Scratch::Arrays arrays) const { return {arrays.of(call, part), layout.padded}; }
  /// One with a lane for each query of a block.
  [[nodiscard]] Floats lanes(Scratch::Arrays arrays) const { return {arrays.of(call, part), kQueryBlock}; }

  /// These copy a head's worth of columns, from `start` on, of `count` rows.
  void gather_for_column_sums(const Matrix& source, int64_t row, int64_t start, int64_t count, Floats target) const {
    if (layout.pairs == nullptr) return widen(source, row, start, count, target);
    const int64_t bytes = layout.head_size * size_of(DType::bf16);
    for (int64_t r = 0; r < count; ++r) std::memcpy(target[r], source.at(row + r, start), bytes);
  }

  void gather_for_token_sums(const Matrix& source, int64_t row, int64_t start, int64_t count, Floats target) const {
    if (layout.pairs == nullptr) return widen(source, row, start, count, target);
    layout.pairs->pair_bf16_rows(source.at(row, start), source.columns(), count, layout.head_size, target);
  }

  void scatter(Floats source, float factor, int64_t count, const Matrix& target, int64_t row, int64_t start) const {
    for (int64_t r = 0; r < count; ++r) {
      layout.rows->narrow(source[r], factor, target.at(row + r, start), layout.head_size);
    }
  }

 private:
  void widen(const Matrix& source, int64_t row, int64_t start, int64_t count, Floats target) const {
    for (int64_t r = 0; r < count; ++r) layout.rows->widen(source.at(row + r, start), target[r], layout.head_size);
  }
};

/// The scratch that every pass needs, the matmuls of one block, and its forward pass. A block begins at an even key.
struct HeadScratch {
  explicit HeadScratch(AttentionLayout& layout)
      : keys(layout.reserve(layout.keys, layout.padded)),
        values(layout.reserve(layout.keys, layout.padded)),
        queries(layout.reserve(kQueryBlock, layout.padded)),
        transposed(layout.reserve(layout.head_size, kQueryBlock)),
        scores(layout.reserve(layout.keys, kQueryBlock)),
        paired_weights(layout.reserve(layout.pairs != nullptr ? layout.places(layout.keys) : 0, kQueryBlock)),
        mixed(layout.reserve(kQueryBlock, layout.padded)) {}

  /// For the forward pass: some keys, from an even one on, whose first lies in `row` of `source`. In such a row the
  /// keys start at `offset`, and the values follow.
  void gather_keys(const Head& head, const Matrix& source, int64_t row, int64_t offset, Range some) const {
    const int64_t start = offset + head.kv_column;
    head.gather_for_column_sums(source, row, start, some.size(), from(some.begin, head.rows(keys)));
    head.gather_for_token_sums(source, row, start + head.layout.kv_width(), some.size(),
                               from(head.layout.places(some.begin), head.rows(values)));
  }

  /// result [the block's keys, kQueryBlock] = factor · of_keys · (the head's part of some tokens of `source`)ᵀ
  void compare(const Head& head, const QueryBlock& block, Floats of_keys, const Matrix& source, Range tokens,
               float factor, Floats result) const {
    const int64_t depth = head.layout.places(head.layout.head_size);
    const Floats by_query = head.rows(queries);
    const Floats by_column = head.lanes(transposed);
    head.gather_for_column_sums(source, head.first_token + tokens.begin, head.column, tokens.size(), by_query);
    for (int64_t d = 0; d < depth; ++d) {
      for (int64_t q = 0; q < tokens.size(); ++q) by_column[d][q] = by_query[q][d];
      std::fill(by_column[d] + tokens.size(), by_column[d] + kQueryBlock, 0.F);
    }
    head.layout.multiply(
        {from(block.begin, of_keys), false, by_column, result, span(block), kQueryBlock, depth, false, factor});
  }

  void score(const Head& head, const QueryBlock& block, Range tokens) const {
    compare(head, block, head.rows(keys), Matrix(head.call.inputs[0]), tokens, head.layout.scale, head.lanes(scores));
  }

  /// of_queries = weightsᵀ · of_keys
  void sum_over_keys(const Head& head, const QueryBlock& block, Floats weights, Floats of_keys, int64_t count,
                     Floats of_queries) const {
    const AttentionLayout& layout = head.layout;
    if (layout.pairs != nullptr) {
      layout.pairs->pair_f32_rows(weights.data, kQueryBlock, span(block), kQueryBlock, head.lanes(paired_weights));
      weights = head.lanes(paired_weights);
    }
    layout.multiply({weights, true, from(layout.places(block.begin), of_keys), of_queries, count, layout.padded,
                     layout.places(span(block))});
  }

  /// of_keys += weights · (the head's part of some tokens of `source`)
  void add_to_keys(const Head& head, const QueryBlock& block, Floats weights, const Matrix& source, Range tokens,
                   Floats of_keys) const {
    const AttentionLayout& layout = head.layout;
    if (layout.pairs != nullptr) {
      float* paired = head.lanes(paired_weights).data;
      layout.pairs->pair_columns(weights.data, paired, span(block) * kQueryBlock);
      weights = {paired, layout.places(kQueryBlock)};
    }
    head.gather_for_token_sums(source, head.first_token + tokens.begin, head.column, tokens.size(), head.rows(queries));
    layout.multiply({weights, false, head.rows(queries), from(block.begin, of_keys), span(block), layout.padded,
                     layout.places(tokens.size()), true});
  }

  /// Writes the block's part of y, and of log_sums unless that is null.
  void attend(const Head& head, const QueryBlock& block, Range tokens, float* log_sums) const {
    const AttentionLayout& layout = head.layout;
    PerQuery<float> tops;
    PerQuery<float> sums;
    score(head, block, tokens);
    layout.simd->softmax(block, head.lanes(scores).data, tops, sums);
    sum_over_keys(head, block, head.lanes(scores), head.rows(values), tokens.size(), head.rows(mixed));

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

  Scratch::Arrays keys, values, queries, transposed, scores, paired_weights, mixed;

 private:
  static Floats from(int64_t row, Floats matrix) { return {matrix[row], matrix.stride}; }
  static int64_t span(const QueryBlock& block) { return block.end - block.begin; }
};

}  // namespace whelp::cpu
