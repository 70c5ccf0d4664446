#include "train/config/settings_file.h"

#include <algorithm>
#include <ranges>

// toml++ asserts things that a damaged file makes false, such as that a key follows '[', though it goes on to report
// them as errors. Under NDEBUG it would even let the compiler assume them.
#undef NDEBUG
#define TOML_ASSERT(condition) static_assert(true)
#define TOML_ENABLE_FORMATTERS 0
#define TOML_MAX_NESTED_VALUES 8
#include <toml++/toml.h>

#include "core/error.h"
#include "data/data_options.h"
#include "hub/cache.h"
#include "hub/data_sets.h"
#include "io/ascii.h"
#include "io/files.h"
#include "io/messages.h"
#include "text/unicode/utf8.h"
#include "train/config/settings_table.h"
#include "train/config/shareable_path.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxBytes = int64_t{16} << 20;
/// The parser recurses once for each part of a dotted key, and sets no limit of its own.
constexpr int64_t kMaxDotsInLine = 1000;

toml::table parse_table(std::string_view text, std::string_view source) {
  int64_t number = 0;
  for (const auto line : std::views::split(text, '\n')) {
    ++number;
    if (std::ranges::count(line, '.') > kMaxDotsInLine) {
      refuse("{}, line {}: more than {} dots in one line", source, number, kMaxDotsInLine);
    }
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    refuse("{}, line {}: this is not TOML: {}", source, error.source().begin.line, quote(error.description(), 200));
  }
}

int64_t checked_version(const toml::table& table, std::string_view source) {
  if (!table.contains("version")) return kSettingsVersion;
  const int64_t version = table["version"].value_exact<int64_t>().value_or(0);
  if (version < 1) refuse("{}: version must be a whole number from 1 up", source);
  if (version > kSettingsVersion) {
    refuse("{} has version {}, and this whelp reads up to {}: use a newer whelp", source, version, kSettingsVersion);
  }
  return version;
}

SettingValue scalar(const toml::node& node, std::string_view key, std::string_view where) {
  if (const auto* boolean = node.as_boolean()) return boolean->get();
  if (const auto* integer = node.as_integer()) return integer->get();
  if (const auto* number = node.as_floating_point()) return number->get();
  if (const auto* text = node.as_string()) return text->get();
  refuse("{}{} is a table, a list or a date; write each setting at the top, as in `steps = 2000`", where, quote(key));
}

std::vector<fs::path> paths(const toml::node& node, std::string_view where) {
  if (const auto* text = node.as_string()) return {text->get()};
  const toml::array* list = node.as_array();
  if (list == nullptr || !list->is_homogeneous<std::string>())
    refuse("{}data must be a path or a list of paths", where);
  std::vector<fs::path> result;
  for (const toml::node& item : *list) result.emplace_back(item.as_string()->get());
  return result;
}

/// The value in a table that has this one key.
template <typename T>
T only_member(const toml::node& node, std::string_view key, std::string_view where) {
  const toml::table* table = node.as_table();
  const std::optional<T> value = table != nullptr && table->size() == 1 ? (*table)[key].value_exact<T>() : std::nullopt;
  if (!value) refuse("{}this must be a table of `{}` alone; settings go above the first table", where, key);
  return *value;
}

void read_run_table(const toml::node& node, std::string_view where, SettingsFile& file) {
  toml::table table = node.is_table() ? *node.as_table() : toml::table{};
  file.former_fingerprint = table["former_fingerprint"].value_or("");
  file.plain_template = table["plain_template"].value_or(false);
  table.erase("former_fingerprint");
  table.erase("plain_template");
  file.fingerprint = only_member<std::string>(table, "fingerprint", where);
}

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type() != fs::file_type::not_found;
}

bool is_file(const fs::path& path) { return path != "-" && !is_hub_data(path.string()); }

/// Whether a setting's text has the form of a path.
bool is_path(std::string_view setting, const std::string& text) {
  if (setting == "val") return !validation_share(text) && is_file(text);
  if (setting == "chat_template") return lower_case(text) != kNoChatTemplate;
  return setting == "model" && !is_preset(text);
}

