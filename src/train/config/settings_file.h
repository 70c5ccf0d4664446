#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "train/config/presets.h"
#include "whelp/settings.h"

// Presets, config files and run.toml are one TOML format.

namespace whelp {

/// A run of version 1 read its rows by other rules, and held out every tenth.
constexpr int64_t kSettingsVersion = 2;

struct SettingsFile {
  /// Checked.
  SettingValues values;
  std::vector<std::filesystem::path> data;
  /// In run.toml: see RunSpec::fingerprint.
  std::string fingerprint;
  /// In run.toml: the one that the run had as version 1, where its rows may be read or split differently now.
  std::string former_fingerprint;
  /// In run.toml: the model came with no chat template, and the one in the run's folder is whelp's.
  bool plain_template = false;
  int64_t version = kSettingsVersion;
  /// In a preset: see preset_vocabulary.
  int64_t bench_vocabulary = 0;
};

/// `source` names the text in a refusal, and comes quoted.
SettingsFile parse_settings(std::string_view toml, std::string_view source);
/// Relative paths in it start from its folder.
SettingsFile read_settings_file(const std::filesystem::path& path);

/// As run.toml. It names no data if a path is not UTF-8.
std::string format_settings(const SettingsFile& file);
/// Writes it with paths that say nothing of this machine: see shareable_path.
void write_settings_file(const std::filesystem::path& path, SettingsFile file);

/// Whether a model is looked for on the hub: its name has that form, and is no preset's and no file's.
bool is_hub_name(const std::string& model);
/// Refuses an unknown name, listing the presets.
SettingsFile read_preset(std::string_view name);

}  // namespace whelp
