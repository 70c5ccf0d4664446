#include "api/bench/optimizer.h"

#include <algorithm>

#include "api/tensor/internals.h"
#include "api/timing.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/random.h"
#include "train/config/architecture_settings.h"
#include "train/config/optimizer_settings.h"
#include "train/config/resolve.h"
#include "train/step/step.h"

namespace whelp {
namespace {

void fill_normal(const Tensor& tensor, const Random& random, float mean, float deviation) {
  std::vector<float> values(tensor.elements());
  random.fill_normal(values, mean, deviation);
  tensor.write(values);
}

HiddenMatrix as_public(HiddenLayout layout) {
  if (layout == HiddenLayout::none) return HiddenMatrix::no;
  return layout == HiddenLayout::inputs_by_outputs ? HiddenMatrix::inputs_by_outputs : HiddenMatrix::outputs_by_inputs;
}

/// Fresh weights, and gradients from N(0, 1) times the loss scale.
std::vector<LearnedTensor> make_tensors(const DeviceHandle& device, std::vector<Parameter> parameters,
                                        const StepConfig& config) {
  // As in training, every kind of tensor lies in the order of the names.
  std::ranges::sort(parameters, {}, &Parameter::name);
  std::vector<Shape> shapes(parameters.size());
  std::ranges::transform(parameters, shapes.begin(), &Parameter::shape);
  const std::vector<Tensor> weights = Tensor::many_zeros(device, ElementType::f32, shapes);
  const std::vector<Tensor> gradients = Tensor::many_zeros(device, ElementType::f32, shapes);
  std::vector<Tensor> copies(shapes.size());
  if (const DType narrow = config.precision().dtype; narrow != DType::f32) {
    copies = Tensor::many_zeros(device, narrow == DType::f16 ? ElementType::f16 : ElementType::bf16, shapes);
  }

  std::vector<LearnedTensor> tensors;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    fill_normal(weights[i], Random(0).fork(i), parameter.init.mean, parameter.init.deviation);
    fill_normal(gradients[i], Random(1).fork(i), 0, static_cast<float>(config.settings.loss_scale));
    tensors.push_back({parameter.name, weights[i], gradients[i], copies[i],
                       static_cast<float>(config.settings.weight_decay), as_public(parameter.hidden)});
  }
  return tensors;
}

}  // namespace

BenchResult bench_optimizer(const Settings& settings, const BenchOptions& options, const NoticeCallback& on_notice) {
  const Stopwatch since_start;
  if (options.batch_size != 0 || options.recompute) {
    refuse("the workload optimizer runs no model: leave out {} and {}", option("batch_size"),
           option("recompute", true));
  }
  const DeviceHandle handle(options.device, on_notice);
  const ChosenDevice& chosen = Internals::of(handle);
  const StepConfig config = make_step_config(settings, chosen.precision);

  BenchResult result{handle.id(), chosen.device->info().name, std::string(format_as(chosen.precision))};
  std::vector<TimedCall> calls;
  {
    const auto model = make_architecture(settings, preset_vocabulary(settings.model));
    Optimizer optimizer(make_tensors(handle, parameters_of(*model), config),
                        {config.rule, settings.clip, loss_scaling(settings)});
    const auto seconds_per_step = [&](int steps) {
      const Stopwatch stopwatch;
      GradientCheck check;
      for (int step = 0; step < steps; ++step) check = optimizer.step(settings.lr);
      if (check.found_inf.read<float>()[0] != 0) fail("the gradients are not finite, so the times mean nothing");
      return stopwatch.seconds() / steps;
    };
    seconds_per_step(1);
    result.first_step_s = since_start.seconds();
    result.step_ms = 1e3 * median_step_seconds(seconds_per_step, options.should_stop);

    TensorProgram& program = Internals::program_of(optimizer);
    result.peak_gib = static_cast<double>(MemoryNeed({&program.plan(), 1}).total_bytes()) / kGibibyte;
    if (options.profile) calls = time_calls(program.plan(), [&] { return program.executable().profile(); });
  }
  if (options.profile) result.profile = summarize(calls, Ceilings(*chosen.device, chosen.precision.dtype));
  return result;
}

}  // namespace whelp
