#include "train/loop/model_in_training.h"

#include "infer/scheduler.h"
#include "weights/weights.h"

namespace whelp {
namespace {

Runtime runtime_with_weights(const PlannedRun& run) {
  Runtime runtime(run.device);
  runtime.reserve(run.plans.all());
  if (run.base != nullptr) run.base->load_constants(runtime, *run.model);
  if (run.checkpoint) {
    run.checkpoint->restore(runtime, run.trained);
  } else if (run.base != nullptr) {
    run.base->load_start(runtime, *run.model, run.settings.seed);
  } else {
    initialize_weights(runtime, run.trained, run.settings.seed);
  }
  return runtime;
}

}  // namespace

ModelInTraining::ModelInTraining(const PlannedRun& run)
    : run_(&run),
      runtime_(runtime_with_weights(run)),
      step_(runtime_, run.plans.step(), run.plans.config(), &run.rank.group) {}

Evaluator& ModelInTraining::evaluator() {
  const StepConfig& config = run_->plans.config();
  if (!evaluator_) evaluator_.emplace(runtime_, run_->plans.evaluation(), config.micro_batch, config.context());
  return *evaluator_;
}

Generation ModelInTraining::sample(const TextCallback& on_text) {
  refresh_codes(runtime_, run_->trained);
  const Tokenizer& tokenizer = run_->data.tokenizer();
  if (!decoder_) {
    const DType precision = run_->plans.config().micro_batch.precision;
    decoder_.emplace(runtime_, *run_->model, DecodingForm{.precision = precision, .classes = tokenizer.size()});
  }
  return generate_alone(*decoder_, tokenizer, run_->sample, on_text);
}

}  // namespace whelp
