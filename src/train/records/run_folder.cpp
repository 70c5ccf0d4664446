#include "train/records/run_folder.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "weights/adapter.h"
#include "weights/folder_source.h"

namespace whelp {

namespace fs = std::filesystem;

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  if (path_.empty()) refuse("{} needs the name of a folder", option("out"));
}

fs::path RunFolder::checkpoint_path(int64_t step) const {
  return checkpoints_folder() / fmt::format("step-{:08}.safetensors", step);
}

void RunFolder::claim(bool resume) {
  const std::string name = quote_path(path_);
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (status.type() == fs::file_type::not_found) return;
  if (error) refuse("cannot use {} as {}: {}", name, option("out"), error.message());
  if (!fs::is_directory(status)) refuse("{} is not a folder: choose another {}", name, option("out"));

  lock_ = FileLock::try_acquire(path_);
  if (!lock_)
    refuse("another process is training in {}: wait for it to end, or choose another {}", name, option("out"));
  if (fs::exists(settings_path())) {
    if (!resume)
      refuse("{} already holds a run: continue it with {}, or choose another {}", name, option("resume", true),
             option("out"));
    return;
  }
  for (const char* file : {kConfigFile, kWeightsFile, kShardIndexFile, kAdapterConfigFile, kAdapterWeightsFile}) {
    if (fs::exists(path_ / file))
      refuse("{} holds a model, which training would overwrite: choose another {}", name, option("out"));
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    // A fresh volume, a file browser or a killed process leaves these, and a run writes over none of them.
    const std::string held = entry.path().filename().string();
    if (held.starts_with('.') || held == "lost+found") continue;
    refuse("{} is not empty (it holds {}): choose another {}", name, quote_path(held), option("out"));
  }
}

std::optional<SettingsFile> RunFolder::stored_settings() const {
  if (!fs::exists(settings_path())) return std::nullopt;
  SettingsFile file = read_settings_file(settings_path());
  if (file.fingerprint.empty()) {
    refuse("{} was not written by a run, so there is none to resume: choose another {}", quote_path(settings_path()),
           option("out"));
  }
  return file;
}

std::vector<int64_t> RunFolder::checkpoint_steps() const {
  std::vector<int64_t> steps;
  if (!fs::exists(checkpoints_folder())) return steps;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoints_folder())) {
    const std::string name = entry.path().filename().string();
    int64_t step = 0;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), step);
    if (name == checkpoint_path(step).filename()) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater{});
  return steps;
}

std::optional<Checkpoint> RunFolder::newest_checkpoint(const NoticeCallback& on_notice) const {
  const std::vector<int64_t> steps = checkpoint_steps();
  for (const int64_t step : steps) {
    try {
      return Checkpoint(checkpoint_path(step));
    } catch (const NewerCheckpoint&) {
      throw;
    } catch (const InputError& error) {
      if (step == steps.back()) {
        refuse("{}; no checkpoint is whole: empty {} to start again", error, quote_path(checkpoints_folder()));
      }
      notify(on_notice, "{}; trying the checkpoint before it", error);
    }
  }
  return std::nullopt;
}

void RunFolder::begin(const SettingsFile& settings) {
  if (!lock_) {
    create_folder(path_);
    claim(false);  // another process may have made it in the meantime
  }
  remove_temporaries(path_);
  write_settings_file(settings_path(), settings);
  create_folder(checkpoints_folder());
  remove_temporaries(checkpoints_folder());
}

void RunFolder::prune_checkpoints(int64_t step) const {
  bool kept_one_before = false;
  for (const int64_t other : checkpoint_steps()) {
    if (other == step || (other < step && !std::exchange(kept_one_before, true))) continue;
    fs::remove(checkpoint_path(other));
  }
}

}  // namespace whelp
