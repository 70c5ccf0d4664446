#include <optional>

#include "backends/cpu/attention/attention_head.h"
#include "backends/cpu/simd/decoding.h"

// Reading the cache bounds decoding, and arithmetic bounds prefill.

namespace whelp::cpu {
namespace {

/// With fewer tokens than this in a sequence, cached attention takes them one at a time.
constexpr int64_t kFewTokens = 8;

constexpr int64_t kBlockTokens = op::CachedAttention::kBlockTokens;

/// Where a CachedAttention's tokens are in its pool.
class CacheIndex {
 public:
  CacheIndex(const op::CachedAttention& attention, const Instruction& call, int64_t length)
      : attention_(attention),
        positions_(data<int32_t>(call.inputs[op::CachedAttention::kPositions])),
        tables_(data<int32_t>(call.inputs[op::CachedAttention::kBlockTables])),
        table_blocks_(call.inputs[op::CachedAttention::kBlockTables].columns()),
        pool_rows_(call.inputs[op::CachedAttention::kPool].rows()),
        length_(length) {}

  [[nodiscard]] const int32_t* table(int64_t token) const { return tables_ + token / length_ * table_blocks_; }

  /// Of a position in the token's sequence.
  [[nodiscard]] int64_t row(int64_t token, int64_t position) const {
    return table(token)[position / kBlockTokens] * kBlockTokens + position % kBlockTokens;
  }

  /// The positions that it sees, of which its own is the last; none for padding.
  [[nodiscard]] Range seen(int64_t token) const {
    const int32_t position = positions_[token];
    if (position < 0 || position / kBlockTokens >= table_blocks_) return {};
    const int64_t own = row(token, position);
    return own >= 0 && own < pool_rows_ ? Range{attention_.first_key(position), position + 1} : Range{};
  }

  /// What any of some tokens sees, widened to begin at an even position.
  [[nodiscard]] Range seen_by_any(int64_t first_token, int64_t count) const {
    Range all{};
    for (int64_t token = first_token; token < first_token + count; ++token) {
      const Range own = seen(token);
      if (own.end == 0) continue;
      all = all.end == 0 ? own : Range{std::min(all.begin, own.begin), std::max(all.end, own.end)};
    }
    return {all.begin / 2 * 2, all.end};
  }

 private:
  op::CachedAttention attention_;
  const int32_t* positions_;
  const int32_t* tables_;
  int64_t table_blocks_, pool_rows_, length_;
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
    const Matrix pool(call.inputs[op::CachedAttention::kPool]);
    const Matrix y(call.outputs[0]);
    scanning_.run([&](int part, Range) {
      float* queries = queries_.of(call, part);
      for (int64_t token = 0; token < tokens_; ++token) {
        if (index.seen(token).end == 0) continue;
        const Range keys = index.seen(token).part(part, scanning_.parts(), 4);
        layout.rows->widen(qkv.at(token), queries, layout.width());
        layout.simd->f32.blend(queries, layout.scale, nullptr, 0, queries, layout.width());
        scan_({queries, pool.at(0), index.table(token), keys.begin, keys.end, layout.heads, layout.group,
               layout.head_size, partial(layout, call, part, token)});
      }
    });
    merging_.for_each([&](int, int64_t token) {
      if (index.seen(token).end == 0) return y.zero(token, 0, layout.width());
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
  const Matrix pool(head.call.inputs[op::CachedAttention::kPool]);
  const Range keys = index.seen_by_any(head.first_token, length);
  for (int64_t first = keys.begin, end = 0; first < keys.end; first = end) {
    end = std::min(round_up(first + 1, kBlockTokens), keys.end);
    space.gather_keys(head, pool, index.row(head.first_token, first), 0, {first, end});
  }

  Range{0, length}.for_each_piece(kQueryBlock, [&](Range tokens) {
    const int64_t first_token = head.first_token + tokens.begin;
    const Range any = index.seen_by_any(first_token, tokens.size());
    QueryBlock block{.begin = static_cast<int32_t>(any.begin), .end = static_cast<int32_t>(any.end)};
    for (int64_t q = 0; q < tokens.size(); ++q) {
      const Range own = index.seen(first_token + q);
      block.first_key[q] = static_cast<int32_t>(own.begin);
      block.end_key[q] = static_cast<int32_t>(own.end);
    }
    space.attend(head, block, tokens, nullptr);
  });
}

}  // namespace

Kernel prepare(const op::CachedAttention& attention, const Instruction& plan, Machine machine) {
  using Op = op::CachedAttention;
  const int64_t tokens = plan.inputs[Op::kQkv].rows();
  const Operand& tables = plan.inputs[Op::kBlockTables];
  const int64_t length = tokens / tables.rows();
  AttentionLayout layout({attention, plan}, plan.inputs[Op::kQkv], length, tables.columns() * kBlockTokens, machine);
  const auto blocks = length < kFewTokens ? std::nullopt : std::optional<HeadScratch>(layout);
  const auto decode = blocks ? std::nullopt : std::make_optional<Decoder>(layout, plan.inputs[Op::kQkv], machine);
  // By columns, so that of two tokens with one place in the cache the later always stays.
  const Split storing(machine.threads, 2 * layout.kv_width(), tokens, 4 * kLineFloats);

  const auto run = [=](const Instruction& call) {
    const Matrix qkv(call.inputs[Op::kQkv]);
    const Matrix pool(call.inputs[Op::kPool]);
    const CacheIndex index(attention, call, length);
    storing.run([&](int, Range own) {
      for (int64_t token = 0; token < tokens; ++token) {
        if (index.seen(token).end == 0) continue;
        const int64_t row = index.row(token, index.seen(token).end - 1);
        pool.copy(qkv.at(token, layout.width() + own.begin), row, own.begin, own.size());
      }
    });
    if (decode) return (*decode)(layout, call, index);
    layout.split.for_each([&](int part, int64_t task) { prefill({layout, call, part, task}, index, *blocks); });
  };
  return {run, layout.scratch.bytes()};
}

}  // namespace whelp::cpu
