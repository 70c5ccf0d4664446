#include "whelp/model.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "api/open_device.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "data/corpus.h"
#include "formats/messages.h"
#include "generate/evaluator.h"
#include "generate/generator.h"
#include "models/model_folder.h"

namespace whelp {
namespace {

/// Enough to keep a GPU busy while it evaluates.
constexpr int64_t kUsualBatchTokens = 1 << 13;
constexpr int64_t kMaxBatchTokens = 1 << 24;

}  // namespace

/// Plans are made, and the weights read, when a call first needs them.
class Model::Impl {
 public:
  Impl(const std::filesystem::path& folder, const DeviceChoice& choice, NoticeCallback on_notice)
      : on_notice_(std::move(on_notice)),
        folder_(folder),
        chosen_(open_device(choice, on_notice_)),
        runtime_(*chosen_.device) {
    if (chosen_.precision.fp8) notify(on_notice_, "fp8 is for training steps: the model runs in bf16");
  }

  Generation generate(const GenerateOptions& options, const TextCallback& on_text) {
    check_generation(options, folder_.tokenizer());
    if (!generator_) {
      const std::vector<Plan> plans =
          plan_generation(runtime_.device(), folder_.architecture(), chosen_.precision.dtype);
      reserve(plans);
      generator_.emplace(runtime_, plans, folder_.architecture(), folder_.tokenizer());
    }
    return generator_->generate(options, on_text, on_notice_);
  }

  Evaluation eval(const EvalOptions& options) {
    const int64_t limit = folder_.architecture().context();
    if (options.context < 0 || options.context > limit) {
      refuse("--context must be from 1 to the model's {}, not {}", limit, options.context);
    }
    if (options.batch_size < 0) refuse("--batch-size must be 1 or more, not {}", options.batch_size);

    const Tokenizer& tokenizer = folder_.tokenizer();
    const Corpus corpus = read_corpus(options.data, {options.text, tokenizer.takes_any_bytes()}, on_notice_);
    const TokenArray tokens = tokenize(corpus, tokenizer);
    const int64_t context = options.context > 0 ? options.context : limit;
    const int64_t windows = ceil_div(tokens.size() - 1, context);
    const Score score = *make_evaluator(context, windows, options.batch_size).evaluate(tokens.span());
    if (!std::isfinite(score.loss)) {
      fail("the loss is {}: the model's weights are damaged, or its training diverged", score.loss);
    }

    const double bits = score.loss * static_cast<double>(score.tokens) / std::numbers::ln2;
    const size_t scored_bytes = corpus.text.size() - tokenizer.bytes(tokens.span()[0]).size();
    return {score.loss, score.tokens, bits / static_cast<double>(scored_bytes)};
  }

 private:
  /// Halves the sequences until the device takes the plan and has room for it, or one is left.
  Plan largest_evaluation(PassShape& shape) const {
    for (;; shape.sequences = ceil_div(shape.sequences, 2)) {
      try {
        Plan plan = plan_evaluation(runtime_.device(), folder_.architecture(), shape);
        if (shape.sequences == 1 || extra_bytes({&plan, 1}) <= runtime_.device().available_bytes()) return plan;
      } catch (const Error&) {
        if (shape.sequences == 1) throw;
      }
    }
  }

  Evaluator make_evaluator(int64_t context, int64_t windows, int64_t batch_size) {
    const int64_t wanted = std::min(windows, batch_size > 0 ? batch_size : kUsualBatchTokens / context);
    PassShape shape{std::clamp<int64_t>(wanted, 1, kMaxBatchTokens / context), context, chosen_.precision.dtype};
    const Plan plan = largest_evaluation(shape);
    if (batch_size > 0 && shape.sequences < wanted) {
      notify(on_notice_, "a batch of {} does not fit the device: scoring {} at a time", batch_size, shape.sequences);
    }
    reserve({&plan, 1});
    return {runtime_, plan, shape};
  }

  [[nodiscard]] int64_t extra_bytes(std::span<const Plan> plans) const {
    MemoryNeed need(plans);
    if (has_weights_) {
      for (const Role role : {Role::weight, Role::working_copy}) need.variable_bytes.erase(role);
    }
    return need.total_bytes();
  }

  void reserve(std::span<const Plan> plans) {
    const Device& device = runtime_.device();
    if (const int64_t bytes = extra_bytes(plans); bytes > device.available_bytes()) {
      refuse("the model needs {} MiB, but {} has {} MiB free; use another device, or a narrower --precision",
             bytes >> 20, device.info().id, device.available_bytes() >> 20);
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
  std::optional<Generator> generator_;
};

Model::Model(const std::filesystem::path& folder, const DeviceChoice& device, NoticeCallback on_notice)
    : impl_(std::make_unique<Impl>(folder, device, std::move(on_notice))) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Generation Model::generate(const GenerateOptions& options, const TextCallback& on_text) {
  return impl_->generate(options, on_text);
}

Evaluation Model::eval(const EvalOptions& options) { return impl_->eval(options); }

}  // namespace whelp
