#pragma once

#include "backends/cuda/runtime/vectors.cuh"

namespace whelp::cuda {

/// What op::Rotary does to one token's queries, or to its keys.
struct TokenRope {
  /// Both times the scale. A sign of −1 rotates back.
  __device__ float2 cosine_and_sine_of(int pair, float sign) const {
    const float2 unit = cosine_and_sine(turns[pair], position, sign);
    return {scale * unit.x, scale * unit.y};
  }

  const uint64_t* turns;
  int32_t position;
  float scale;
};

/// An op::Rotary as a kernel's argument, whose table is op::rope_turns with so many `entries`.
struct RopeArguments {
  RopeArguments(const op::Rotary& rotary, int table_entries, const Operand& of_tokens, const Operand& of_texts)
      : pairs(rotary),
        entries(table_entries),
        original_context(rotary.original_context),
        scale(rotary.scale),
        query_growth(rotary.query_growth),
        positions(pointer<int32_t>(of_tokens)),
        lengths(pointer<int32_t>(of_texts)) {}

  /// `position` is the token's entry of `positions`.
  __device__ TokenRope at(const uint64_t* table, int64_t token, int32_t position, bool for_queries) const {
    position = max(position, 0);
    const bool is_past = position >= original_context;
    const bool is_long = is_past || (lengths != nullptr && lengths[token] > original_context);
    TokenRope rope{is_long ? table + entries : table, position, scale};
    if (is_past && for_queries) {
      const int32_t contexts = position / original_context;
      rope.scale *= 1 + query_growth * __logf(static_cast<float>(1 + contexts));
    }
    return rope;
  }

  op::HeadPairs pairs;
  int entries;
  int32_t original_context;
  float scale, query_growth;
  const int32_t *positions, *lengths;
};

}  // namespace whelp::cuda
