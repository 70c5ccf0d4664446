#include "train/request.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "formats/hub_cache.h"
#include "formats/messages.h"
#include "models/defined_model.h"
#include "train/architecture_settings.h"
#include "train/fine_tuning.h"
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

/// In a fingerprint, before a definition's checksum.
constexpr char kDefinitionMark = '/';

/// A run records the commit that a name on the hub stood for, and the name still means that commit.
bool names_same_snapshot(const std::string& given, const std::string& stored) {
  const std::optional<HubName> name = is_hub_name(given) ? HubName::parse(given) : std::nullopt;
  return name && !is_commit(name->revision) && stored.starts_with(name->repository + '@');
}

/// Files may move. The fingerprint tells whether a text or a frozen model is the same, and any other model is read only
/// until the first checkpoint.
bool names_moved_files(std::string_view setting, const SettingValue& given, const Settings& stored) {
  if (setting == "val") return validation_share(std::get<std::string>(given)) == validation_share(stored.val);
  if (setting != "model") return false;
  const auto& model = std::get<std::string>(given);
  if (is_hub_name(model) && is_hub_name(stored.model)) return names_same_snapshot(model, stored.model);
  return !is_preset(model) && stored.has_base();
}

bool can_be_read_again(const std::filesystem::path& path) {
  std::error_code ignored;
  return path != "-" &&
         (std::filesystem::is_regular_file(path, ignored) || std::filesystem::is_directory(path, ignored));
}

/// Some presets have the name of a trained model, or of a folder.
void tell_of_namesakes(const std::string& preset, const NoticeCallback& on_notice) {
  if (std::error_code ignored; std::filesystem::is_directory(preset, ignored)) {
    notify(on_notice, "{0} is the preset, which starts from random weights; for the folder, write --model ./{0}",
           preset);
  } else if (preset == "smollm2-135m" || preset == "gpt2-124m") {
    notify(on_notice, "{} is a preset, which starts from random weights; the trained model is --model {}", preset,
           preset == "gpt2-124m" ? "openai-community/gpt2" : "HuggingFaceTB/SmolLM2-135M-Instruct");
  }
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

int64_t steps_in_epochs(const Settings& settings, const Examples& training) {
  const double steps = settings.epochs * training.steps_per_epoch(settings.sequences_per_step());
  if (steps > kMaxSteps) refuse("{} epochs are {:.3g} steps, and the limit is {}", settings.epochs, steps, kMaxSteps);
  return std::max<int64_t>(std::llround(std::ceil(steps)), 1);
}

}  // namespace

