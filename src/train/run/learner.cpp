#include "train/run/learner.h"

#include "infer/scheduler.h"
#include "weights/weights.h"

namespace whelp {
namespace {

Runtime runtime_with_weights(const Job& job) {
  Runtime runtime(job.device);
  runtime.reserve(job.plans.all());
  if (job.base != nullptr) job.base->load_constants(runtime, *job.model);
  if (job.checkpoint) {
    job.checkpoint->restore(runtime, job.trained);
  } else if (job.base != nullptr) {
    job.base->load_start(runtime, *job.model, job.settings.seed);
  } else {
    initialize_weights(runtime, job.trained, job.settings.seed);
  }
  return runtime;
}

}  // namespace

Learner::Learner(const Job& job)
    : job_(&job),
      runtime_(runtime_with_weights(job)),
      step_(runtime_, job.plans.step(), job.plans.config(), &job.seat.team) {}

Evaluator& Learner::evaluator() {
  const StepConfig& config = job_->plans.config();
  if (!evaluator_) evaluator_.emplace(runtime_, job_->plans.evaluation(), config.micro_batch, config.context());
  return *evaluator_;
}

Generation Learner::sample(const TextCallback& on_text) {
  refresh_codes(runtime_, job_->trained);
  const Tokenizer& tokenizer = job_->data.tokenizer();
  if (!decoder_) {
    const DType precision = job_->plans.config().micro_batch.precision;
    decoder_.emplace(runtime_, *job_->model, DecodingForm{.precision = precision, .classes = tokenizer.size()});
  }
  return generate_alone(*decoder_, tokenizer, job_->sample, on_text);
}

}  // namespace whelp
