#include "train/run/run_request.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/mentions.h"
#include "io/ascii.h"
#include "io/messages.h"
#include "models/defined_model.h"
#include "models/registry.h"
#include "text/jinja/dates.h"
#include "train/config/architecture_settings.h"
#include "train/config/resolve.h"
#include "train/config/settings_table.h"
#include "train/run/fine_tuning.h"
#include "train/run/long_rows.h"
#include "train/run/resume_checks.h"

namespace whelp {
namespace {

Family::Presets default_presets(const SettingValues& given) { return family_named(architecture_in(given)).presets; }

const Mix* mix_in(const SettingValues& values) {
  return values.contains("quant") ? find_mix(setting_in<std::string>(values, "quant")) : nullptr;
}

/// On fewer, the large preset only learns the text by heart.
constexpr int64_t kLargePresetTokens = 500'000;

bool can_be_read_again(const std::filesystem::path& path) {
  std::error_code ignored;
  return path != "-" && !std::filesystem::is_other(path, ignored);
}

/// Some presets have the name of a trained model, or of a folder.
void tell_of_namesakes(const std::string& preset, const NoticeCallback& on_notice) {
  if (std::error_code ignored; std::filesystem::is_directory(preset, ignored)) {
    notify(on_notice, "{0} is the preset, which starts from random weights; for the folder, write {1}", preset,
           option("model", "./" + preset));
    return;
  }
  const Family::Presets presets = default_presets(read_preset(preset).values);
  if (presets.namesakes.contains(preset)) {
    notify(on_notice, "{} is a preset, which starts from random weights; the trained model is {}", preset,
           option("model", presets.namesakes.at(preset)));
  }
}

void check_name_is_free(const std::string& model_type) {
  if (find_family(model_type) == nullptr) return;
  refuse("a definition's model_type cannot be {}, which is built in: choose another name", quote(model_type));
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
  // A stored model keeps its name, even if whelp has since gained a family of that name.
  if (definition_ && !stored_ && !base_) check_name_is_free(definition_->model_type());
  if (first_settings_.template_date.empty()) first_settings_.template_date = today();
  time_of(first_settings_.template_date);  // refuses what is no date

  if (data_.empty()) data_ = config.data;
  if (data_.empty() && stored_) data_ = stored_data(*stored_);
  if (data_.empty()) {
    refuse("{}name the text to train on: {}",
           options.resume && !stored_ ? fmt::format("there is no run to resume in {}; ", quote_path(options.out)) : "",
           data_sources());
  }
  if (stored_ && V1Migration::is_needed(*stored_)) {
    migration_.emplace(*stored_, folder, data_, first_settings_.val, base());
  }
  if (first_settings_.val != "-") return;
  if (!given_.contains("val")) {
    refuse("the run's validation text came from standard input: give it again, with {}", option("val", "-"));
  }
  if (std::ranges::count(data_, "-") > 0) {
    refuse("standard input (-) can be read only once: as {} or as {}", data_argument(), option("val"));
  }
}

void RunRequest::name_definition() {
  if (!definition_) {
    const std::string named = architecture_in(stored_ ? stored_->values : given_);
    if (!named.starts_with(kDefinedPrefix)) return;
    refuse("{} {}, {}", stored_ ? "cannot resume: the run trains" : "the settings name",
           quote(named.substr(kDefinedPrefix.size())), kNeedsDefinition);
  }
  const SettingValue own = architecture_name(defined_family(definition_));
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

  const BaseModel& base = base_.emplace(BaseModel::open(model, folder.path(), hub, definition_, mix_in(given_)));
  const SettingValues values = base.under(given_);
  if (family_named(architecture_in(values)).is_fine_tuned) return tuning_settings(values);
  base_preset_ = base.own_preset().value_or(default_presets(values).small);
  return preset_settings(base_preset_, values);
}

Settings RunRequest::resume(const RunFolder& folder, const HubCallbacks& hub) {
  const Settings stored = settings_from(stored_->values);
  check_same_settings(given_, stored);
  SettingValues values = overlay(stored_->values, given_);
  const bool has_own_template = !stored.chat_template.empty() && lower_case(stored.chat_template) != kNoChatTemplate;
  if (has_own_template && !given_.contains("chat_template") && std::filesystem::exists(folder.template_path())) {
    values["chat_template"] = folder.template_path().string();
  }
  if (!stored.has_base()) return settings_from(values);

  auto& model = std::get<std::string>(values["model"]);
  const bool needs_base = stored.lora > 0 || !folder.has_checkpoints();
  if (!needs_base || names_same_snapshot(model, stored.model)) model = stored.model;
  base_.emplace(needs_base ? BaseModel::open(model, folder.path(), hub, definition_, mix_in(values))
                           : BaseModel::kept_in(folder.path(), definition_));
  if (!needs_base && stored_->plain_template) forget_chat_template(base_->tokenizer());
  return settings_from(base_->under(values));
}

DataSource RunRequest::data_source() {
  DataSource source{.paths = data_,
                    .out = out_,
                    .tokenizer = base_ ? &base_->tokenizer() : nullptr,
                    .val_is_chosen = given_.contains("val") || (stored_ && stored_->values.contains("val"))};
  if (migration_) migration_->adapt(source);
  return source;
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
    spec.fingerprint += kBaseMark + spec.base_fingerprint;
  }
  if (definition_) {
    Settings unadapted = settings;
    unadapted.lora = 0;
    const auto model = architecture_for(unadapted, data.tokenizer().size());
    spec.fingerprint += kDefinitionMark + definition_fingerprint(*model);
  }
  if (stored_) {
    const std::string expected = migration_ ? migration_->migrate(spec, data, on_notice) : stored_->fingerprint;
    check_same_inputs(spec, data, expected);
  }
  if (base_ && base_->has_blocks() && settings.lora == 0) {
    notify(
        on_notice,
        "training all of {} starts from its dequantized weights, which keep their rounding errors; {} keeps its blocks",
        quote_path(settings.model), option("lora", 16));
  }
  if (!base_preset_.empty()) {
    notify(on_notice,
           "starting from the weights in {}: the steps, batches and learning rates that are not set come from {}",
           quote_path(settings.model), base_preset_);
  }

