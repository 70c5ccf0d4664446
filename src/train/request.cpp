#include "train/request.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "formats/messages.h"
#include "train/optimizer_settings.h"
#include "train/settings_table.h"

namespace whelp {
namespace {

struct DefaultPresets {
  std::string_view small, large;
};

DefaultPresets default_presets(const SettingValues& given) {
  if (architecture_in(given) == "bdh") return {"bdh-tiny", "bdh-25m"};
  if (architecture_in(given) == "llama") return {"llama-tiny", "llama-tiny"};
  return {"gpt2-tiny", "gpt2-char"};
}

/// On fewer, the large preset only learns the text by heart.
constexpr int64_t kLargePresetTokens = 500'000;

/// Files may move. The fingerprint tells whether a text is the same, and a model is read only until the first
/// checkpoint.
bool names_moved_files(std::string_view setting, const SettingValue& given, const Settings& stored) {
  if (setting == "val") return validation_share(std::get<std::string>(given)) == validation_share(stored.val);
  return setting == "model" && !is_preset(std::get<std::string>(given)) && !is_preset(stored.model);
}

/// Refuses every given setting that changes the result of a stored run.
void check_same_run(const SettingValues& given, const Settings& stored) {
  std::vector<std::string> differences;
  for (const Setting& setting : settings_table()) {
    const auto found = given.find(std::string(setting.name));
    if (found == given.end() || setting.on_resume == Setting::OnResume::free) continue;
    if (lacks(optimizer_choice(stored.optimizer), found->first)) continue;  // settings_from refuses it
    if (found->second == setting.get(stored) || names_moved_files(setting.name, found->second, stored)) continue;
    differences.push_back(fmt::format("{} is {} in the run, not {}", setting.name, describe(setting.get(stored)),
                                      describe(found->second)));
  }
  if (differences.empty()) return;
  refuse("cannot resume with other settings: {}. Leave them out, or choose another --out",
         fmt::join(differences, "; "));
}

int64_t steps_in_epochs(const Settings& settings, int64_t tokens) {
  const double steps = settings.epochs * static_cast<double>(tokens) / static_cast<double>(settings.tokens_per_step());
  if (steps > kMaxSteps) refuse("{} epochs are {:.3g} steps, and the limit is {}", settings.epochs, steps, kMaxSteps);
  return std::max<int64_t>(std::llround(std::ceil(steps)), 1);
}

}  // namespace

Request::Request(const TrainOptions& options, const RunFolder& folder)
    : stored_(options.resume ? folder.stored_settings() : std::nullopt), data_(options.data) {
  const SettingsFile config = options.config.empty() ? SettingsFile{} : read_settings_file(options.config);
  given_ = overlay(config.values, check_settings(options.settings));

  first_settings_ = stored_ ? resume(folder) : start_anew(folder);

  if (data_.empty()) data_ = config.data;
  if (data_.empty() && stored_) {
    data_ = stored_->data;
    if (std::ranges::count(data_, "-") > 0) {
      refuse("the run's text came from standard input: give it again, with - as DATA");
    }
  }
  if (data_.empty()) {
    refuse("{}name the text to train on: files, folders, or - for standard input",
           options.resume && !stored_ ? fmt::format("there is no run to resume in {}; ", quote_path(options.out)) : "");
  }
  if (first_settings_.val != "-") return;
  if (!given_.contains("val"))
    refuse("the run's validation text came from standard input: give it again, with --val -");
  if (std::ranges::count(data_, "-") > 0) refuse("standard input (-) can be read only once: as DATA or as --val");
}

Settings Request::start_anew(const RunFolder& folder) {
  const auto named = given_.find("model");
  if (named == given_.end()) return preset_settings(default_presets(given_).small, given_);
  const auto& model = std::get<std::string>(named->second);
  if (is_preset(model)) return preset_settings(model, given_);

  const BaseModel& base = base_.emplace(BaseModel::open(model, folder.path()));
  const SettingValues values = base.under(given_);
  base_preset_ = base.own_preset().value_or(default_presets(values).small);
  return preset_settings(base_preset_, values);
}

Settings Request::resume(const RunFolder& folder) {
  const Settings stored = settings_from(stored_->values);
  check_same_run(given_, stored);
  SettingValues values = overlay(stored_->values, given_);
  if (is_preset(stored.model)) return settings_from(values);

  if (folder.has_checkpoints()) {
    base_.emplace(BaseModel::kept_in(folder.path()));
    values["model"] = stored.model;
  } else {
    base_.emplace(BaseModel::open(std::get<std::string>(values["model"]), folder.path()));
  }
  return settings_from(base_->under(values));
}

Settings Request::settle(const TrainingData& data, bool on_gpu, const NoticeCallback& on_notice) const {
  const int64_t tokens = data.split().training.size();
  Settings settings = stored_ || given_.contains("model")
                          ? first_settings_
                          : preset_settings(pick_preset(tokens, on_gpu, on_notice), given_);
  if (!base_preset_.empty()) {
    notify(on_notice, "starting from the weights in {}: the steps, batches and rates that are not set come from {}",
           quote_path(settings.model), base_preset_);
  }
  if (settings.epochs > 0) {
    settings.steps = steps_in_epochs(settings, tokens);
    settings.epochs = 0;
  }
  if (stored_) check_continuation(settings, data, on_notice);
  check_split(data.split(), settings.context);
  if (settings.chunk == settings.context) {
    notify(on_notice, "a context of {} is one chunk, so no state is carried; raise --context, or lower --chunk",
           settings.context);
  }
  if (settings.steps < settings.warmup) {
    notify(on_notice, "the run ends within its warm-up of {} steps, so the rate never reaches --lr; lower --warmup",
           settings.warmup);
  }
  return settings;
}

std::string_view Request::pick_preset(int64_t tokens, bool on_gpu, const NoticeCallback& on_notice) const {
  const auto [small, large] = default_presets(given_);
  // Sizes of one's own mean the same model on every machine.
  if (given_.contains("layers") || given_.contains("heads") || given_.contains("width") || given_.contains("neurons")) {
    notify(on_notice, "no --model was named: what is not set comes from {}", small);
    return small;
  }
  const std::string_view preset = on_gpu && tokens >= kLargePresetTokens ? large : small;
  notify(on_notice, "no --model was named: {} suits {} on a {}", preset, counted(tokens, "token"),
         on_gpu ? "GPU" : "CPU");
  return preset;
}

void Request::check_continuation(const Settings& settings, const TrainingData& data,
                                 const NoticeCallback& on_notice) const {
  if (data.fingerprint() != stored_->fingerprint) {
    refuse(
        "cannot resume with other data: the text is not the one that the run began with. Give that text, or choose "
        "another --out");
  }
  const int64_t planned = settings_from(stored_->values).steps;
  if (settings.steps < planned) {
    refuse("cannot resume with fewer steps: steps is {} in the run, not {}", planned, settings.steps);
  }
  if (settings.steps > planned) {
    notify(on_notice, "the run grows from {} to {} steps{}", planned, settings.steps,
           settings.schedule == "constant" ? "" : ", and from here on the rate follows the longer schedule");
  }
}

}  // namespace whelp
