#include "train/loop/model_in_training.h"

#include <algorithm>

#include "core/error.h"
#include "core/mentions.h"
#include "infer/reservation.h"
#include "infer/scheduler.h"
#include "io/messages.h"
#include "models/trainable_tokens.h"
#include "weights/token_rows.h"
#include "weights/weights.h"

namespace whelp {
namespace {

Runtime runtime_with_weights(const PlannedRun& run) {
  Runtime runtime(run.device);
  runtime.reserve(run.plans.all());
  if (run.base != nullptr) run.base->load_constants(runtime, *run.model);
  if (run.checkpoint) {
    run.checkpoint->restore(runtime, run.checkpointed);
  } else if (run.base != nullptr) {
    run.base->load_start(runtime, *run.model, run.settings.seed);
  } else {
    initialize_weights(runtime, run.checkpointed, run.settings.seed);
  }
  return runtime;
}

/// For a run that has planned no memory for them.
void reserve_for_samples(Runtime& runtime, const PlannedRun& run, const DecodingForm& form) {
  const std::vector<Plan> plans = largest_decoding_plans(run.device, *run.model, form);
  const Phrase remedy = phrase("a {} above 0, so that the run plans for samples", option("sample_every"));
  if (run.settings.max_memory > 0 && run.plans.memory().total + runtime.missing_bytes(plans) > run.budget) {
    refuse("generating does not fit beside the run within {}: raise that, or use {}", option("max_memory"), remedy);
  }
  reserve_or_refuse(runtime, plans, remedy + ", ");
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

Generation ModelInTraining::generate(const GenerateOptions& options, const TextCallback& on_text,
                                     const NoticeCallback& on_notice) {
  const Tokenizer& tokenizer = run_->data.tokenizer();
  if (!decoder_) {
    const DecodingForm form{.precision = run_->plans.config().micro_batch.precision, .classes = tokenizer.size()};
    if (run_->settings.sample_every == 0) reserve_for_samples(runtime_, *run_, form);
    prompts_.emplace(tokenizer);
    decoder_.emplace(runtime_, *run_->model, form);
  }
  refresh_codes(runtime_, run_->trained);
  return generate_alone(*decoder_, *prompts_, options, on_text, on_notice);
}

std::vector<std::string> ModelInTraining::weight_names() const {
  std::vector<std::string> names;
  for (const Parameter& parameter : run_->trained) {
    // Without LoRA, trainable tokens' rows are saved as a part of their table.
    if (run_->settings.lora > 0 || !is_token_rows(parameter)) names.push_back(parameter.name);
  }
  return names;
}

HostTensor ModelInTraining::weight(const std::string& name) const {
  const Parameter& parameter = parameter_named(name);
  const std::vector<int32_t>& tokens = run_->trainable_tokens;
  if (!tokens.empty() && is_token_table(parameter)) return read_token_table(runtime_, parameter, tokens);
  return to_stored_layout(parameter, read_weight(runtime_, parameter));
}

HostTensor ModelInTraining::gradient(const std::string& name) const {
  const Parameter& parameter = parameter_named(name);
  return to_stored_layout(parameter, runtime_.read({Role::gradient, name}, parameter.shape));
}

const Parameter& ModelInTraining::parameter_named(const std::string& name) const {
  const auto found = std::ranges::find(run_->trained, name, &Parameter::name);
  if (found == run_->trained.end()) {
    refuse("the run trains no weight {}: it has names such as {}", quote(name), quote(run_->trained.front().name));
  }
  return *found;
}

}  // namespace whelp
