#include "whelp/data.h"

#include <algorithm>
#include <bit>
#include <map>
#include <nlohmann/json.hpp>

#include "api/hub_callbacks.h"
#include "core/error.h"
#include "core/mentions.h"
#include "data/batches/data_set.h"
#include "data/batches/split.h"
#include "data/tokens/preview.h"
#include "data/tokens/row_view.h"
#include "io/gguf_file.h"
#include "io/json.h"
#include "io/messages.h"
#include "models/registry.h"
#include "train/config/resolve.h"
#include "train/config/settings_file.h"
#include "train/config/settings_table.h"
#include "train/run/fine_tuning.h"
#include "train/run/long_rows.h"
#include "weights/model_store.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

SettingValues checked_data_settings(const SettingValues& values) {
  SettingValues checked = check_settings(values);
  for (const auto& [name, value] : checked) {
    if (!find_setting(name)->shapes_data) refuse("{} does not change how data is read: leave it out", name);
  }
  return checked;
}

/// An adapter has no config of its own, and a tokenizer may come alone.
int64_t positions_in(const fs::path& model) {
  if (is_gguf_file(model)) return ModelStore(model).architecture().context();
  const fs::path path = model / kConfigFile;
  if (!fs::exists(path)) return kNoLimit;
  const nlohmann::json config = read_json_object(path);
  for (const char* key : {"max_position_embeddings", "n_positions"}) {
    if (const nlohmann::json& value = member(config, key); value.is_number_integer() && value > 0) return value;
  }
  return read_architecture(config, quote_path(path)).context();
}

int64_t count_duplicates(const Prepared& data) {
  return data.source_rows - data.skipped_rows - std::ssize(distinct_rows(data.row_hashes));
}

/// Tells why rows are cut or skipped.
DataCounts count(const TrainingData& data, const Settings& settings, const NoticeCallback& on_notice) {
  const Prepared& rows = data.prepared();
  DataCounts counts{.tokens = rows.tokens.size()};
  if (!rows.has_rows()) {
    counts.labels = counts.tokens - 1;
    return counts;
  }
  counts.rows = rows.source_rows;
  counts.examples = std::ssize(rows.row_ends);
  counts.skipped = rows.skipped_rows;
  counts.duplicates = count_duplicates(rows);
  counts.labels = examples_to_score(rows, {.context = settings.context}, on_notice)->label_count();
  for_each_row(rows, [&](const RowView& row) {
    if (row.is_skipped_at(settings.context)) ++counts.skipped;
    if (row.is_cut_at(settings.context)) ++counts.cut;
  });
  if (const Prepared* separate = data.separate()) {
    const std::vector<bool> copied = copied_rows(separate->row_hashes, rows.row_hashes);
    const int64_t others = std::ranges::count(copied, false);
    counts.held_out = others > 0 ? others : std::ssize(copied);
  } else {
    counts.held_out =
        std::ranges::count(held_out_rows(rows.row_hashes, validation_share(settings.val).value_or(0)), true);
  }
  return counts;
}

std::vector<LengthBin> histogram(const Prepared& rows) {
  std::map<int64_t, int64_t> by_bound;
  for_each_row(rows, [&](const RowView& row) {
    ++by_bound[static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(row.end - row.start)))];
  });
  std::vector<LengthBin> bins;
  if (by_bound.empty()) return bins;
  for (int64_t bound = by_bound.begin()->first; bound <= by_bound.rbegin()->first; bound *= 2) {
    bins.push_back({bound / 2 + 1, bound, by_bound[bound]});
  }
  return bins;
}

}  // namespace

std::vector<SettingInfo> data_settings() {
  std::vector<SettingInfo> settings = training_settings();
  std::erase_if(settings, [](const SettingInfo& info) { return !find_setting(info.name)->shapes_data; });
  return settings;
}

DataReport report_data(const DataReportOptions& options, const TrainCallbacks& callbacks) {
  if (options.data.empty()) refuse("name the data to show: {}", data_sources());
  if (options.limit < 0) refuse("{} must be 0 or more, not {}", option("limit"), options.limit);
  const SettingValues given = checked_data_settings(options.settings);
  const auto named = given.find("model");
  const std::string_view default_preset = default_family().presets.small;
  const std::string model(named != given.end() ? std::get<std::string>(named->second) : default_preset);
  Settings settings = preset_settings(is_preset(model) ? model : default_preset, given);

  std::unique_ptr<Tokenizer> tokenizer;
  int64_t positions = 0;
  if (!is_preset(model)) {
    if (given.contains("tokenizer")) {
      refuse("{} is for a preset, and {} has its own", option("tokenizer"), quote_path(model));
    }
    const fs::path folder = locate_model(model, ModelFiles::tokenizer, hub_callbacks(callbacks));
    tokenizer = load_model_tokenizer(folder);
    positions = positions_in(folder);
  }
  const TrainingData data({.paths = options.data, .tokenizer = tokenizer.get(), .val_is_chosen = given.contains("val")},
                          settings, callbacks.on_notice, callbacks.should_stop);
  if (tokenizer && !given.contains("context")) {
    settings.context = std::min(positions, kLongestTuningContext);
    tune_context(settings, given, data);
    hold_long_rows(settings, data, positions, [](const Settings&) { return true; }, {});
  }
  if (tokenizer && !given.contains("val") && !data.uses_own_split() && is_a_few_rows(data)) settings.val = "0";

  return {first_examples(data.prepared(), data.tokenizer(), settings.context, options.limit),
          count(data, settings, callbacks.on_notice), settings.context, histogram(data.prepared())};
}

}  // namespace whelp
