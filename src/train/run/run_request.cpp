#include "train/run/run_request.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "hub/cache.h"
#include "hub/data_sets.h"
#include "io/ascii.h"
#include "io/messages.h"
#include "models/defined_model.h"
#include "text/chat/template.h"
#include "text/jinja/dates.h"
#include "train/config/architecture_settings.h"
#include "train/config/optimizer_settings.h"
#include "train/config/resolve.h"
#include "train/config/settings_table.h"
#include "train/run/fine_tuning.h"
#include "train/run/long_rows.h"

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
  return path != "-" && !std::filesystem::is_other(path, ignored);
}

bool are_same_files(std::span<const std::filesystem::path> these, std::span<const std::filesystem::path> those) {
  return std::ranges::equal(these, those, [](const auto& one, const auto& other) {
    std::error_code ignored;
    return std::filesystem::equivalent(one, other, ignored);
  });
}

/// The part of a RunSpec::fingerprint that is the data's.
std::string data_part(const std::string& fingerprint) { return fingerprint.substr(0, fingerprint.find_first_of("+/")); }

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

RunRequest::RunRequest(const TrainOptions& options, const RunFolder& folder, const HubCallbacks& hub)
    : definition_(options.definition),
      stored_(options.resume ? folder.stored_settings() : std::nullopt),
      data_(options.data),
      out_(folder.path()) {
  const SettingsFile config = options.config.empty() ? SettingsFile{} : read_settings_file(options.config);
  given_ = overlay(config.values, check_settings(options.settings));
  name_definition();

  first_settings_ = stored_ ? resume(folder, hub) : start_anew(folder, hub);
  if (first_settings_.template_date.empty()) first_settings_.template_date = today();
  time_of(first_settings_.template_date);  // refuses what is no date

  if (data_.empty()) data_ = config.data;
  if (data_.empty() && stored_) {
    data_ = stored_->data;
    if (std::ranges::count(data_, "-") > 0) {
      refuse("the run's text came from standard input: give it again, with - as DATA");
    }
    for (const std::filesystem::path& path : data_) {
      if (std::error_code ignored; is_hub_data(path.string()) || std::filesystem::exists(path, ignored)) continue;
      refuse("cannot find {}, which the run trains on: give it again as DATA", quote_path(path));
    }
  }
  if (data_.empty()) {
    refuse("{}name the text to train on: files, folders, or - for standard input",
           options.resume && !stored_ ? fmt::format("there is no run to resume in {}; ", quote_path(options.out)) : "");
  }
  if (stored_ && stored_->version == 1) remember_former_run();
  if (former_run_ || (stored_ && !stored_->former_fingerprint.empty())) keep_tokenizer();
  if (first_settings_.val != "-") return;
  if (!given_.contains("val"))
    refuse("the run's validation text came from standard input: give it again, with --val -");
  if (std::ranges::count(data_, "-") > 0) refuse("standard input (-) can be read only once: as DATA or as --val");
}

