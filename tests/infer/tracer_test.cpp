#include "infer/tracer.h"

#include "support/models.h"
#include "support/on_every_target.h"
#include "weights/weights.h"

namespace whelp {
namespace {

/// Attention and then firing, of the second layer.
std::vector<double> traced(Device& device, const Architecture& model, DType precision, WeightForm weights) {
  Runtime runtime(device);
  const Plan plan(device, evaluation_graph(model, {.precision = precision}, weights));
  runtime.reserve({&plan, 1});
  std::vector<Parameter> parameters = parameters_of(model);
  for (Parameter& parameter : parameters) parameter.init.deviation = 0.2F;
  initialize_weights(runtime, parameters, 1);

  Inspector inspector(std::move(runtime), model, precision, weights);
  const Trace trace = trace_layer(inspector, std::vector{3, 1, 4, 1, 5, 9, 2, 6, 5}, 1);
  std::vector<double> values(trace.attention.begin(), trace.attention.end());
  values.insert(values.end(), trace.firing.begin(), trace.firing.end());
  return values;
}

class Tracing : public testing::OnEveryTarget {};

TEST_P(Tracing, FollowsTheReferenceInEveryPrecisionAndInInt8) {
  const auto reference = open_device("reference");
  const Gpt2 gpt2({.vocabulary = 10, .context = 64, .layers = 2, .heads = 2, .width = 16});
  const Bdh bdh({.vocabulary = 10, .context = 64, .layers = 2, .heads = 2, .width = 16, .neurons = 24});
  for (const Architecture* model : std::initializer_list<const Architecture*>{&gpt2, &bdh}) {
    const std::vector<double> expected = traced(*reference, *model, DType::f32, WeightForm::rows);
    const auto error = [&](DType precision, WeightForm weights) {
      return testing::relative_error(traced(device(), *model, precision, weights), expected);
    };
    for (const DType precision : device().info().precisions) {
      EXPECT_LT(error(precision, WeightForm::rows), precision == DType::f32 ? 1e-4 : 0.05) << format_as(precision);
    }
    EXPECT_LT(error(DType::f32, WeightForm::int8), 0.05);
  }
}

WHELP_RUN_ON_EVERY_TARGET(Tracing);

}  // namespace
}  // namespace whelp