Request::Request(const TrainOptions& options, const RunFolder& folder, const HubCallbacks& hub)
    : definition_(options.definition),
      stored_(options.resume ? folder.stored_settings() : std::nullopt),
      data_(options.data) {
  const SettingsFile config = options.config.empty() ? SettingsFile{} : read_settings_file(options.config);
  given_ = overlay(config.values, check_settings(options.settings));
  name_definition();

  first_settings_ = stored_ ? resume(folder, hub) : start_anew(folder, hub);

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

void Request::name_definition() {
  if (!definition_) {
    const std::string named = architecture_in(stored_ ? stored_->values : given_);
    if (!named.starts_with(kDefinedPrefix)) return;
    refuse("{} {}, {}", stored_ ? "cannot resume: the run trains" : "the settings name",
           quote(named.substr(kDefinedPrefix.size())), kNeedsDefinition);
  }
  const SettingValue own = architecture_name(*definition_);
  if (const SettingValue& named = given_.try_emplace("architecture", own).first->second; named != own) {
    refuse("architecture is {}, but the definition makes it {}: leave out one of them", describe(named), describe(own));
  }
}

Settings Request::start_anew(const RunFolder& folder, const HubCallbacks& hub) {
  const auto named = given_.find("model");
  if (named == given_.end()) return preset_settings(default_presets(given_).small, given_);
  const auto& model = std::get<std::string>(named->second);
  if (is_preset(model)) {
    tell_of_namesakes(model, hub.on_notice);
    return preset_settings(model, given_);
  }

  const BaseModel& base = base_.emplace(BaseModel::open(model, folder.path(), hub, definition_));
  const SettingValues values = base.under(given_);
  if (architecture_in(values) != "bdh") return tuning_settings(values);
  // A BDH mostly goes on for low bits, which is more like training than tuning.
  base_preset_ = base.own_preset().value_or(default_presets(values).small);
  return preset_settings(base_preset_, values);
}

Settings Request::resume(const RunFolder& folder, const HubCallbacks& hub) {
  const Settings stored = settings_from(stored_->values);
  check_same_run(given_, stored);
  SettingValues values = overlay(stored_->values, given_);
  if (!stored.has_base()) return settings_from(values);

  auto& model = std::get<std::string>(values["model"]);
  const bool needs_base = stored.lora > 0 || !folder.has_checkpoints();
  if (!needs_base || names_same_snapshot(model, stored.model)) model = stored.model;
  base_.emplace(needs_base ? BaseModel::open(model, folder.path(), hub, definition_)
                           : BaseModel::kept_in(folder.path(), definition_));
  return settings_from(base_->under(values));
}

bool Request::changes(const std::string& setting) const {
  if (!stored_ || !given_.contains(setting)) return false;
  return given_.at(setting) != values_of(settings_from(stored_->values))[setting];
}

bool Request::waive_validation(const TrainingData& data) {
  if (!is_tuning() || given_.contains("val") || !is_a_few_rows(data) || !std::ranges::all_of(data_, can_be_read_again))
    return false;
  first_settings_.val = "0";
  return true;
}

Course Request::settle(const TrainingData& data, bool on_gpu, const NoticeCallback& on_notice) const {
  Course course{stored_ || given_.contains("model")
                    ? first_settings_
                    : preset_settings(pick_preset(data.training_tokens(), on_gpu, on_notice), given_),
                {},
                data.fingerprint()};
  Settings& settings = course.settings;
  if (settings.lora > 0) {
    course.base_fingerprint = base_->fingerprint();
    course.fingerprint += '+' + course.base_fingerprint;
  }
  if (definition_) {
    Settings unadapted = settings;
    unadapted.lora = 0;
    const auto model = architecture_for(unadapted, data.tokenizer().size());
    course.fingerprint += kDefinitionMark + dynamic_cast<const DefinedModel&>(*model).checksum();
  }
  if (stored_) check_same_inputs(course, data);
  if (!base_preset_.empty()) {
    notify(on_notice, "starting from the weights in {}: the steps, batches and rates that are not set come from {}",
           quote_path(settings.model), base_preset_);
  }

  if (is_tuning()) tune_context(settings, given_, data);
  const auto arrange = [&](const NoticeCallback& listener) {
    course.examples = data.arrange({settings.context, settings.pack, settings.eval_tokens}, listener);
  };
  arrange(on_notice);
  if (settings.carry_state && (course.examples.training->packed() || course.examples.validation->packed())) {
    refuse("carry_state needs each row in a sequence of its own, and these rows are packed: add --pack=false");
  }
  if (course.examples.held_out_tokens == 0 && !stored_ && !given_.contains("keep")) settings.keep = "last";
  if (is_tuning()) tune_steps(settings, given_, course.examples, on_gpu);
  if (settings.epochs > 0) {
    settings.steps = steps_in_epochs(settings, *course.examples.training);
    settings.epochs = 0;
  }
  if (is_tuning()) {
    tune_intervals(settings, given_);
    if (course.examples.validation->tokens() > settings.eval_tokens && !given_.contains("eval_tokens")) arrange({});
  }

  if (stored_) check_length(settings, on_notice);
  if (settings.chunk == settings.context) {
    notify(on_notice, "a context of {} is one chunk, so no state is carried; raise --context, or lower --chunk",
           settings.context);
  }
  if (settings.steps < settings.warmup) {
    notify(on_notice, "the run ends within its warm-up of {} steps, so the rate never reaches --lr; lower --warmup",
           settings.warmup);
  }
  return course;
}

std::string_view Request::pick_preset(int64_t tokens, bool on_gpu, const NoticeCallback& on_notice) const {
  const auto [small, large] = default_presets(given_);
  // Sizes of one's own mean the same model on every machine.
  if (definition_ || given_.contains("layers") || given_.contains("heads") || given_.contains("width") ||
      given_.contains("neurons")) {
    notify(on_notice, "no --model was named: what is not set comes from {}", small);
    return small;
  }
  const std::string_view preset = on_gpu && tokens >= kLargePresetTokens ? large : small;
  notify(on_notice, "no --model was named: {} suits {} on a {}", preset, counted(tokens, "token"),
         on_gpu ? "GPU" : "CPU");
  return preset;
}

void Request::check_same_inputs(const Course& course, const TrainingData& data) const {
  if (course.fingerprint == stored_->fingerprint) return;
  if (definition_ &&
      stored_->fingerprint.starts_with(course.fingerprint.substr(0, course.fingerprint.rfind(kDefinitionMark)))) {
    refuse(
        "cannot resume with another definition: it gives other parameters, or computes something else, than when the "
        "run began. Use the code that began it, or choose another --out");
  }
  if (course.settings.lora > 0 && stored_->fingerprint.starts_with(data.fingerprint())) {
    refuse(
        "cannot resume with another base model: the weights of {} are not those that the adapter was trained on. "
        "Name that model with --model, or choose another --out",
        quote_path(course.settings.model));
  }
  refuse(
      "cannot resume with other data: the text is not the one that the run began with. Give that text, or choose "
      "another --out");
}

void Request::check_length(const Settings& settings, const NoticeCallback& on_notice) const {
  const int64_t planned = settings_from(stored_->values).steps;
  if (settings.steps < planned) {
    refuse("cannot resume with fewer steps: steps is {} in the run, not {}", planned, settings.steps);
  }
  if (settings.steps > planned) {
    notify(on_notice, "the run grows from {} to {} steps{}", planned, settings.steps,
           settings.schedule == "constant" ? "" : ", and from here on the rate follows the longer schedule");
  }
}

std::shared_ptr<const Architecture> Request::architecture_for(const Settings& settings, int64_t vocabulary,
                                                              std::optional<DType> frozen_dtype) const {
  return base_ ? base_->architecture_for(settings, frozen_dtype) : make_architecture(settings, vocabulary, definition_);
}

}  // namespace whelp
