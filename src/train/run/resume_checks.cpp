#include "train/run/resume_checks.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "core/mentions.h"
#include "hub/cache.h"
#include "hub/data_sets.h"
#include "io/messages.h"
#include "models/defined_model.h"
#include "train/config/optimizer_settings.h"
#include "train/config/resolve.h"
#include "train/config/settings_table.h"

namespace whelp {
namespace {

/// Files may move. The fingerprint tells whether a text or a frozen model is the same, and any other model is read only
/// until the first checkpoint.
bool names_moved_files(std::string_view setting, const SettingValue& given, const Settings& stored) {
  if (setting == "val") return validation_share(std::get<std::string>(given)) == validation_share(stored.val);
  if (setting != "model") return false;
  const auto& model = std::get<std::string>(given);
  if (is_hub_name(model) && is_hub_name(stored.model)) return names_same_snapshot(model, stored.model);
  return !is_preset(model) && stored.has_base();
}

}  // namespace

bool names_same_snapshot(const std::string& given, const std::string& stored) {
  const std::optional<HubName> name = is_hub_name(given) ? HubName::parse(given) : std::nullopt;
  return name && !is_commit(name->revision) && stored.starts_with(name->at(""));
}

std::vector<std::filesystem::path> stored_data(const SettingsFile& stored) {
  if (std::ranges::count(stored.data, "-") > 0) {
    refuse("the run's text came from standard input: give it again, with - as {}", data_argument());
  }
  for (const std::filesystem::path& path : stored.data) {
    if (std::error_code ignored; is_hub_data(path.string()) || std::filesystem::exists(path, ignored)) continue;
    refuse("cannot find {}, which the run trains on: give it again as {}", quote_path(path), data_argument());
  }
  return stored.data;
}

void check_same_settings(const SettingValues& given, const Settings& stored) {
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
  refuse("cannot resume with other settings: {}. Leave them out, or choose another {}", fmt::join(differences, "; "),
         option("out"));
}

void check_same_inputs(const RunSpec& spec, const TrainingData& data, const std::string& expected) {
  if (spec.fingerprint == expected) return;
  const size_t mark = spec.fingerprint.find(kDefinitionMark);
  if (mark != std::string::npos && expected.starts_with(spec.fingerprint.substr(0, mark + 1))) {
    refuse("cannot resume with another definition: {}. Use the one that began it, or choose another {}",
           describe_definition_change(expected.substr(mark + 1), spec.fingerprint.substr(mark + 1)), option("out"));
  }
  if (spec.settings.lora > 0 && expected.starts_with(data.fingerprint())) {
    refuse(
        "cannot resume with another base model: the weights of {} are not those that the adapter was trained on. "
        "Name that model with {}, or choose another {}",
        quote_path(spec.settings.model), option("model"), option("out"));
  }
  refuse(
      "cannot resume with other data: the text is not the one that the run began with, or is not read with the same "
      "settings. Give that text, or choose another {}",
      option("out"));
}

void check_length(const Settings& settings, const SettingsFile& stored, const NoticeCallback& on_notice) {
  const int64_t planned = settings_from(stored.values).steps;
  if (settings.steps < planned) {
    refuse("cannot resume with fewer steps: steps is {} in the run, not {}", planned, settings.steps);
  }
  if (settings.steps > planned) {
    notify(on_notice, "the run grows from {} to {} steps{}", planned, settings.steps,
           settings.schedule == "constant" ? "" : ", and from here on the learning rate follows the longer schedule");
  }
}

}  // namespace whelp
