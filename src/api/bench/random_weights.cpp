#include "api/bench/random_weights.h"

#include <algorithm>
#include <list>

#include "core/random.h"
#include "weights/weights.h"

namespace whelp {
namespace {

/// A prime, so that a matrix's rows differ.
constexpr int64_t kPeriod = 1'000'003;
/// Random attention makes a row's tokens ever more alike, until all choose the same few experts. With embeddings so
/// large they stay apart, and spread about evenly, as in a trained model.
constexpr float kRoutedEmbeddingDeviation = 8;

/// Random numbers that repeat, with room for the parameter from any place in their first period.
HostTensor series_for(const Parameter& parameter, float deviation, const Random& random) {
  HostTensor period = HostTensor::zeros({DType::f32, {kPeriod}});
  random.fill_normal(period.as<float>(), 0, deviation);
  period = period.to(kRandomWeightsType);

  const int64_t periods = count_elements({&parameter, 1}) / kPeriod + 2;
  HostTensor series{{kRandomWeightsType, {periods * kPeriod}}};
  series.bytes.reserve(series.type.bytes());
  for (int64_t i = 0; i < periods; ++i)
    series.bytes.insert(series.bytes.end(), period.bytes.begin(), period.bytes.end());
  return series;
}

}  // namespace

void load_random_weights(Runtime& runtime, std::span<const Parameter> parameters, uint64_t seed) {
  const auto elements = [](const Parameter& parameter) { return count_elements({&parameter, 1}); };
  const Parameter& largest = *std::ranges::max_element(parameters, {}, elements);
  Random random(seed);
  const HostTensor series = series_for(largest, largest.init.deviation, random);
  const bool has_router = std::ranges::any_of(parameters, &Parameter::is_router);

  std::list<HostTensor> constants;
  load_weights(runtime, parameters, [&](const Parameter& parameter) -> TensorView {
    const TensorType type{kRandomWeightsType, stored_shape(parameter)};
    if (parameter.init.deviation == 0) {
      return constants.emplace_back(HostTensor::from(type, std::vector<double>(type.elements(), parameter.init.mean)));
    }
    if (has_router && parameter.is_embedding) {
      constants.push_back(series_for(parameter, kRoutedEmbeddingDeviation, random.fork("embedding")));
      return {type, TensorView(constants.back()).elements(0, type.elements()).bytes};
    }
    return {type, TensorView(series).elements(random.below(kPeriod), type.elements()).bytes};
  });
}

}  // namespace whelp
