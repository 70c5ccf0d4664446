#include "whelp/train.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "api/open_device.h"
#include "formats/messages.h"
#include "text/chat_template.h"
#include "train/optimizer_settings.h"
#include "train/settings_table.h"
#include "train/trainer.h"

namespace whelp {
namespace {

DeviceChoice device_choice(const Settings& settings) {
  return {settings.device, settings.precision, static_cast<int>(settings.threads), settings.deterministic,
          settings.portable};
}

HubCallbacks hub_callbacks(const TrainCallbacks& callbacks) {
  const auto on_progress = [&callbacks](const DownloadProgress& progress) {
    if (callbacks.on_download) callbacks.on_download(progress.file, progress.bytes, progress.total_bytes);
  };
  return {callbacks.on_notice, on_progress, callbacks.should_stop};
}

TrainingData read_data(Request& request, const RunFolder& folder, const TrainCallbacks& callbacks) {
  const auto read = [&](const NoticeCallback& on_notice) {
    const Settings& settings = request.first_settings();
    return TrainingData(request.data(), settings, folder.path(),
                        request.base() != nullptr ? &request.base()->tokenizer() : nullptr, on_notice,
                        {.format = settings.format,
                         .special_tokens = !settings.split_special_tokens,
                         .cancelled = callbacks.should_stop});
  };
  TrainingData data = read(callbacks.on_notice);
  if (request.waive_validation(data)) return read({});
  return data;
}

/// A job, with the device that it is planned for.
struct Preparation {
  Preparation(const TrainOptions& options, const RunFolder& folder, const TrainCallbacks& callbacks)
      : request(options, folder, hub_callbacks(callbacks)),
        chosen(open_device(device_choice(request.first_settings()), callbacks.on_notice)),
        job(request, read_data(request, folder, callbacks), *chosen.device, chosen.precision,
            options.resume ? folder.newest_checkpoint(callbacks.on_notice) : std::nullopt, callbacks.on_notice) {}

  Request request;
  ChosenDevice chosen;
  Job job;
};

std::string as_text(const SettingValue& value) {
  return std::visit([](const auto& held) { return fmt::to_string(held); }, value);
}

/// As in "adamw, lamb: 0.1; sgd: 0". It is empty for a setting that is not the optimizer's.
std::string optimizers_defaults(const std::string& setting, const SettingValues& preset) {
  using Group = std::pair<std::string, std::string>;  // a default, and the optimizers that have it
  std::vector<Group> groups;
  for (const OptimizerChoice& optimizer : optimizer_choices()) {
    const auto own = optimizer.defaults.find(setting);
    if (own == optimizer.defaults.end()) continue;
    const std::string value = preset_for(optimizer, preset).contains(setting) ? "the preset's" : as_text(own->second);
    if (const auto group = std::ranges::find(groups, value, &Group::first); group != groups.end()) {
      group->second += fmt::format(", {}", optimizer.name);
    } else {
      groups.emplace_back(value, optimizer.name);
    }
  }
  std::string text;
  for (const auto& [value, names] : groups) text += fmt::format("{}{}: {}", text.empty() ? "" : "; ", names, value);
  return text;
}

/// The table's help, with the values to choose from and any default that no preset changes.
std::string full_help(const Setting& setting, const SettingValues& preset) {
  std::string help(setting.help);
  if (setting.name == "model") return fmt::format("{}: {}", help, fmt::join(preset_names(), ", "));
  if (!setting.choices.empty()) help += fmt::format(": {}", fmt::join(setting.choices, ", "));
  if (const std::string defaults = optimizers_defaults(std::string(setting.name), preset); !defaults.empty()) {
    return fmt::format("{} [{}]", help, defaults);
  }
  const std::string value = as_text(setting.get({}));
  const bool plain = value.empty() || value == "0" || value == "false" || setting.name == "min_lr";
  return plain || preset.contains(std::string(setting.name)) ? help : fmt::format("{} [{}]", help, value);
}

}  // namespace

std::vector<SettingInfo> training_settings() {
  SettingValues in_presets;
  for (const std::string_view name : preset_names()) in_presets.merge(read_preset(name).values);
  std::vector<SettingInfo> infos;
  for (const Setting& setting : settings_table()) {
    infos.push_back(
        {std::string(setting.name), setting.type(), std::string(setting.group), full_help(setting, in_presets)});
  }
  return infos;
}

TrainResult train(const TrainOptions& options, const TrainCallbacks& callbacks) {
  RunFolder folder(options.out);
  folder.claim(options.resume);
  std::optional<Preparation> prepared;
  const TrainResult never_started{.train_loss = kNoLoss, .best_val_loss = kNoLoss, .interrupted = true};
  try {
    prepared.emplace(options, folder, callbacks);
  } catch (const DownloadCancelled&) {
    return never_started;
  } catch (const Cancelled&) {
    return never_started;
  }
  const Job& job = prepared->job;
  if (options.resume && !job.checkpoint) notify(callbacks.on_notice, "there is no checkpoint yet: starting at step 0");

  Learner learner(job);
  folder.begin({values_of(job.settings), prepared->request.data(), job.fingerprint});
  if (job.data.has_chats() && !job.data.tokenizer().chat_template()) {
    notify(callbacks.on_notice, "the model has no chat template, so it learns whelp's plain one");
    write_file(folder.path() / "chat_template.jinja", default_chat_template());
  }
  if (BaseModel* base = prepared->request.base()) {
    if (job.data.has_chats()) base->end_at_turns();
    base->keep(folder.path(), *job.model);
  }
  return Trainer(job, learner, folder, callbacks).run();
}

TrainPlan plan_training(const TrainOptions& options, const TrainCallbacks& callbacks) {
  return Preparation(options, RunFolder(options.out), callbacks).job.summary();
}

}  // namespace whelp
