#include "whelp/model.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "api/open_device.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "data/data_set.h"
#include "data/preparation.h"
#include "formats/messages.h"
#include "generate/evaluator.h"
#include "generate/generator.h"
#include "models/model_folder.h"

namespace whelp {
namespace {

/// Enough to keep a GPU busy while it evaluates.
constexpr int64_t kUsualBatchTokens = 1 << 13;
/// A window's logits are held at once, and for a context of 131,072 they would not fit.
constexpr int64_t kUsualWindow = 2048;
constexpr int64_t kMaxBatchTokens = 1 << 24;
/// A batch whose size was left open stays within this, beside the weights.
constexpr int64_t kUsualBatchBytes = int64_t{1} << 30;

/// The form of state that the options ask for, once they are found to fit the model.
StateForm checked_state(const EvalOptions& options, const Architecture& model) {
  const StateForm state = state_form_named(options.state);
  if (!model.is_recurrent() && (state != StateForm::none || options.chunk != 0)) {
    refuse("{} is for a recurrent model, such as BDH; leave it out", options.chunk != 0 ? "--chunk" : "--state");
  }
  if (options.chunk != 0 && state == StateForm::none) refuse("--chunk needs --state f32 or --state int8");
  if (options.chunk < 0 || options.chunk > model.context()) {
    refuse("--chunk must be from 1 to the model's context of {}, not {}", model.context(), options.chunk);
  }
  if (state == StateForm::none && (options.context < 0 || options.context > model.context())) {
    refuse("--context must be from 1 to the model's {}, not {}{}", model.context(), options.context,
           model.is_recurrent() && options.context > 0 ? "; with --state f32 it may be longer" : "");
  }
  if (options.context < 0 || options.context > kMaxBatchTokens) {
    refuse("--context must be from 1 to {}, not {}", kMaxBatchTokens, options.context);
  }
  if (options.batch_size < 0) refuse("--batch-size must be 1 or more, not {}", options.batch_size);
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

/// All that the plans need but the weights, in any of their forms.
int64_t bytes_beside_weights(std::span<const Plan> plans) {
  MemoryNeed need(plans);
  for (const Role role : {Role::weight, Role::working_copy}) need.variable_bytes.erase(role);
  return need.total_bytes();
}

}  // namespace

/// Plans are made, and the weights read, when a call first needs them.
class Model::Impl {
 public:
  Impl(const std::filesystem::path& path, const DeviceChoice& choice, NoticeCallback on_notice)
      : on_notice_(std::move(on_notice)),
        folder_(path, hub_notices(on_notice_)),
        chosen_(open_device(choice, on_notice_)),
        runtime_(*chosen_.device) {
    if (chosen_.precision.fp8) notify(on_notice_, "fp8 is for training steps: the model runs in bf16");
  }

  Generation generate(const GenerateOptions& options, const TextCallback& on_text) {
    const int64_t prompt_tokens = check_generation(options, folder_.tokenizer());
    const Architecture& model = folder_.architecture();
    const DecodingForm form = decoding_form(options, model, prompt_tokens);
    if (!generators_.contains(form)) {
      const std::vector<Plan> plans = plan_generation(runtime_.device(), model, chosen_.precision.dtype, form);
      reserve(plans, form.cache_tokens > kLeastCacheTokens ? "fewer --max-tokens, " : "");
      generators_.try_emplace(form, runtime_, plans, model, folder_.tokenizer());
    }
    return generators_.at(form).generate(options, on_text, on_notice_);
  }

