#include "quant/rounding.h"

#include <cstring>
#include <limits>

#include "core/blocks.h"
#include "core/error.h"
#include "quant/rounding_error.h"

namespace whelp {
namespace {

constexpr int kLanes = std::tuple_size_v<PerGroup>;

/// A group's plain step is the one that just reaches its extremes. The search tries others near it, a unit apart: a
/// smaller one clips, and a larger one may happen to suit the weights better.
struct Search {
  /// Of the codes.
  float lowest, highest;
  /// The units in a plain step; in a block of several groups, in the largest one.
  float units;
  int fewer_units, more_units;
  /// For each step, it tries offsets up to so many units from the one that centres the levels.
  int offset_reach = 0;
};

Search search_of(DType type) {
  switch (type) {
    case DType::q4_0: return {-8, 7, 64, 8, 10};
    case DType::q5_0: return {-16, 15, 128, 6, 18};
    case DType::q5_1: return {0, 31, 128, 3, 5, 2};
    case DType::q8_0: return {-127, 127, 1, 0, 0};
    case DType::q4_k: return {0, 15, 63, 3, 2, 3};
    case DType::q5_k: return {0, 31, 61, 2, 4, 2};
    case DType::q6_k: return {-32, 31, 116, 2, 18};
    case DType::tq2_0: return {-1, 1, 16, 13, 0};
    default: fail("nothing is rounded to {}", type);
  }
}

/// Of the multiples that a block of several groups can hold.
constexpr float most_units(const LowBitLayout& format) { return format.has_offsets ? 63 : 127; }

float rounded(float value) { return value + kRounder - kRounder; }
float clamped(float value, float low, float high) { return std::min(std::max(value, low), high); }
float inverse_of(float unit) { return std::abs(unit) >= std::numeric_limits<float>::min() ? 1 / unit : 0; }

F16 nearest_f16(float value) { return F16::from(clamped(value, -F16::largest(), F16::largest())); }

/// A small unit is subnormal, and rounding it down could clip much of a block.
float f16_at_least(float value) {
  F16 unit = nearest_f16(value);
  if (unit.value() < value && value < F16::largest()) ++unit.bits;
  return unit.value();
}

/// Searches for the scales of as many groups at once as there are lanes.
class TileSearch {
 public:
  explicit TileSearch(DType type)
      : format_(format_of(type)),
        search_(search_of(type)),
        groups_(format_.block / format_.group),
        values_(format_.group),
        importance_(format_.group) {}

  [[nodiscard]] int64_t blocks() const { return kLanes / groups_; }

  /// `first` is the place of `weights` along the importance.
  void run(std::span<const float> weights, std::span<const float> importance, size_t first,
           std::span<BlockScales> result) {
    load(weights, importance, first);
    choose_units();
    try_multiples();
    for (int block = 0; block < std::ssize(result); ++block) result[block] = scales_of(block);
  }

 private:
  void load(std::span<const float> weights, std::span<const float> importance, size_t first) {
    const size_t size = values_.size();
    for (size_t lane = 0; lane < kLanes; ++lane) {
      // Spare lanes repeat the others.
      const size_t start = lane * size < weights.size() ? lane * size : lane * size % weights.size();
      for (size_t i = 0; i < size; ++i) values_[i][lane] = weights[start + i];
      if (importance.empty()) continue;
      const float* own = &importance[(first + start) % importance.size()];
      for (size_t i = 0; i < size; ++i) importance_[i][lane] = own[i];
    }
    if (importance.empty()) {
      for (PerGroup& each : importance_) each.fill(1);
    }
  }

