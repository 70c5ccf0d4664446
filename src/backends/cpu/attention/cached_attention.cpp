#include <optional>

#include "backends/cpu/attention/attention_head.h"
#include "backends/cpu/simd/decoding.h"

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

/// Each token on its own. The threads share out its keys and not its heads, so that each reads one stretch of memory,
/// and all have as much to do however long the sequences are. Their results are then merged.
class Decoder {
 public:
  Decoder(AttentionLayout& layout, const Operand& qkv, Machine machine)
      : scan_(machine.decoding->of(qkv.dtype).scan_cache),
        tokens_(qkv.rows()),
        scanning_(machine.threads, layout.keys, tokens_ * layout.width(), kLeastKeys),
        merging_(machine.threads, tokens_, scanning_.parts() * layout.width()),
        queries_(layout.scratch.reserve(scanning_.parts(), layout.width())),
        partials_(layout.scratch.reserve(scanning_.parts(), tokens_ * partial_size(layout))) {}

  void operator()(const AttentionLayout& layout, const Instruction& call, const CacheIndex& index) const {
    const Matrix qkv(call.inputs[op::CachedAttention::kQkv]);
    const Matrix cache(call.inputs[op::CachedAttention::kCache]);
    const Matrix y(call.outputs[0]);
    scanning_.run([&](int part, Range) {
      float* queries = queries_.of(call, part);
      for (int64_t token = 0; token < tokens_; ++token) {
        if (index.seen(token) == 0) continue;
        const Range keys = Range{0, index.seen(token)}.part(part, scanning_.parts(), 4);
        layout.rows->widen(qkv.at(token), queries, layout.width());
        layout.simd->f32.scale(queries, layout.scale, queries, layout.width());
        scan_({queries, cache.at(index.first_row(token) + keys.begin), keys.size(), layout.heads, layout.group,
               layout.head_size, partial(layout, call, part, token)});
      }
    });
    merging_.for_each([&](int, int64_t token) {
      if (index.seen(token) == 0) return y.zero(token, 0, layout.width());
      for (int head = 0; head < layout.heads; ++head) merge(layout, call, token, head, y);
    });
  }

 private:
  /// A cache with fewer rows than this for each thread is read by fewer threads.
  static constexpr int64_t kLeastKeys = 32;

  static int64_t partial_size(const HeadSizes& sizes) {
    return round_up(sizes.width() + 2 * int64_t{sizes.heads}, kLineFloats);
  }

  [[nodiscard]] PartialAttention partial(const HeadSizes& sizes, const Instruction& call, int part,
                                         int64_t token) const {
    float* mixed = partials_.of(call, part) + token * partial_size(sizes);
    return {.tops = mixed + sizes.width(), .sums = mixed + sizes.width() + sizes.heads, .mixed = mixed};
  }

  void merge(const AttentionLayout& layout, const Instruction& call, int64_t token, int head, const Matrix& y) const {
    const int64_t column = head * layout.head_size;
    const PartialAttention first = partial(layout, call, 0, token);
    float top = first.tops[head];
    for (int part = 1; part < scanning_.parts(); ++part)
      top = std::max(top, partial(layout, call, part, token).tops[head]);

    float* mixed = first.mixed + column;
    float sum = 0;
    for (int part = 0; part < scanning_.parts(); ++part) {
      const PartialAttention own = partial(layout, call, part, token);
      const float share = std::exp(own.tops[head] - top);
      sum += share * own.sums[head];
      layout.simd->f32.blend(own.mixed + column, share, part == 0 ? nullptr : mixed, 1, mixed, layout.head_size);
    }
    layout.rows->narrow(mixed, 1 / sum, y.at(token, column), layout.head_size);
  }

  void (*scan_)(CacheScan);
  int64_t tokens_;
  Split scanning_, merging_;
  Scratch::Arrays queries_, partials_;
};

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
  const auto decode = blocks ? std::nullopt : std::make_optional<Decoder>(layout, plan.inputs[Op::kQkv], machine);
  // By columns, so that of two tokens with one place in the cache the later always stays.
  const Split storing(machine.threads, 2 * layout.kv_width(), tokens, 4 * kLineFloats);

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
    if (decode) return (*decode)(layout, call, index);
    layout.split.for_each([&](int part, int64_t task) { prefill({layout, call, part, task}, index, *blocks); });
  };
  return {run, layout.scratch.bytes()};
}

}  // namespace whelp::cpu
