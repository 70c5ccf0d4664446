#include <optional>

#include "backends/cpu/attention_head.h"

// Reading the cache bounds decoding, and arithmetic bounds prefill.

namespace whelp::cpu {
namespace {

/// With fewer tokens than this in a sequence, cached attention takes them one at a time.
constexpr int64_t kFewTokens = 8;

/// Where a CachedAttention's tokens are in its cache.
class CacheIndex {
 public:
  CacheIndex(const Instruction& call, int64_t length)
      : positions_(data<int32_t>(call.inputs[op::CachedAttention::kPositions])),
        slots_(data<int32_t>(call.inputs[op::CachedAttention::kSlots])),
        slot_count_(call.inputs[op::CachedAttention::kCache].shape[0]),
        capacity_(call.inputs[op::CachedAttention::kCache].shape[1]),
        length_(length) {}

  /// The first row of the token's slot.
  [[nodiscard]] int64_t first_row(int64_t token) const { return slots_[token / length_] * capacity_; }

  /// How many rows it sees, of which its own is the last; 0 for padding.
  [[nodiscard]] int32_t seen(int64_t token) const {
    const int32_t slot = slots_[token / length_];
    const int32_t position = positions_[token];
    return slot >= 0 && slot < slot_count_ && position >= 0 && position < capacity_ ? position + 1 : 0;
  }

 private:
  const int32_t* positions_;
  const int32_t* slots_;
  int64_t slot_count_, capacity_, length_;
};

/// Each token on its own, straight from the cache. `space` holds its query, its result and its scores.
void decode(const Head& head, const CacheIndex& index, float* space) {
  const AttentionLayout& layout = head.layout;
  const Matrix qkv(head.call.inputs[op::CachedAttention::kQkv]);
  const Matrix cache(head.call.inputs[op::CachedAttention::kCache]);
  const Matrix y(head.call.outputs[0]);
  const Floats query{space};
  const Floats mixed{query.data + layout.head_size};
  const Floats scores{mixed.data + layout.head_size};
  for (int64_t token = head.first_token; token < head.first_token + layout.length; ++token) {
    const int64_t seen = index.seen(token);
    if (seen == 0) {
      y.zero(token, head.column, layout.head_size);
      continue;
    }
    const void* keys = cache.at(index.first_row(token), head.key_column);
    const void* values = cache.at(index.first_row(token), layout.key_width() + head.key_column);
    head.gather(qkv, token, head.column, 1, query);
    layout.simd->f32.narrow(query.data, layout.scale, query.data, layout.head_size);
    std::fill(mixed.data, scores.data + seen, 0.F);
    layout.rows->dot_rows({query, keys, cache.columns(), scores, 1, seen, layout.head_size});
    const float sum = layout.simd->f32.exponentiate(scores.data, scores.data, seen).sum;
    layout.rows->mix_rows({scores, values, cache.columns(), mixed, 1, layout.head_size, seen});
    head.scatter(mixed, 1 / sum, 1, y, token, head.column);
  }
}

void prefill(const Head& head, const CacheIndex& index, const HeadScratch& space) {
  const int64_t length = head.layout.length;
  int32_t most_seen = 0;
  for (int64_t t = 0; t < length; ++t) most_seen = std::max(most_seen, index.seen(head.first_token + t));
  const Matrix cache(head.call.inputs[op::CachedAttention::kCache]);
  space.gather_keys(head, cache, index.first_row(head.first_token), 0, most_seen);

  Range{0, length}.for_each_piece(kQueryBlock, [&](Range tokens) {
    QueryBlock block{};
    for (int64_t q = 0; q < tokens.size(); ++q) block.end_key[q] = index.seen(head.first_token + tokens.begin + q);
    block.end = std::ranges::max(block.end_key);
    space.attend(head, block, tokens, nullptr);
  });
}

}  // namespace

Kernel prepare(const op::CachedAttention& attention, const Instruction& plan, Machine machine) {
  using Op = op::CachedAttention;
  const int64_t tokens = plan.inputs[Op::kQkv].rows();
  const int64_t length = tokens / plan.inputs[Op::kSlots].elements();
  AttentionLayout layout({attention, plan}, plan.inputs[Op::kQkv], length, plan.inputs[Op::kCache].shape[1], machine);
  const auto blocks = length < kFewTokens ? std::nullopt : std::optional<HeadScratch>(layout);
  const Scratch::Arrays single = layout.reserve(1, 2 * layout.head_size + layout.keys);
  // By columns, so that of two tokens with one place in the cache the later always stays.
  const Split storing(machine.threads, 2 * layout.key_width(), tokens, 4 * kLineFloats);

  const auto run = [=](const Instruction& call) {
    const Matrix qkv(call.inputs[Op::kQkv]);
    const Matrix cache(call.inputs[Op::kCache]);
    const CacheIndex index(call, length);
    storing.run([&](int, Range own) {
      for (int64_t token = 0; token < tokens; ++token) {
        if (index.seen(token) == 0) continue;
        const int64_t row = index.first_row(token) + index.seen(token) - 1;
        cache.copy(qkv.at(token, layout.width() + own.begin), row, own.begin, own.size());
      }
    });
    layout.split.for_each([&](int part, int64_t task) {
      const Head head{layout, call, part, task};
      blocks ? prefill(head, index, *blocks) : decode(head, index, single.of(call, part));
    });
  };
  return {run, layout.scratch.bytes()};
}

}  // namespace whelp::cpu
