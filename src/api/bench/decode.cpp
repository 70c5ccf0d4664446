#include "api/bench/decode.h"

#include <nlohmann/json.hpp>

#include "api/inference.h"
#include "api/timing.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/random.h"
#include "train/config/architecture_settings.h"
#include "train/config/resolve.h"
#include "weights/weights.h"

namespace whelp {
namespace {

constexpr int64_t kPromptTokens = 16;
constexpr int64_t kNewTokens = 256;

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

  void run_batch(int64_t new_tokens) {
    // No prompt starts as those in the cache do, so nothing is reused.
    first_token_ = 1 - first_token_;
    std::vector<Session> sessions;
    for (int slot = 0; slot < inference_.form().slots; ++slot) {
      std::vector<int32_t> prompt{first_token_};
      while (std::ssize(prompt) < kPromptTokens) prompt.push_back(static_cast<int32_t>(random_.below(vocabulary_)));
      sessions.push_back(inference_.start({.prompt_ids = prompt, .max_tokens = new_tokens, .temperature = 0}));
    }
    for (Session& session : sessions) {
      while (session.next()) {
      }
    }
  }

  double seconds_per_batch(int batches) {
    const Stopwatch stopwatch;
    for (int batch = 0; batch < batches; ++batch) run_batch(kNewTokens);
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
  if (options.recompute || !options.optimizer.empty()) {
    refuse("the workload decode trains nothing: leave out {} and {}", option("optimizer"), option("recompute", true));
  }
  const Settings settings = preset_settings(options.model.empty() ? "gpt2-124m" : options.model, {});
  const auto model = make_architecture(settings, preset_vocabulary(settings.model));
  const BlankTokenizer tokenizer(model->vocabulary());
  const ModelOptions held{.quant = options.quant, .batch_size = options.batch_size != 0 ? options.batch_size : 1};
  check_model_options(held, *model);
  const ChosenDevice chosen = open_device(options.device, on_notice);
  if (chosen.precision.fp8) refuse("fp8 is for training steps; for 8-bit weights, use {}", option("quant", "int8"));

  const DeviceInfo& device = chosen.device->info();
  BenchResult result{device.id, device.name, std::string(format_as(chosen.precision)), held.batch_size};
  std::vector<TimedCall> calls;
  {
    Inference inference(chosen, *model, tokenizer, held,
                        [&](Runtime& runtime) { initialize_weights(runtime, parameters_of(*model), settings.seed); });
    RandomDecoding decoding(inference, tokenizer.size());
    decoding.run_batch(1);
    result.first_step_s = since_start.seconds();

    const auto seconds_per_batch = [&](int batches) { return decoding.seconds_per_batch(batches); };
    const double seconds = median_step_seconds(seconds_per_batch, options.should_stop) / kNewTokens;
    result.step_ms = 1e3 * seconds;
    result.tokens_per_s = static_cast<double>(held.batch_size) / seconds;
    result.peak_gib = static_cast<double>(inference.allocated_bytes()) / kGibibyte;
    if (options.profile) calls = inference.profile(kPromptTokens + kNewTokens / 2);
  }
  if (options.profile) result.profile = summarize(calls, Ceilings(*chosen.device, chosen.precision.dtype));
  return result;
}

}  // namespace whelp