/// Passes each path in the file through `change`, with a name for its place in the file. Standard input and names on
/// the hub stay: a model's is one that names nothing in `folder`.
template <typename Change>
void change_paths(SettingsFile& file, const fs::path& folder, Change change) {
  for (size_t index = 0; index < file.data.size(); ++index) {
    if (is_file(file.data[index])) file.data[index] = change(file.data[index], fmt::format("data {}", index));
  }
  for (auto& [name, value] : file.values) {
    auto* text = std::get_if<std::string>(&value);
    if (text == nullptr || !is_path(name, *text)) continue;
    if (name == "model" && HubName::parse(*text) && !is_there(folder / *text)) continue;
    if (const std::string changed = change(*text, name).string(); !find_invalid_utf8(changed)) *text = changed;
  }
}

std::string to_toml(const SettingValue& value) {
  const auto* text = std::get_if<std::string>(&value);
  if (text == nullptr) return describe(value);
  // A long list of modules may have more dots than the reader takes in a line.
  const bool hides_dots = std::ranges::count(*text, '.') > kMaxDotsInLine;
  std::string quoted = "\"";
  for (const char letter : *text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    const bool control = static_cast<unsigned char>(letter) < 0x20 || letter == 0x7f;
    quoted += control || (hides_dots && letter == '.') ? fmt::format("\\u{:04X}", int{letter}) : std::string(1, letter);
  }
  return quoted + '"';
}

}  // namespace

SettingsFile parse_settings(std::string_view toml, std::string_view source) {
  const toml::table table = parse_table(toml, source);
  SettingsFile file{.version = checked_version(table, source)};
  SettingValues values;
  for (const auto& [name, node] : table) {
    const std::string key(name.str());
    const std::string where = fmt::format("{}, line {}: ", source, node.source().begin.line);
    if (key == "data") {
      file.data = paths(node, where);
    } else if (key == "run") {
      read_run_table(node, where, file);
    } else if (key == "bench") {
      file.bench_vocabulary = only_member<int64_t>(node, "vocabulary", where);
    } else if (key != "version") {
      values[key] = scalar(node, key, where);
      check_settings({{key, values[key]}}, where);  // alone first, so that a refusal has its line
    }
  }
  file.values = check_settings(values, fmt::format("{}: ", source));
  return file;
}

SettingsFile read_settings_file(const fs::path& path) {
  SettingsFile file = parse_settings(read_file(path, kMaxBytes), quote_path(path));
  const fs::path folder = path.parent_path();
  change_paths(file, folder, [&](const fs::path& named, const std::string& place) {
    return file.fingerprint.empty() ? folder / named : find_shared_path(named, folder, file.fingerprint + place);
  });
  return file;
}

void write_settings_file(const fs::path& path, SettingsFile file) {
  change_paths(file, {}, [&](const fs::path& named, const std::string& place) {
    return shareable_path(named, path.parent_path(), file.fingerprint + place);
  });
  write_file(path, format_settings(file));
}

std::string format_settings(const SettingsFile& file) {
  std::string text =
      fmt::format("# The settings of a whelp run. It can be the config of another.\nversion = {}\n", kSettingsVersion);
  const auto unwritable = [](const fs::path& path) { return find_invalid_utf8(path.string()).has_value(); };
  if (!file.data.empty() && std::ranges::none_of(file.data, unwritable)) {
    text += "data = [\n";
    for (const fs::path& path : file.data) text += fmt::format("  {},\n", to_toml(path.string()));
    text += "]\n";
  }
  std::string_view group;
  for (const Setting& setting : settings_table()) {
    const auto found = file.values.find(std::string(setting.name));
    if (found == file.values.end()) continue;
    if (std::exchange(group, setting.group) != setting.group) text += fmt::format("\n# {}\n", group);
    text += fmt::format("{} = {}\n", setting.name, to_toml(found->second));
  }
  text += fmt::format("\n[run]\nfingerprint = {}\n", to_toml(file.fingerprint));
  if (!file.former_fingerprint.empty())
    text += fmt::format("former_fingerprint = {}\n", to_toml(file.former_fingerprint));
  if (file.plain_template) text += "plain_template = true\n";
  return text;
}

bool is_hub_name(const std::string& model) { return !is_preset(model) && !is_there(model) && HubName::parse(model); }

SettingsFile read_preset(std::string_view name) {
  return parse_settings(preset_toml(name), fmt::format("preset {}", name));
}

}  // namespace whelp