  Evaluation eval(const EvalOptions& options) {
    const Architecture& model = folder_.architecture();
    const StateForm state = checked_state(options, model);
    const Tokenizer& tokenizer = folder_.tokenizer();
    const Corpus corpus(options.data, {options.text, options.format, !options.split_special_tokens},
                        tokenizer.takes_any_bytes(), on_notice_);
    const Prepared data = prepare(corpus, tokenizer, on_notice_);
    const int64_t window = window_for(options, data.tokens.size() - 1);
    const auto examples = examples_to_score(data, {.context = window, .pack = state == StateForm::none}, on_notice_);
    PassShape shape{
        .length = window, .precision = chosen_.precision.dtype, .packed = examples->packed(), .state = state};
    if (state != StateForm::none) {
      shape.length = std::min({options.chunk > 0 ? options.chunk : kChunkTokens, window, model.context()});
    }
    const Plan plan = fit_evaluation(shape, examples->sequences(), options.batch_size);
    reserve({&plan, 1}, "a shorter --context, ");
    const Score score = *Evaluator(runtime_, plan, shape, window).evaluate(*examples);
    if (!std::isfinite(score.loss)) {
      fail("the loss is {}: the model's weights are damaged, or its training diverged", score.loss);
    }

    const double bits = score.loss * static_cast<double>(score.tokens) / std::numbers::ln2;
    const auto bytes = static_cast<double>(scored_bytes(*examples, tokenizer));
    return {score.loss, score.tokens, bits / bytes, state_bytes(model, shape.state)};
  }

 private:
  [[nodiscard]] int64_t window_for(const EvalOptions& options, int64_t scored) const {
    const int64_t context = folder_.architecture().context();
    if (options.context == 0 && std::min(context, scored) > kUsualWindow) {
      notify(on_notice_, "scoring windows of {} tokens; --context takes up to the model's {}", kUsualWindow, context);
    }
    const int64_t window = options.context > 0 ? options.context : std::min(context, kUsualWindow);
    // A short text is padded only to whole chunks.
    return std::min(window, round_up(std::max<int64_t>(scored, 1), kChunkTokens));
  }

  /// Halves the sequences until the device takes the plan and has room for it, or one is left.
  Plan largest_evaluation(PassShape& shape, int64_t most_bytes) const {
    for (;; shape.sequences = ceil_div(shape.sequences, 2)) {
      try {
        Plan plan = plan_evaluation(runtime_.device(), folder_.architecture(), shape, CodeSource::variables);
        const bool fits = bytes_beside_weights({&plan, 1}) <= most_bytes &&
                          extra_bytes({&plan, 1}) <= runtime_.device().available_bytes();
        if (fits || shape.sequences == 1) return plan;
      } catch (const Error&) {
        if (shape.sequences == 1) throw;
      }
    }
  }

  /// Sets the shape's sequences.
  Plan fit_evaluation(PassShape& shape, int64_t windows, int64_t batch_size) const {
    const int64_t wanted = std::min(windows, batch_size > 0 ? batch_size : kUsualBatchTokens / shape.length);
    shape.sequences = std::clamp<int64_t>(wanted, 1, kMaxBatchTokens / shape.length);
    Plan plan = largest_evaluation(shape, batch_size > 0 ? kNoLimit : kUsualBatchBytes);
    if (batch_size > 0 && shape.sequences < wanted) {
      notify(on_notice_, "a batch of {} does not fit the device: scoring {} at a time", batch_size, shape.sequences);
    }
    return plan;
  }

  [[nodiscard]] int64_t extra_bytes(std::span<const Plan> plans) const {
    return has_weights_ ? bytes_beside_weights(plans) : MemoryNeed(plans).total_bytes();
  }

  /// `remedy` is empty, or the first item of a list.
  void reserve(std::span<const Plan> plans, std::string_view remedy) {
    const Device& device = runtime_.device();
    if (const int64_t bytes = extra_bytes(plans); bytes > device.available_bytes()) {
      refuse("the model needs {} MiB, but {} has {} MiB free; use {}another device, or a narrower --precision",
             bytes >> 20, device.info().id, device.available_bytes() >> 20, remedy);
    }
    runtime_.reserve(plans);
    if (!has_weights_) folder_.load_weights(runtime_);
    has_weights_ = true;
  }

  NoticeCallback on_notice_;
  ModelFolder folder_;
  ChosenDevice chosen_;
  Runtime runtime_;
  bool has_weights_ = false;
  std::map<DecodingForm, Generator> generators_;
};

Model::Model(const std::filesystem::path& path, const DeviceChoice& device, NoticeCallback on_notice)
    : impl_(std::make_unique<Impl>(path, device, std::move(on_notice))) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Generation Model::generate(const GenerateOptions& options, const TextCallback& on_text) {
  return impl_->generate(options, on_text);
}

Evaluation Model::eval(const EvalOptions& options) { return impl_->eval(options); }

}  // namespace whelp