  if (is_tuning() && !given_.contains("context")) {
    tune_context(settings, given_, data);
    hold_long_rows(settings, data, base_->positions(), fits, on_notice);
  } else if (migration_ && base_ && !given_.contains("context")) {
    migration_->refit_context(settings, data, base_->positions(), on_notice);
  }
  const auto arrange = [&](const NoticeCallback& listener) {
    spec.examples = data.arrange({settings.context, settings.pack, settings.eval_tokens}, listener);
  };
  arrange(on_notice);
  if (settings.carry_state && (spec.examples.training->packed() || spec.examples.validation->packed())) {
    refuse("carry_state needs each row in a sequence of its own, and these rows are packed: add {}",
           option("pack", false));
  }
  if (spec.examples.held_out_tokens == 0 && !stored_ && !given_.contains("keep")) settings.keep = "last";
  if (is_tuning()) tune_steps(settings, given_, spec.examples, on_gpu);
  if (settings.epochs > 0) {
    settings.steps = steps_in_epochs(settings, *spec.examples.training);
    settings.epochs = 0;
    if (migration_) migration_->keep_length(spec);
  }
  if (is_tuning()) {
    tune_intervals(settings, given_);
    if (spec.examples.validation->tokens() > settings.eval_tokens && !given_.contains("eval_tokens")) arrange({});
  }

  if (stored_) check_length(settings, *stored_, on_notice);
  if (settings.chunk == settings.context) {
    notify(on_notice, "a context of {} is one chunk, so no state is carried; raise {}, or lower {}", settings.context,
           option("context"), option("chunk"));
  }
  if (settings.steps < settings.warmup) {
    notify(on_notice, "the run ends within its warm-up of {} steps, so the learning rate never reaches {}; lower {}",
           settings.warmup, option("lr"), option("warmup"));
  }
  return spec;
}

std::string_view RunRequest::pick_preset(int64_t tokens, bool on_gpu, const NoticeCallback& on_notice) const {
  const auto [small, large, namesakes] = default_presets(given_);
  // Sizes of one's own mean the same model on every machine.
  if (definition_ || has_sizes(given_)) {
    notify(on_notice, "no {} was named: what is not set comes from {}", option("model"), small);
    return small;
  }
  const std::string_view preset = on_gpu && tokens >= kLargePresetTokens ? large : small;
  notify(on_notice, "no {} was named: {} suits {} on a {}", option("model"), preset, counted(tokens, "token"),
         on_gpu ? "GPU" : "CPU");
  return preset;
}

std::shared_ptr<const Architecture> RunRequest::architecture_for(const Settings& settings, int64_t vocabulary) const {
  return base_ ? base_->architecture_for(settings, {}) : make_architecture(settings, vocabulary, definition_);
}

}  // namespace whelp
