#include "api/evaluation.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "data/batches/data_set.h"
#include "data/tokens/preparation.h"
#include "infer/comparison.h"
#include "infer/evaluator.h"
#include "infer/reservation.h"
#include "io/files.h"
#include "io/messages.h"
#include "models/loss.h"
#include "weights/model_store.h"

namespace whelp {
namespace {

/// A window's logits are held at once, and for a context of 131,072 they would not fit.
constexpr int64_t kUsualWindow = 2048;
constexpr int64_t kMaxBatchTokens = 1 << 24;

/// The form of state that the options ask for, once they are found to fit the model.
StateForm checked_state(const EvalOptions& options, const Architecture& model) {
  const StateForm state = state_form_named(options.state);
  const bool carries_state = memory_of(model).is_all_state();
  if (!carries_state && (state != StateForm::none || options.chunk != 0)) {
    refuse("{} is for a recurrent model, such as BDH; leave it out",
           options.chunk != 0 ? option("chunk") : option("state"));
  }
  if (options.chunk != 0 && state == StateForm::none) {
    refuse("{} needs {} or {}", option("chunk"), option("state", "f32"), option("state", "int8"));
  }
  if (options.chunk < 0 || options.chunk > model.context()) {
    refuse("{} must be from 1 to the model's context of {}, not {}", option("chunk"), model.context(), options.chunk);
  }
  if (state == StateForm::none && (options.context < 0 || options.context > model.context())) {
    refuse("{} must be from 1 to the model's {}, not {}{}", option("context"), model.context(), options.context,
           carries_state && options.context > 0 ? phrase("; with {} it may be longer", option("state", "f32")) : "");
  }
  if (options.context < 0 || options.context > kMaxBatchTokens) {
    refuse("{} must be from 1 to {}, not {}", option("context"), kMaxBatchTokens, options.context);
  }
  if (options.batch_size < 0) refuse("{} must be 1 or more, not {}", option("batch_size"), options.batch_size);
  return state;
}

/// Of one sequence.
int64_t state_bytes(const Architecture& model, StateForm state) {
  const Graph graph = evaluation_graph(model, {.state = state});
  int64_t bytes = 0;
  for (const auto& [name, id] : graph.variables) {
    if (name.role == Role::cache) bytes += graph.values[id].type.bytes();
  }
  return bytes;
}

int64_t window_for(const EvalOptions& options, int64_t context, const Prepared& data, const NoticeCallback& on_notice) {
  const int64_t scored = data.tokens.size() - 1;
  const int64_t usual = std::max(kUsualWindow, round_up(context_for_most_rows(data), kChunkTokens));
  if (options.context == 0 && std::min(context, scored) > usual && !data.has_rows()) {
    notify(on_notice, "scoring windows of {} tokens; {} takes up to the model's {}", usual, option("context"), context);
  }
  const int64_t window = options.context > 0 ? options.context : std::min(context, usual);
  // A short text is padded only to whole chunks.
  return std::min(window, round_up(std::max<int64_t>(scored, 1), kChunkTokens));
}

/// Null unless the options name one.
std::unique_ptr<ModelStore> open_reference(const EvalOptions& options, const Architecture& model,
                                           const Tokenizer& tokenizer, const NoticeCallback& on_notice) {
  if (options.against.empty()) return nullptr;
  if (!options.state.empty()) {
    refuse("{} compares whole windows; leave {} out", option("against"), option("state"));
  }
  auto reference = std::make_unique<ModelStore>(options.against, hub_notices(on_notice, options.should_stop));
  const std::string name = quote_path(options.against);
  check_same_vocabulary(model, tokenizer, reference->architecture(), reference->tokenizer(), name);
  if (const int64_t context = reference->architecture().context(); options.context > context) {
    refuse("{} must be from 1 to the {} of {}, not {}", option("context"), context, name, options.context);
  }
  return reference;
}

Runtime load_reference(Device& device, const ModelStore& reference, DType precision) {
  Runtime runtime(device);
  const Plan plan = plan_evaluation(device, reference.architecture(), {.precision = precision}, WeightForm::rows);
  reserve_or_refuse(runtime, {&plan, 1}, phrase("a smaller model for {}, ", option("against")));
  reference.load_weights(runtime);
  return runtime;
}

}  // namespace

Evaluation evaluate(Inference& inference, const Architecture& model, const Tokenizer& tokenizer,
                    const EvalOptions& options, const NoticeCallback& on_notice) {
  const StateForm state = checked_state(options, model);
  const std::unique_ptr reference = open_reference(options, model, tokenizer, on_notice);
  const int64_t context = std::min(model.context(), (reference ? reference->architecture() : model).context());
  const DataOptions reading{.text = options.text,
                            .format = options.format,
                            .special_tokens = !options.split_special_tokens,
                            .rows = row_options(options.columns, options.system, options.chat_template),
                            .cancelled = options.should_stop};
  const Corpus corpus(options.data, reading, tokenizer.takes_any_bytes(), on_notice, DataUse::kScoring);
  const Prepared data = prepare(corpus, tokenizer, on_notice);
  const int64_t window = window_for(options, context, data, on_notice);
  const auto examples = examples_to_score(data, {.context = window, .pack = state == StateForm::none}, on_notice);
  PassShape shape{
      .length = window, .precision = inference.form().precision, .packed = examples->packed(), .state = state};
  if (state != StateForm::none) {
    shape.length = std::min({options.chunk > 0 ? options.chunk : kChunkTokens, window, model.context()});
  }
  const bool sized = options.batch_size > 0;
  const int64_t wanted = std::min(examples->sequences(), sized ? options.batch_size : kUsualBatchTokens / shape.length);
  shape.sequences = std::clamp<int64_t>(wanted, 1, kMaxBatchTokens / shape.length);
  shape.loss_chunk =
      usual_chunk_tokens(shape.tokens(), model.vocabulary(), shape.precision, data.has_rows() || reference);

  Score score;
  const auto run = [&](Runtime& runtime, const StopCallback& stopped) {
    const int64_t most_bytes = sized ? runtime.device().available_bytes() : kUsualBatchBytes;
    const Plan plan = plan_largest_evaluation(runtime, model, inference.form().weights, shape, most_bytes);
    reserve_or_refuse(runtime, {&plan, 1}, phrase("a shorter {}, ", option("context")));
    score = Evaluator(runtime, plan, shape, window).evaluate(*examples, stopped).value_or(Score{});
  };
  std::optional<Divergence> divergence;
  const auto run_both = [&](Runtime& runtime, const StopCallback& stopped) {
    Runtime other = load_reference(runtime.device(), *reference, shape.precision);
    const LoadedModel own{runtime, model, inference.form().weights};
    const LoadedModel against{other, reference->architecture(), WeightForm::rows};
    const int64_t room = runtime.device().available_bytes();
    for (const LoadedModel& each : {own, against}) {
      plan_largest_evaluation(each.runtime, each.model, each.form, shape,
                              sized ? room / 2 : std::min(room, kUsualBatchBytes) / 2);
    }
    divergence = compare(own, against, *examples, shape, stopped);
    if (divergence) score = {divergence->loss, divergence->tokens};
  };
  inference.borrow(reference ? Inference::Work(run_both) : run, options.should_stop);
  if (sized && shape.sequences < wanted) {
    notify(on_notice, "a batch of {} does not fit the device: scoring {} at a time", options.batch_size,
           shape.sequences);
  }
  if (!std::isfinite(score.loss)) {
    fail("the loss is {}: the model's weights are damaged, or its training diverged", score.loss);
  }

  const double bits = score.loss * static_cast<double>(score.tokens) / std::numbers::ln2;
  const auto bytes = static_cast<double>(label_bytes(*examples, tokenizer));
  return {score.loss, score.tokens, bits / bytes, state_bytes(model, shape.state), divergence};
}

}  // namespace whelp
