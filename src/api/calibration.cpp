#include "api/calibration.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>
#include <random>
#include <utility>

#include "api/open_device.h"
#include "core/arithmetic.h"
#include "core/error.h"
#include "core/mentions.h"
#include "hub/data_sets.h"
#include "infer/calibrator.h"
#include "infer/comparison.h"
#include "io/ascii.h"
#include "io/files.h"
#include "io/messages.h"
#include "train/config/resolve.h"
#include "train/records/run_folder.h"
#include "train/run/training_data.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// The host holds a layer's inputs for all of these: 1.6 GB in an 8B model.
constexpr int64_t kCalibrationTokens = 1 << 15;
constexpr int64_t kReportTokens = 1 << 13;
constexpr int64_t kUsualWindow = 512;
constexpr int64_t kLongestWindow = 4096;
constexpr int64_t kShortestText = 32;

struct Samples {
  TextSample calibration, report;
  bool is_held_out = false;
};

/// Evenly spaced sequences, of no more than so many tokens with their padding.
TextSample sample_of(const Examples& examples, int64_t window, int64_t tokens) {
  TextSample sample{.shape = {.length = window, .packed = examples.packed()}};
  const int64_t count = std::min(examples.sequences(), tokens / window);
  for (int64_t i = 0; i < count; ++i) {
    sample.batches.push_back(examples.evaluation_batch(1, i * examples.sequences() / count));
  }
  return sample;
}

int64_t window_for(const TrainingData& data, int64_t context) {
  const int64_t for_rows = round_up(context_for_most_rows(data.prepared()), kUsualWindow / 4);
  const int64_t window = std::min(context, std::clamp(for_rows, kUsualWindow, kLongestWindow));
  if (data.has_rows()) return std::min(window, data.separate_text_tokens().value_or(window + 1) - 1);
  const int64_t tokens = data.prepared().tokens.size();
  if (tokens < kShortestText) refuse("the text has only {}; give some thousands", counted(tokens, "token"));
  const int64_t held_out =
      data.separate() != nullptr ? data.separate_text_tokens().value_or(tokens) : tokens - data.training_tokens();
  return std::min({window, data.training_tokens() - 1, held_out - 1});
}

Samples samples_of(const TrainingData& data, int64_t context) {
  const int64_t window = window_for(data, context);
  const DataSet set = data.arrange({.context = window}, {});
  return {sample_of(*set.training, window, kCalibrationTokens), sample_of(*set.validation, window, kReportTokens),
          set.held_out_tokens > 0};
}

Samples read_given(ModelStore& source, const ExportOptions& options, const NoticeCallback& on_notice) {
  try {
    const TrainingData data({.paths = options.calibrate, .tokenizer = &source.tokenizer()}, Settings{}, on_notice,
                            options.should_stop);
    return samples_of(data, source.architecture().context());
  } catch (const InputError& error) {
    refuse("{} reads its data as {} does by default: {}", option("calibrate"), command("train"), error);
  }
}

/// Refuses data that is not what the run was trained on.
Samples read_again(ModelStore& source, const SettingsFile& run, const std::function<bool()>& should_stop) {
  Settings settings = settings_from(run.values);
  // The model's tokenizer has the template that the run was given.
  if (lower_case(settings.chat_template) != kNoChatTemplate) settings.chat_template.clear();
  if (run.data.empty()) refuse("the run does not name it");
  std::vector<fs::path> paths = run.data;
  if (!validation_share(settings.val)) paths.emplace_back(settings.val);
  for (const fs::path& path : paths) {
    std::error_code ignored;
    if (path == "-" || fs::is_other(path, ignored)) refuse("it came from a pipe");
    if (!is_hub_data(path.string()) && !fs::exists(path, ignored)) refuse("cannot find {}", quote_path(path));
  }
  const DataSource place{.paths = run.data,
                         .out = source.path(),
                         .tokenizer = &source.tokenizer(),
                         .val_is_chosen = run.values.contains("val")};
  const TrainingData data(place, settings, {}, should_stop);
  if (!run.fingerprint.starts_with(data.fingerprint())) refuse("it has changed since the run");
  return samples_of(data, source.architecture().context());
}

