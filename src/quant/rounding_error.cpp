#include "quant/rounding_error.h"

#include "quant/levels.h"

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "quant/rounding_error.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace whelp::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void try_candidate(const Tile& tile, const GroupScales& units, const GroupScales& candidate, BestScales& best) {
  const hn::CappedTag<float, std::tuple_size_v<PerGroup>> d;
  const auto lowest = hn::Set(d, tile.lowest);
  const auto highest = hn::Set(d, tile.highest);
  for (size_t first = 0; first < best.errors.size(); first += hn::Lanes(d)) {
    const auto steps = hn::LoadU(d, &candidate.steps[first]);
    const auto offsets = hn::LoadU(d, &candidate.offsets[first]);
    const auto step = steps * hn::LoadU(d, &units.steps[first]);
    const auto offset = offsets * hn::LoadU(d, &units.offsets[first]);
    const auto inverse = hn::IfThenElseZero(hn::Abs(step) > hn::Set(d, kLeastStep), hn::Set(d, 1) / step);
    auto sum = hn::Zero(d);
    for (size_t i = 0; i < tile.values.size(); ++i) {
      const auto value = hn::LoadU(d, &tile.values[i][first]) - offset;
      const auto code = hn::Clamp(value * inverse, lowest, highest) + hn::Set(d, kRounder) - hn::Set(d, kRounder);
      const auto miss = value - step * code;
      sum = sum + miss * miss * hn::LoadU(d, &tile.importance[i][first]);
    }
    const auto is_better = sum < hn::LoadU(d, &best.errors[first]);
    hn::StoreU(hn::IfThenElse(is_better, steps, hn::LoadU(d, &best.steps[first])), d, &best.steps[first]);
    hn::StoreU(hn::IfThenElse(is_better, offsets, hn::LoadU(d, &best.offsets[first])), d, &best.offsets[first]);
    hn::StoreU(hn::IfThenElse(is_better, sum, hn::LoadU(d, &best.errors[first])), d, &best.errors[first]);
  }
}

}  // namespace
}  // namespace whelp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace whelp {

HWY_EXPORT(try_candidate);

void keep_if_better(const Tile& tile, const GroupScales& units, const GroupScales& candidate, BestScales& best) {
  HWY_DYNAMIC_DISPATCH(try_candidate)(tile, units, candidate, best);
}

}  // namespace whelp
#endif
