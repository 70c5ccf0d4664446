#include "train/settings_file.h"

#include <fmt/ranges.h>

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
#include "formats/files.h"
#include "formats/hub_cache.h"
#include "formats/messages.h"
#include "text/utf8.h"
#include "train/settings_table.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kVersion = 1;
constexpr int64_t kMaxBytes = int64_t{16} << 20;
/// The parser recurses once for each part of a dotted key, and sets no limit of its own.
constexpr int64_t kMaxDotsInLine = 1000;

struct Recipe {
  std::string_view name;
  std::string_view toml;
};
constexpr Recipe kRecipes[] = {
#include "recipes.inc"
};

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

void check_version(const toml::table& table, std::string_view source) {
  if (!table.contains("version")) return;
  const int64_t version = table["version"].value_exact<int64_t>().value_or(0);
  if (version < 1) refuse("{}: version must be a whole number from 1 up", source);
  if (version > kVersion) {
    refuse("{} has version {}, and this whelp reads up to {}: use a newer whelp", source, version, kVersion);
  }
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

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type() != fs::file_type::not_found;
}

/// Passes each path in the file through `change`, but for standard input and a name on the hub.
template <typename Change>
void change_paths(SettingsFile& file, Change change) {
  for (fs::path& path : file.data) {
    if (path != "-") path = change(path);
  }
  for (auto& [name, value] : file.values) {
    if (name != "val" && name != "model") continue;
    auto& text = std::get<std::string>(value);
    if (name == "val" ? validation_share(text) || text == "-" : is_preset(text)) continue;
    const std::string changed = change(text).string();
    if (name == "model" && HubName::parse(text) && !is_there(changed)) continue;
    if (!find_invalid_utf8(changed)) text = changed;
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
  check_version(table, source);
  SettingsFile file;
  SettingValues values;
  for (const auto& [name, node] : table) {
    const std::string key(name.str());
    const std::string where = fmt::format("{}, line {}: ", source, node.source().begin.line);
    if (key == "data") {
      file.data = paths(node, where);
    } else if (key == "run") {
      file.fingerprint = only_member<std::string>(node, "fingerprint", where);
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
  change_paths(file, [&](const fs::path& named) { return path.parent_path() / named; });
  return file;
}

std::string format_settings(const SettingsFile& file) {
  SettingsFile absolute = file;
  change_paths(absolute, [](const fs::path& path) { return fs::absolute(path); });

  std::string text = fmt::format("# The settings of a whelp run. --config takes this file.\nversion = {}\n", kVersion);
  const auto unwritable = [](const fs::path& path) { return find_invalid_utf8(path.string()).has_value(); };
  if (!absolute.data.empty() && std::ranges::none_of(absolute.data, unwritable)) {
    text += "data = [\n";
    for (const fs::path& path : absolute.data) text += fmt::format("  {},\n", to_toml(path.string()));
    text += "]\n";
  }
  std::string_view group;
  for (const Setting& setting : settings_table()) {
    const auto found = absolute.values.find(std::string(setting.name));
    if (found == absolute.values.end()) continue;
    if (std::exchange(group, setting.group) != setting.group) text += fmt::format("\n# {}\n", group);
    text += fmt::format("{} = {}\n", setting.name, to_toml(found->second));
  }
  return text + fmt::format("\n[run]\nfingerprint = {}\n", to_toml(file.fingerprint));
}

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names;
  for (const Recipe& recipe : kRecipes) names.push_back(recipe.name);
  return names;
}

bool is_preset(std::string_view name) { return std::ranges::count(kRecipes, name, &Recipe::name) > 0; }

bool is_hub_name(const std::string& model) { return !is_preset(model) && !is_there(model) && HubName::parse(model); }

SettingsFile read_preset(std::string_view name) {
  const auto* recipe = std::ranges::find(kRecipes, name, &Recipe::name);
  if (recipe == std::end(kRecipes)) refuse("{} is not a preset: use {}", quote(name), fmt::join(preset_names(), ", "));
  return parse_settings(recipe->toml, fmt::format("preset {}", name));
}

}  // namespace whelp
