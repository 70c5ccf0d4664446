#include "api/bench/decode.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "api/bench/random_weights.h"
#include "api/bench/shapes.h"
#include "api/inference.h"
#include "api/timing.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/random.h"
#include "train/config/architecture_settings.h"
#include "train/config/presets.h"
#include "train/config/resolve.h"
#include "weights/gguf_mix.h"
#include "weights/model_store.h"

namespace whelp {
namespace {

/// What each sequence of a batch does, and how many of its tokens count.
struct Lengths {
  int64_t prompt, generated, counted;
};

constexpr Lengths kDecoding{.prompt = 16, .generated = 256, .counted = 256};

Lengths prefill_lengths(int64_t context) {
  const int64_t prompt = std::min<int64_t>(512, context);
  return {.prompt = prompt, .generated = 1, .counted = prompt};
}

/// A preset or a published shape with random weights, or a user's model with its own.
class TimedModel {
 public:
  TimedModel(const BenchOptions& options, const NoticeCallback& on_notice) {
    if (options.model.find('/') != std::string::npos || options.model.ends_with(".gguf")) {
      store_.emplace(options.model, hub_notices(on_notice, options.should_stop));
      architecture_.emplace(store_->architecture());
    } else if (!is_preset(options.model) && std::ranges::count(finetune_shapes(), options.model) > 0) {
      architecture_.emplace(architecture_of_shape(options.model));
    } else {
      const Settings settings = preset_settings(options.model.empty() ? "gpt2-124m" : options.model, {});
      architecture_.emplace(*make_architecture(settings, preset_vocabulary(settings.model)));
    }
  }

  void round_to(const Mix& mix) { architecture_ = architecture_->with_blocks(block_types(*architecture_, mix)); }

  [[nodiscard]] const Architecture& architecture() const { return *architecture_; }

  void write_weights(Runtime& runtime) const {
    store_ ? store_->load_weights(runtime) : load_random_weights(runtime, parameters_of(*architecture_), 0);
  }

 private:
  std::optional<ModelStore> store_;
  std::optional<Architecture> architecture_;
};

/// For a model that knows no language: every token is the same word, and none ends a text.
class BlankTokenizer final : public Tokenizer {
 public:
  explicit BlankTokenizer(int64_t size) : size_(size) {}

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] bool takes_any_bytes() const override { return false; }
  [[nodiscard]] size_t safe_cut(std::string_view /*start*/) const override { return 0; }
  [[nodiscard]] std::string_view bytes(int32_t /*id*/) const override { return " word"; }
  [[nodiscard]] std::string_view spelling(int32_t id) const override { return bytes(id); }
  [[nodiscard]] Vocabulary vocabulary() const override { return {}; }
  [[nodiscard]] nlohmann::json tokenizer_json() const override { return {}; }

 private:
  void append_tokens(std::string_view text, const EncodeOptions& /*options*/, TokenArray& /*tokens*/) const override {
    if (!text.empty()) throw UnknownText(text, 0);
  }

  int64_t size_;
};

/// Generates after fresh random prompts, and reads the texts as a user does.
class RandomDecoding {
 public:
  RandomDecoding(Inference& inference, int64_t vocabulary) : inference_(inference), vocabulary_(vocabulary) {}

  void run_batch(int64_t prompt_tokens, int64_t new_tokens) {
    // No prompt starts as those in the cache do, so nothing is reused.
    first_token_ = 1 - first_token_;
    std::vector<Session> sessions;
    for (int slot = 0; slot < inference_.form().slots; ++slot) {
      std::vector<int32_t> prompt{first_token_};
      while (std::ssize(prompt) < prompt_tokens) prompt.push_back(static_cast<int32_t>(random_.below(vocabulary_)));
      sessions.push_back(inference_.start({.prompt_ids = prompt, .max_tokens = new_tokens, .temperature = 0}));
    }
    for (Session& session : sessions) {
      while (session.next()) {
      }
    }
  }

  double seconds_per_batch(Lengths lengths, int batches) {
    const Stopwatch stopwatch;
    for (int batch = 0; batch < batches; ++batch) run_batch(lengths.prompt, lengths.generated);
    return stopwatch.seconds() / batches;
  }

 private:
  Inference& inference_;
  int64_t vocabulary_;
  int32_t first_token_ = 0;
  Random random_{0};
};

}  // namespace

BenchResult bench_decode(const BenchOptions& options, const NoticeCallback& on_notice) {
  const Stopwatch since_start;
  const bool prefills = options.workload == "prefill";
  if (options.recompute || !options.optimizer.empty()) {
    refuse("the workload {} trains nothing: leave out {} and {}", options.workload, option("optimizer"),
           option("recompute", true));
  }
  if (prefills && options.profile) refuse("the workload prefill has no profile: leave out {}", option("profile", true));
  TimedModel timed(options, on_notice);
  const Mix* mix = find_mix(options.quant);
  if (mix != nullptr) timed.round_to(*mix);
  const Architecture& model = timed.architecture();
  const BlankTokenizer tokenizer(model.vocabulary());
  const Lengths lengths = prefills ? prefill_lengths(model.context()) : kDecoding;
  const ModelOptions held{.quant = mix != nullptr ? "" : options.quant,
                          .batch_size = options.batch_size != 0 ? options.batch_size : 1};
  check_model_options(held, model);
  const ChosenDevice chosen = open_device(options.device, on_notice);
  if (chosen.precision.fp8) refuse("fp8 is for training steps; for 8-bit weights, use {}", option("quant", "int8"));

  const DeviceInfo& device = chosen.device->info();
  BenchResult result{device.id, device.name, std::string(format_as(chosen.precision)), held.batch_size};
  std::vector<TimedCall> calls;
  {
    Inference inference(chosen, model, tokenizer, held, [&](Runtime& runtime) { timed.write_weights(runtime); });
    RandomDecoding decoding(inference, tokenizer.size());
    decoding.run_batch(lengths.prompt, 1);
    result.first_step_s = since_start.seconds();

    const auto seconds_per_batch = [&](int batches) { return decoding.seconds_per_batch(lengths, batches); };
    const double seconds =
        median_step_seconds(seconds_per_batch, options.should_stop) / static_cast<double>(lengths.counted);
    result.step_ms = 1e3 * seconds;
    result.tokens_per_s = static_cast<double>(held.batch_size) / seconds;
    result.peak_gib = static_cast<double>(inference.allocated_bytes()) / kGibibyte;
    if (options.profile) calls = inference.profile(lengths.prompt + lengths.generated / 2);
  }
  if (options.profile) result.profile = summarize(calls, Ceilings(*chosen.device, chosen.precision.dtype));
  return result;
}

}  // namespace whelp