void RunRequest::name_definition() {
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

Settings RunRequest::start_anew(const RunFolder& folder, const HubCallbacks& hub) {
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

Settings RunRequest::resume(const RunFolder& folder, const HubCallbacks& hub) {
  const Settings stored = settings_from(stored_->values);
  check_same_run(given_, stored);
  SettingValues values = overlay(stored_->values, given_);
  const bool has_own_template = !stored.chat_template.empty() && lower_case(stored.chat_template) != kNoChatTemplate;
  if (has_own_template && !given_.contains("chat_template") && std::filesystem::exists(folder.template_path())) {
    values["chat_template"] = folder.template_path().string();
  }
  if (!stored.has_base()) return settings_from(values);

  auto& model = std::get<std::string>(values["model"]);
  const bool needs_base = stored.lora > 0 || !folder.has_checkpoints();
  if (!needs_base || names_same_snapshot(model, stored.model)) model = stored.model;
  base_.emplace(needs_base ? BaseModel::open(model, folder.path(), hub, definition_)
                           : BaseModel::kept_in(folder.path(), definition_));
  if (TokenizerInfo info = base_->tokenizer().info();
      !needs_base &&
      (stored_->plain_template || (stored_->version == 1 && info.chat_template == default_chat_template()))) {
    info.chat_template.reset();  // the rows are read as they were at the start
    base_->tokenizer().set_info(std::move(info));
  }
  return settings_from(base_->under(values));
}

void RunRequest::remember_former_run() {
  const Settings stored = settings_from(stored_->values);
  const std::vector<std::filesystem::path> vals{stored.val, first_settings_.val};
  const bool same_paths = are_same_files(data_, stored_->data) &&
                          (vals[0] == vals[1] || are_same_files(std::span(vals).first(1), std::span(vals).last(1)));
  const std::optional<std::string> own_template = base_ ? base_->tokenizer().chat_template() : std::nullopt;
  former_run_ = {data_part(stored_->fingerprint), same_paths ? last_start_of(out_) : std::nullopt,
                 own_template.value_or(std::string(default_chat_template()))};
  // That version wrote down the default share as if it had been chosen.
  if (stored.val == Settings{}.val) stored_->values.erase("val");
}

void RunRequest::keep_tokenizer() {
  const bool has_rows = stored_->fingerprint.find('.') != std::string::npos;
  // Some of a folder's files, from which the tokenizer was learned, may now be left out.
  const bool has_folder = std::ranges::any_of(data_, [](const std::filesystem::path& path) {
    std::error_code ignored;
    return std::filesystem::is_directory(path, ignored);
  });
  if (base_ || !(has_rows || has_folder) || !std::filesystem::exists(out_ / "tokenizer.json")) return;
  former_tokenizer_ = load_tokenizer(out_);
  TokenizerInfo info = former_tokenizer_->info();
  info.chat_template.reset();
  former_tokenizer_->set_info(std::move(info));
}

DataSource RunRequest::data_source() {
  return {.paths = data_,
          .out = out_,
          .tokenizer = base_ ? &base_->tokenizer() : former_tokenizer_.get(),
          .val_is_chosen = given_.contains("val") || (stored_ && stored_->values.contains("val")),
          .former_run = former_run_};
}

SettingsFile RunRequest::record(const RunSpec& spec, const TrainingData& data) const {
  SettingsFile file{.values = values_of(spec.settings),
                    .data = data_,
                    .fingerprint = spec.fingerprint,
                    .former_fingerprint = spec.former_fingerprint,
                    .plain_template = data.has_chats() && !data.tokenizer().chat_template()};
  if (data.uses_own_split()) file.values.erase("val");
  if (!data.has_chats()) file.values.erase("template_date");
  return file;
}

bool RunRequest::changes(const std::string& setting) const {
  if (!stored_ || !given_.contains(setting)) return false;
  return given_.at(setting) != values_of(settings_from(stored_->values))[setting];
}

bool RunRequest::waive_validation(const TrainingData& data) {
  if (!is_tuning() || given_.contains("val") || data.uses_own_split() || !is_a_few_rows(data) ||
      !std::ranges::all_of(data_, can_be_read_again))
    return false;
  first_settings_.val = "0";
  return true;
}

RunSpec RunRequest::settle(const TrainingData& data, bool on_gpu, const FitsMemory& fits,
                           const NoticeCallback& on_notice) const {
  RunSpec spec{stored_ || given_.contains("model")
                   ? first_settings_
                   : preset_settings(pick_preset(data.training_tokens(), on_gpu, on_notice), given_),
               {},
               data.fingerprint()};
  Settings& settings = spec.settings;
  settings.template_date = first_settings_.template_date;
  if (settings.lora > 0) {
    spec.base_fingerprint = base_->fingerprint();
    spec.fingerprint += '+' + spec.base_fingerprint;
  }
  if (definition_) {
    Settings unadapted = settings;
    unadapted.lora = 0;
    const auto model = architecture_for(unadapted, data.tokenizer().size());
    spec.fingerprint += kDefinitionMark + dynamic_cast<const DefinedModel&>(*model).checksum();
  }
  if (stored_) check_same_inputs(spec, data, on_notice);
  if (!base_preset_.empty()) {
    notify(on_notice, "starting from the weights in {}: the steps, batches and rates that are not set come from {}",
           quote_path(settings.model), base_preset_);
  }

  if (is_tuning() && !given_.contains("context")) {
    tune_context(settings, given_, data);
    hold_long_rows(settings, data, base_->positions(), fits, on_notice);
  } else if (data.is_former_data() && base_ && !given_.contains("context")) {
    refit_context(settings, data, on_notice);
  }
  const auto arrange = [&](const NoticeCallback& listener) {
    spec.examples = data.arrange({settings.context, settings.pack, settings.eval_tokens}, listener);
  };
  arrange(on_notice);
  if (settings.carry_state && (spec.examples.training->packed() || spec.examples.validation->packed())) {
    refuse("carry_state needs each row in a sequence of its own, and these rows are packed: add --pack=false");
  }
  if (spec.examples.held_out_tokens == 0 && !stored_ && !given_.contains("keep")) settings.keep = "last";
  if (is_tuning()) tune_steps(settings, given_, spec.examples, on_gpu);
  if (settings.epochs > 0) {
    settings.steps = steps_in_epochs(settings, *spec.examples.training);
    settings.epochs = 0;
    // An epoch may have had more steps when the run began.
    if (!spec.former_fingerprint.empty())
      settings.steps = std::max(settings.steps, settings_from(stored_->values).steps);
  }
  if (is_tuning()) {
    tune_intervals(settings, given_);
    if (spec.examples.validation->tokens() > settings.eval_tokens && !given_.contains("eval_tokens")) arrange({});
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
  return spec;
}

std::string_view RunRequest::pick_preset(int64_t tokens, bool on_gpu, const NoticeCallback& on_notice) const {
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

void RunRequest::check_same_inputs(RunSpec& spec, const TrainingData& data, const NoticeCallback& on_notice) const {
  std::string expected = stored_->fingerprint;
  spec.former_fingerprint = stored_->former_fingerprint;
  if (data.is_former_data() || (former_run_ && former_tokenizer_)) spec.former_fingerprint = expected;
  if (data.is_former_data()) expected.replace(0, data_part(expected).size(), data.fingerprint());
  if (spec.fingerprint == expected) {
    if (!data.is_former_data()) return;
    notify(on_notice,
           "the run's rows are now read or split differently than when it began: it goes on with the right reading, "
           "and its best validation loss starts afresh. Rows that are now held out may have been trained on");
    return;
  }
  if (definition_ && expected.starts_with(spec.fingerprint.substr(0, spec.fingerprint.rfind(kDefinitionMark)))) {
    refuse(
        "cannot resume with another definition: it gives other parameters, or computes something else, than when the "
        "run began. Use the code that began it, or choose another --out");
  }
  if (spec.settings.lora > 0 && expected.starts_with(data.fingerprint())) {
    refuse(
        "cannot resume with another base model: the weights of {} are not those that the adapter was trained on. "
        "Name that model with --model, or choose another --out",
        quote_path(spec.settings.model));
  }
  refuse(
      "cannot resume with other data: the text is not the one that the run began with, or is not read with the same "
      "settings. Give that text, or choose "
      "another --out");
}

void RunRequest::refit_context(Settings& settings, const TrainingData& data, const NoticeCallback& on_notice) const {
  const std::string tokens = data.fingerprint().substr(0, data.fingerprint().find('.'));
  if (!data.has_rows() || stored_->fingerprint.starts_with(tokens)) return;
  Settings fitted = settings;
  fitted.context = std::min(base_->positions(), kLongestTuningContext);
  tune_context(fitted, {}, data);
  if (fitted.context <= settings.context) return;
  notify(on_notice, "the context grows from {} to {}, to hold the rows as they are read now", settings.context,
         fitted.context);
  settings.context = fitted.context;
}

void RunRequest::check_length(const Settings& settings, const NoticeCallback& on_notice) const {
  const int64_t planned = settings_from(stored_->values).steps;
  if (settings.steps < planned) {
    refuse("cannot resume with fewer steps: steps is {} in the run, not {}", planned, settings.steps);
  }
  if (settings.steps > planned) {
    notify(on_notice, "the run grows from {} to {} steps{}", planned, settings.steps,
           settings.schedule == "constant" ? "" : ", and from here on the rate follows the longer schedule");
  }
}

std::shared_ptr<const Architecture> RunRequest::architecture_for(const Settings& settings, int64_t vocabulary) const {
  return base_ ? base_->architecture_for(settings, {}) : make_architecture(settings, vocabulary, definition_);
}

}  // namespace whelp