  void choose_units() {
    PerGroup low = values_[0];
    PerGroup high = low;
    for (const PerGroup& value : values_) {
      for (int g = 0; g < kLanes; ++g) {
        low[g] = std::min(low[g], value[g]);
        high[g] = std::max(high[g], value[g]);
      }
    }
    PerGroup plain;
    for (int g = 0; g < kLanes; ++g) {
      if (format_.has_offsets) {
        // The offsets of K-quants cannot be above 0.
        if (groups_ > 1) low[g] = std::min(low[g], 0.0F);
        plain[g] = (high[g] - low[g]) / search_.highest;
        middle_[g] = (high[g] + low[g]) / 2;
      } else {
        // There is a code more below 0 than above, and the step's sign turns that side to the largest weight.
        const bool turns = high[g] > -low[g] && -search_.lowest > search_.highest;
        plain[g] = std::max(high[g], -low[g]) / (turns ? search_.lowest : -search_.lowest);
      }
      units_.steps[g] = plain[g] / search_.units;
      units_.offsets[g] = plain[g] / 5;
    }
    if (groups_ > 1) share_units(low);
    for (int g = 0; g < kLanes; ++g) plain_units_[g] = rounded(plain[g] * inverse_of(units_.steps[g]));
  }

  /// The groups of a block have the same units, but for the sign.
  void share_units(const PerGroup& low) {
    for (int first = 0; first < kLanes; first += groups_) {
      float step = 0;
      float depth = 0;
      for (int g = first; g < first + groups_; ++g) {
        step = std::max(step, std::abs(units_.steps[g]));
        depth = std::max(depth, -low[g]);
      }
      step = f16_at_least(step);
      depth = f16_at_least(depth / most_units(format_));
      for (int g = first; g < first + groups_; ++g) {
        units_.steps[g] = units_.steps[g] < 0 ? -step : step;
        units_.offsets[g] = -depth;
      }
    }
  }

  void try_multiples() {
    best_.steps = plain_units_;
    best_.offsets.fill(0);
    if (search_.fewer_units + search_.more_units == 0) return;
    best_.errors.fill(std::numeric_limits<float>::infinity());
    // The plain step comes first, so that it wins a tie.
    for (int change = 0; change <= search_.more_units; ++change) try_step(change);
    for (int change = -1; change >= -search_.fewer_units; --change) try_step(change);
  }

  void try_step(int change) {
    const float most = groups_ > 1 ? most_units(format_) : std::numeric_limits<float>::max();
    const float least = groups_ > 1 ? 0 : -most;
    const Tile tile{values_, importance_, search_.lowest, search_.highest};
    GroupScales candidate;
    for (int g = 0; g < kLanes; ++g)
      candidate.steps[g] = clamped(plain_units_[g] + static_cast<float>(change), 0, most);
    if (!format_.has_offsets) return keep_if_better(tile, units_, candidate, best_);
    PerGroup centred;
    for (int g = 0; g < kLanes; ++g) {
      centred[g] = rounded((middle_[g] - candidate.steps[g] * units_.steps[g] * search_.highest / 2) *
                           inverse_of(units_.offsets[g]));
    }
    for (int shift = -search_.offset_reach; shift <= search_.offset_reach; ++shift) {
      for (int g = 0; g < kLanes; ++g)
        candidate.offsets[g] = clamped(centred[g] + static_cast<float>(shift), least, most);
      keep_if_better(tile, units_, candidate, best_);
    }
  }

  [[nodiscard]] BlockScales scales_of(int block) const {
    const int first = block * groups_;
    if (groups_ == 1) {
      const F16 step = nearest_f16(best_.steps[first] * units_.steps[first]);
      if (!format_.has_offsets) return {step, {}, {1}, {}};
      // If all the weights are equal, there is no unit.
      const float offset = step.value() == 0 ? middle_[first] : best_.offsets[first] * units_.offsets[first];
      return {step, nearest_f16(offset), {1}, {1}};
    }
    BlockScales scales{F16::from(std::abs(units_.steps[first])), F16::from(-units_.offsets[first]), {}, {}};
    for (int g = 0; g < groups_; ++g) {
      scales.steps[g] =
          static_cast<int8_t>(units_.steps[first + g] < 0 ? -best_.steps[first + g] : best_.steps[first + g]);
      if (format_.has_offsets) scales.offsets[g] = static_cast<int8_t>(-best_.offsets[first + g]);
    }
    return scales;
  }

