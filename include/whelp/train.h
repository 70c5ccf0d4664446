#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "whelp/array.h"
#include "whelp/error.h"
#include "whelp/example.h"
#include "whelp/generation.h"
#include "whelp/options.h"
#include "whelp/ranks.h"
#include "whelp/settings.h"

namespace whelp {

class Definition;

struct TrainOptions {
  /// Files, folders, "-" for standard input, or "hf://datasets/org/name". If empty, those that `config` or the resumed
  /// run names.
  std::vector<std::filesystem::path> data;
  /// A new or empty folder, for the best model and the records of the run.
  std::filesystem::path out = "run";
  /// A TOML file of settings, which override the preset's. It may be empty.
  std::filesystem::path config;
  /// These override `config`.
  SettingValues settings;
  /// Continues the run in `out`, or starts it if there is none.
  bool resume = false;
  /// An architecture of the caller's own, in place of the preset's: see whelp/definition.h.
  std::shared_ptr<const Definition> definition;
  LocalRanks local_ranks;
};

/// Bytes of the device's memory.
struct TrainMemory {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t total = 0;
  int64_t available = 0;
  /// Activations that wait in the host's memory. They are not in the total.
  int64_t offloaded = 0;
};

/// What a run is going to do.
struct TrainPlan {
  std::string model;
  std::string device;
  std::string precision;
  /// The low-bit formats in words; empty for a float model.
  std::string quant;
  int64_t parameters = 0;
  /// Fewer with LoRA, where they are the adapter's.
  int64_t trainable_parameters = 0;
  int64_t vocabulary = 0;
  int64_t train_tokens = 0;
  /// 0 if there are too few rows to hold any out; the run then has no Validation.
  int64_t val_tokens = 0;
  /// Those of train_tokens that the model learns to predict: in chats and prompts, the answers.
  int64_t scored_tokens = 0;
  /// For rows, its share of the batches, from 0 to 1.
  std::optional<double> padding;
  int64_t steps = 0;
  double epochs = 0;
  /// `out` gets the last model that is validated, and not the best.
  bool keeps_last = false;
  int64_t context = 0;
  /// The tokens of a sequence that are taken at once, if a state is carried; otherwise 0.
  int64_t chunk = 0;
  /// These two as they fit in memory, and for each rank.
  int64_t batch_size = 0;
  int64_t grad_accum = 0;
  /// The processes that share each step.
  int ranks = 1;
  TrainMemory memory;
  /// Gradient checkpointing: so many of the model's blocks are computed again in the backward pass.
  int64_t recomputed_blocks = 0;
  /// For rows: the lines of the first, with "…" for the middle of what is long.
  std::vector<ExampleLine> first_row;
};

struct TrainProgress {
  /// How many steps are done.
  int64_t step = 0;
  /// This step's, in nats a token. It may be NaN.
  double loss = 0;
  /// Without padding, over the time spent on training steps alone.
  double tokens_per_s = 0;
  double seconds_left = 0;
  /// This step's learning rate.
  double lr = 0;
  /// Before clipping.
  double grad_norm = 0;
  /// This step's, without padding.
  int64_t tokens = 0;
  /// The gradients were not finite, so no weight has changed.
  bool skipped = false;
};

struct Validation {
  int64_t step = 0;
  double loss = 0;
  /// No earlier loss was as low.
  bool best = false;

  [[nodiscard]] double perplexity() const { return std::exp(loss); }
};

/// Each may be empty. All are called on the thread of train() or of a Trainer's call, and all but should_stop only on
/// rank 0.
struct TrainCallbacks {
  NoticeCallback on_notice;
  /// Called often while a model's file comes from the hub. `total_bytes` is −1 if the hub does not say.
  std::function<void(std::string_view file, int64_t bytes, int64_t total_bytes)> on_download;
  /// Just before the first step.
  std::function<void(const TrainPlan&)> on_start;
  std::function<void(const TrainProgress&)> on_step;
  std::function<void(const Validation&)> on_validation;
  /// The prompt and its continuation.
  std::function<void(int64_t step, std::string_view text)> on_sample;
  /// Asked often. Once it says yes, the run returns, on every rank; after on_start, it saves a checkpoint first.
  std::function<bool()> should_stop;
  /// on_validation is called only once `out` holds the best model so far, so that it can read it. If this is off,
  /// training goes on while the model is written.
  bool validation_awaits_model = true;
};

struct TrainResult {
  /// How many are done, those before a resume too.
  int64_t steps = 0;
  /// Of the last step that was not skipped; NaN if there was none.
  double train_loss = 0;
  /// Of the model in `out`; NaN if there is none yet, or if nothing is held out.
  double best_val_loss = 0;
  int64_t best_step = 0;
  /// 0 if no step was left to do.
  double tokens_per_s = 0;
  /// should_stop, or a Trainer's caller, ended the run early.
  bool interrupted = false;

