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

PerGroup sum_errors(const Tile& tile, const PerGroup& steps, const PerGroup& offsets) {
  const hn::CappedTag<float, std::tuple_size_v<PerGroup>> d;
  const auto lowest = hn::Set(d, tile.lowest);
  const auto highest = hn::Set(d, tile.highest);
  PerGroup errors;
  for (size_t first = 0; first < errors.size(); first += hn::Lanes(d)) {
    const auto step = hn::LoadU(d, &steps[first]);
    const auto offset = hn::LoadU(d, &offsets[first]);
    const auto inverse = hn::IfThenElseZero(hn::Abs(step) > hn::Set(d, kLeastStep), hn::Set(d, 1) / step);
    auto sum = hn::Zero(d);
    for (size_t i = 0; i < tile.values.size(); ++i) {
      const auto value = hn::LoadU(d, &tile.values[i][first]) - offset;
      const auto code = hn::Clamp(value * inverse, lowest, highest) + hn::Set(d, kRounder) - hn::Set(d, kRounder);
      const auto miss = value - step * code;
      sum = sum + miss * miss * hn::LoadU(d, &tile.importance[i][first]);
    }
    hn::StoreU(sum, d, &errors[first]);
  }
  return errors;
}

}  // namespace
}  // namespace whelp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace whelp {

HWY_EXPORT(sum_errors);

PerGroup rounding_error(const Tile& tile, const PerGroup& steps, const PerGroup& offsets) {
  return HWY_DYNAMIC_DISPATCH(sum_errors)(tile, steps, offsets);
}

}  // namespace whelp
#endif