  LowBitLayout format_;
  Search search_;
  /// In a block.
  int groups_;
  std::vector<PerGroup> values_, importance_;
  /// Halfway between a group's extremes.
  PerGroup middle_{};
  GroupScales units_;
  PerGroup plain_units_{};
  BestScales best_;
};

/// Puts the bits from `lowest_bit` on of each code, counted from `lowest_code`.
template <int kCount, int kBits, int kRun>
void put_codes(BitFields<kCount, kBits, kRun>& fields, std::span<const int8_t> codes, int lowest_code, int lowest_bit) {
  for (int first = 0; first < kCount; first += kRun) {
    uint8_t* bytes = &fields.bytes[fields.byte_of(first)];
    for (int i = 0; i < kRun; ++i) {
      const auto code = static_cast<uint8_t>(codes[first + i] - lowest_code);
      bytes[i] |= static_cast<uint8_t>((code >> lowest_bit & ((1 << kBits) - 1)) << fields.shift_of(first));
    }
  }
}

template <typename Block>
void pack_as(const BlockScales& scales, std::span<const int8_t> codes, std::byte* target) {
  Block block{};
  const int lowest = block.code(0);
  block.d = scales.step_unit;
  if constexpr (requires { block.m; }) block.m = scales.offset_unit;
  if constexpr (requires { block.scales.minimum(0); }) {
    constexpr int kGroups = kFormatOf<Block>.block / kFormatOf<Block>.group;
    for (int g = 0; g < kGroups; ++g) block.scales.put(g, scales.steps[g], -scales.offsets[g]);
  } else if constexpr (requires { block.scales; }) {
    block.scales = scales.steps;
  }
  if constexpr (requires { block.codes; }) std::memcpy(block.codes.data(), codes.data(), block.codes.size());
  if constexpr (requires { block.low; }) put_codes(block.low, codes, lowest, 0);
  if constexpr (requires { block.high; }) put_codes(block.high, codes, lowest, 4);
  std::memcpy(target, &block, sizeof(block));
}

}  // namespace

std::vector<BlockScales> choose_scales(DType type, std::span<const float> weights, std::span<const float> importance) {
  TileSearch search(type);
  const int64_t size = block_of(type);
  std::vector<BlockScales> scales(weights.size() / size);
  for (int64_t first = 0; first < std::ssize(scales); first += search.blocks()) {
    const int64_t count = std::min(search.blocks(), std::ssize(scales) - first);
    search.run(weights.subspan(first * size, count * size), importance, first * size,
               std::span(scales).subspan(first, count));
  }
  return scales;
}

Levels levels_of(DType type, const BlockScales& scales, int weight) {
  const LowBitLayout format = format_of(type);
  const Search search = search_of(type);
  const int group = weight / format.group;
  const float offset = format.has_offsets ? scales.offset_unit.value() * static_cast<float>(scales.offsets[group]) : 0;
  return {scales.step_unit.value() * static_cast<float>(scales.steps[group]), offset, search.lowest, search.highest};
}

void pack_block(DType type, const BlockScales& scales, std::span<const int8_t> codes, std::byte* block) {
  switch (type) {
    case DType::q4_0: return pack_as<BlockQ40>(scales, codes, block);
    case DType::q5_0: return pack_as<BlockQ50>(scales, codes, block);
    case DType::q5_1: return pack_as<BlockQ51>(scales, codes, block);
    case DType::q8_0: return pack_as<BlockQ80>(scales, codes, block);
    case DType::q4_k: return pack_as<BlockQ4K>(scales, codes, block);
    case DType::q5_k: return pack_as<BlockQ5K>(scales, codes, block);
    case DType::q6_k: return pack_as<BlockQ6K>(scales, codes, block);
    case DType::tq2_0: return pack_as<BlockTq20>(scales, codes, block);
    default: fail("nothing is rounded to {}", type);
  }
}

}  // namespace whelp