  [[nodiscard]] double best_val_perplexity() const { return std::exp(best_val_loss); }
};

/// Refuses bad input with an InputError before it writes anything. Throws an Error if the run diverges or cannot save.
TrainResult train(const TrainOptions& options, const TrainCallbacks& callbacks = {});

/// Fetches the model, reads the data and plans as train() does, but writes only to caches and allocates nothing on the
/// device. Throws an Error if should_stop ends it.
TrainPlan plan_training(const TrainOptions& options, const TrainCallbacks& callbacks = {});

/// Up to batch_size x grad_accum rows, of up to context + 1 tokens each. They may differ in length.
struct TrainBatch {
  std::vector<std::vector<int32_t>> ids;
  /// As in Example and in transformers: one for each id, unshifted, and kMaskedLabel where the loss is masked. Empty
  /// means the ids themselves.
  std::vector<std::vector<int32_t>> labels;
};

/// No checkpoint holds these, so only a Trainer resumes a run that has used them, and train() refuses to.
struct StepOptions {
  /// In place of the batch that the run's data has for this step.
  std::optional<TrainBatch> batch;
  /// In place of the schedule's learning rate.
  std::optional<double> lr;
};

/// A run that its caller steps. Stepping it to the end writes the same files as train(), whatever is read in between.
///
///     Trainer trainer(options);
///     while (const auto step = trainer.step()) std::cout << step->loss << '\n';
///
/// It takes one call at a time, and none from its own callbacks. An InputError for a call's arguments changes nothing.
/// After any other failure, such as divergence, weights and gradients can still be read, but nothing more is saved.
/// Every rank must make the same calls of step(), queue_step() and evaluate(), and of save() and gradient() while a
/// step is queued. Once one rank finishes, the run ends on all.
class Trainer {
 public:
  /// Does all that train() does before its first step. Throws an Error if should_stop ends that.
  explicit Trainer(const TrainOptions& options, const TrainCallbacks& callbacks = {});
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  /// Finishes the run, however the caller's loop was left. Only finish() reports a failure to save.
  ~Trainer();

  [[nodiscard]] TrainPlan plan() const;
  /// Those before a resume too.
  [[nodiscard]] int64_t steps_taken() const;
  [[nodiscard]] bool has_failed() const;

  /// Updates the weights once, then validates, samples and saves if that is due. Nothing once the run has ended.
  std::optional<TrainProgress> step(const StepOptions& options = {});
  /// Likewise, but without waiting for the figures, so a GPU never idles between steps. They go to on_step once the
  /// next step is queued. False once the run has ended.
  bool queue_step(const StepOptions& options = {});

  /// Scores what is held out, and records nothing. Refuses a run that holds nothing out, or that has been stopped.
  Validation evaluate();
  /// Samples from the weights as they are now, with a KV cache of at most 1,024 tokens. With sample_every = 0 the plan
  /// has no room for that, and it is refused unless it fits within max_memory too.
  Generation generate(const GenerateOptions& options, const TextCallback& on_text = {});
  /// With the run's tokenizer, as Model::tokenize does by default.
  [[nodiscard]] std::vector<int32_t> tokenize(std::string_view text) const;

  /// Of the weights that train: with LoRA, the adapter's. Names and shapes are those of Hugging Face's files.
  [[nodiscard]] std::vector<std::string> weight_names() const;
  /// The f32 master weight.
  Array weight(const std::string& name);
  /// Of the last step's mean loss, before clipping and without a loss scale. Refuses if this trainer has taken no step.
  Array gradient(const std::string& name);

  /// Writes a checkpoint to resume from.
  void save();
  /// Writes the weights as they are now to a new or empty folder, as a model or an adapter.
  void save_model(const std::filesystem::path& folder);
  /// Ends the run where it is, and saves a checkpoint.
  TrainResult finish();

 private:
  class Impl;
  friend TrainResult train(const TrainOptions& options, const TrainCallbacks& callbacks);
  explicit Trainer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace whelp