std::optional<Samples> read_own(ModelStore& source, const ExportOptions& options, const NoticeCallback& on_notice) {
  try {
    const std::optional run = RunFolder(source.path()).stored_settings();
    if (!run || !settings_from(run->values).has_base()) return std::nullopt;
    return read_again(source, *run, options.should_stop);
  } catch (const Error& error) {
    if (options.should_stop && options.should_stop()) throw;
    notify(on_notice, "not calibrating, as the run's data is not at hand ({}); {} names data to calibrate on", error,
           option("calibrate"));
    return std::nullopt;
  }
}

/// Blocks are made in the order of the layers and written in another, and all of them may not fit the memory. Their
/// file has no name once it is open, so it goes even if the process is killed.
class BlockFile {
 public:
  explicit BlockFile(const fs::path& path) : writer_(path, 0), reader_(path) { fs::remove(path); }

  void put(const std::string& name, const HostTensor& blocks) {
    writer_.append({reinterpret_cast<const char*>(blocks.bytes.data()), blocks.bytes.size()});
    places_[name] = {blocks.type, bytes_};
    bytes_ += blocks.type.bytes();
  }

  [[nodiscard]] std::optional<HostTensor> find(const std::string& name) const {
    const auto place = places_.find(name);
    if (place == places_.end()) return std::nullopt;
    HostTensor blocks = HostTensor::zeros(place->second.first);
    reader_.read(place->second.second, blocks.bytes);
    return blocks;
  }

 private:
  LogFile writer_;
  RandomAccessFile reader_;
  std::map<std::string, std::pair<TensorType, int64_t>> places_;
  int64_t bytes_ = 0;
};

}  // namespace

struct Calibration::State {
  Architecture model;
  StoredWeights weights;
  BlockTypes types;
  const ExportOptions& options;
  NoticeCallback on_notice;
  Samples samples;
  ChosenDevice chosen;
  std::optional<BlockFile> blocks;

  void poll() const {
    if (options.should_stop && options.should_stop()) fail("stopped before the calibration was done");
  }

  BlockFile round_all() const {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::seconds kQuietTime{15};
    int64_t tokens = 0;
    for (const Batch& batch : samples.calibration.batches) tokens += batch.text_tokens();
    notify(on_notice, "calibrating on {}{}", counted(tokens, "token"),
           options.calibrate.empty() ? phrase(" of the run's data; {} skips that", option("calibrate", "none")) : "");

    BlockFile file(options.out.parent_path() / fmt::format(".whelp-{:08x}.blocks", std::random_device()()));
    int64_t done = 0;
    Clock::time_point told = Clock::now();
    const auto keep = [&](const Parameter& parameter, const HostTensor& rounded) {
      file.put(parameter.name, rounded);
      ++done;
      if (Clock::now() - told < kQuietTime) return;
      notify(on_notice, "calibrated {} of {} matrices", done, types.size());
      told = Clock::now();
    };
    calibrate(*chosen.device, model, weights, types, samples.calibration, keep, [this] { poll(); });
    return file;
  }
};

std::unique_ptr<Calibration> Calibration::open(ModelStore& source, StoredWeights weights, BlockTypes types,
                                               const ExportOptions& options, const NoticeCallback& on_notice) {
  std::optional samples =
      options.calibrate.empty() ? read_own(source, options, on_notice) : read_given(source, options, on_notice);
  if (!samples) return nullptr;
  ChosenDevice chosen = open_device(options.device, on_notice);
  samples->calibration.shape.precision = samples->report.shape.precision = chosen.precision.dtype;
  auto state =
      std::make_unique<State>(State{source.architecture().base().with_blocks({}), std::move(weights), std::move(types),
                                    options, on_notice, std::move(*samples), std::move(chosen)});
  return std::unique_ptr<Calibration>(new Calibration(std::move(state)));
}

Calibration::Calibration(std::unique_ptr<State> state) : state_(std::move(state)) {}
Calibration::~Calibration() = default;

StoredWeight Calibration::weight(const Parameter& parameter) {
  if (!state_->blocks) state_->blocks = state_->round_all();
  if (std::optional blocks = state_->blocks->find(parameter.name)) return std::move(*blocks);
  return state_->weights(parameter);
}

Divergence Calibration::compare(const fs::path& written) {
  const ModelStore file(written);
  const StoredWeights of_file = [&](const Parameter& parameter) { return file.stored_weight(parameter); };
  return whelp::compare(*state_->chosen.device, {file.architecture(), of_file}, {state_->model, state_->weights},
                        state_->samples.report, [this] { state_->poll(); });
}

bool Calibration::has_held_out() const { return state_->samples.is_held_out; }

}  // namespace whelp
