#include "backends/cpu/simd/recurrent.h"

#include "backends/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "backends/cpu/simd/recurrent.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/elementwise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace whelp::cpu::HWY_NAMESPACE {
namespace {

template <typename T, typename Place>
HWY_INLINE Vector sum_of_taps(const Taps& taps, Place at) {
  Vector sum = taps.bias == nullptr ? splat(0) : load(taps.bias, at);
  for (int back = 0; back <= taps.reach; ++back) {
    sum = hn::MulAdd(load(taps.weights[back], at), load<T>(taps.x[back], at), sum);
  }
  return sum;
}

template <typename T>
HWY_FLATTEN void convolve(const Taps& taps, void* y) {
  for_each_vector(taps.count, [&](auto at) HWY_ATTR {
    const Vector sum = sum_of_taps<T>(taps, at);
    store<T>(taps.silu ? hn::Mul(sum, sigmoid(sum).value) : sum, y, at);
  });
}

template <typename T>
HWY_FLATTEN void convolve_back(const Taps& taps, const void* dy, const TapSums& sums) {
  for_each_vector(taps.count, [&](auto at) HWY_ATTR {
    Vector dsum = load<T>(dy, at);
    if (taps.silu) {
      const Vector sum = sum_of_taps<T>(taps, at);
      const Gate gate = sigmoid(sum);
      dsum = hn::Mul(dsum, hn::MulAdd(sum, gate.slope, gate.value));
    }
    const auto add_times = [&](Vector factor, float* row)
                               HWY_ATTR { store(hn::MulAdd(dsum, factor, load(row, at)), row, at); };
    add_times(splat(1), sums.dbias);
    for (int back = 0; back <= taps.reach; ++back) {
      add_times(load(taps.weights[back], at), sums.dx[back]);
      add_times(load<T>(taps.x[back], at), sums.dweights[back]);
    }
  });
}

/// Four multiplications for each load and store, so it is bound by arithmetic.
template <int kWrites, int kReadings>
HWY_FLATTEN void step_strip(const StripStep<kWrites, kReadings>& given) {
  constexpr int kVectors = 2;
  static_assert(kStripColumns % (kVectors * kLanes) == 0);
  // A copy cannot alias the strip, so it stays in registers.
  const StripStep<kWrites, kReadings> step = given;
  for (int64_t column = 0; column < kStripColumns; column += kVectors * kLanes) {
    Vector rights[kWrites][kVectors];
    Vector sums[kReadings][kVectors];
    HWY_UNROLL(2)
    for (int v = 0; v < kVectors; ++v) {
      HWY_UNROLL(2)
      for (int w = 0; w < kWrites; ++w) {
        const OuterProduct& write = step.writes[w];
        rights[w][v] = hn::Mul(load(write.right, Whole{column + v * kLanes}), splat(step.decay * write.factor));
      }
      HWY_UNROLL(2)
      for (int r = 0; r < kReadings; ++r) sums[r][v] = splat(0);
    }
    for (int64_t row = 0; row < step.rows; ++row) {
      float* elements = step.strip + row * kStripColumns + column;
      Vector values[kVectors];
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v) {
        values[v] = hn::Mul(load(elements, Whole{v * kLanes}), splat(step.decay));
        HWY_UNROLL(2)
        for (int w = 0; w < kWrites; ++w)
          values[v] = hn::MulAdd(splat(step.writes[w].left[row]), rights[w][v], values[v]);
        HWY_UNROLL(2)
        for (int r = 0; r < kReadings; ++r)
          sums[r][v] = hn::MulAdd(splat(step.readings[r].weights[row]), values[v], sums[r][v]);
      }
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v) store(values[v], elements, Whole{v * kLanes});
    }
    HWY_UNROLL(2)
    for (int v = 0; v < kVectors; ++v) {
      HWY_UNROLL(2)
      for (int r = 0; r < kReadings; ++r) store(sums[r][v], step.readings[r].sums, Whole{column + v * kLanes});
    }
  }
}

const RecurrentRoutines* routines() {
  static constexpr RecurrentRoutines kRoutines{
      .f32 = {convolve<float>, convolve_back<float>},
      .bf16 = {convolve<hwy::bfloat16_t>, convolve_back<hwy::bfloat16_t>},
      .step_forward = step_strip<1, 2>,
      .step_back = step_strip<2, 1>,
  };
  return &kRoutines;
}

}  // namespace
}  // namespace whelp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace whelp::cpu {

HWY_EXPORT(routines);

const RecurrentRoutines& choose_recurrent_routines(Vectors vectors) { return *WHELP_DISPATCH(vectors, routines); }

}  // namespace whelp::cpu
#endif
