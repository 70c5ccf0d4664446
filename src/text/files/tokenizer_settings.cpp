#include "text/files/tokenizer_settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <unordered_map>

#include "core/error.h"
#include "io/files.h"
#include "io/json.h"
#include "io/messages.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kConfigFile = "tokenizer_config.json";
constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// A token is named by its text, or by an object that has its flags too.
json content_of(const json& token) { return token.is_object() ? member(token, "content") : token; }

std::optional<std::string> template_named(const json& list, std::string_view name) {
  for (const json& named : list) {
    if (member(named, "name") == json(name) && member(named, "template").is_string()) {
      return member(named, "template").get<std::string>();
    }
  }
  return std::nullopt;
}

std::optional<std::string> template_in(const json& config, std::string_view source) {
  const json& value = member(config, "chat_template");
  if (value.is_null()) return std::nullopt;
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) refuse("{} is damaged: its chat_template is {}, not text or a list", source, excerpt(value));
  const std::optional<std::string> usual = template_named(value, "default");
  const std::optional<std::string> tool_use = template_named(value, "tool_use");
  return usual && tool_use ? with_tool_use(*usual, *tool_use) : usual;
}

bool came_with_template(const TokenizerInfo& info) {
  return std::ranges::any_of(std::array{kConfigFile, kProcessorTemplateFile}, [&](const char* name) {
    const auto file = info.files.find(name);
    return info.chat_template && file != info.files.end() &&
           template_in(json::parse(file->second), name) == info.chat_template;
  });
}

/// Of a number or a list. Ids outside the vocabulary are left out: configs often keep a larger model's defaults.
std::vector<int32_t> ids_in(const json& value, int64_t vocabulary) {
  std::vector<int32_t> ids;
  for (const json& id : value) {
    if (id.is_number_unsigned() && std::cmp_less(id.get<uint64_t>(), vocabulary)) ids.push_back(id.get<int32_t>());
  }
  return ids;
}

/// The added_tokens of a tokenizer.json, by their content.
class AddedList {
 public:
  AddedList(json& list, std::string_view source) : list_(list), source_(source) {
    for (size_t i = 0; i < list.size(); ++i) {
      if (const json& content = member(list[i], "content"); content.is_string()) places_.emplace(content, i);
    }
  }

  /// With its flags, which replace those of a token that is there.
  void add_numbered(uint64_t id, const json& token) {
    json& entry = find_or_add(token, false);
    copy_flags(token, entry);
    entry["id"] = id;
  }

  void add_special(const json& token) {
    if (!token.is_null() && content_of(token) != json("")) find_or_add(token, true)["special"] = true;
  }

 private:
  static void copy_flags(const json& token, json& entry) {
    for (const char* flag : {"special", "normalized", "single_word", "lstrip", "rstrip"}) {
      if (token.contains(flag)) entry[flag] = member(token, flag);
    }
  }

  json& find_or_add(const json& token, bool special) {
    const json content = content_of(token);
    if (!content.is_string()) refuse("{} is damaged: {} should be a token", source_, excerpt(token));
    const auto [place, is_new] = places_.emplace(content, list_.size());
    if (is_new) {
      list_.push_back({{"content", content},
                       {"special", special},
                       {"normalized", !special},
                       {"single_word", false},
                       {"lstrip", false},
                       {"rstrip", false}});
      copy_flags(token, list_.back());
    }
    return list_[place->second];
  }

  json& list_;
  std::string_view source_;
  std::unordered_map<std::string, size_t> places_;
};

}  // namespace

std::string with_tool_use(std::string_view usual, std::string_view tool_use) {
  // Jinja drops the line end that closes a template, and the one that follows a tag.
  const auto body = [](std::string_view jinja) {
    return jinja.substr(0, jinja.size() - (jinja.ends_with('\n') ? 1 : 0));
  };
  return fmt::format("{{% if tools is not none %}}\n{}{{%+ else %}}\n{}{{%+ endif %}}", body(tool_use), body(usual));
}

TokenizerSettings::TokenizerSettings(const fs::path& folder) : source_(quote_path(folder / kConfigFile)) {
  const auto carry = [&](const char* name) {
    if (!is_there(folder / name)) return json::object();
    return parse_json_object(files_[name] = read_file(folder / name, kMaxJsonBytes), quote_path(folder / name));
  };
  config_ = carry(kConfigFile);
  generation_ = carry(kGenerationConfigFile);
  const json special = carry("special_tokens_map.json");
  const json added = carry("added_tokens.json");
  // These two came before added_tokens_decoder, and transformers reads them only in its absence.
  if (!config_.contains("added_tokens_decoder")) {
    config_.update(special);
    added_ = added;
  }
  if (is_there(folder / "config.json")) model_ = read_json_object(folder / "config.json");
  for (const char* name : kProcessorFiles) carry(name);
  chat_template_ = template_in(config_, source_);
  if (!chat_template_)
    chat_template_ = template_in(carry(kProcessorTemplateFile), quote_path(folder / kProcessorTemplateFile));
  if (is_there(folder / kTemplateFile)) chat_template_ = read_file(folder / kTemplateFile, kMaxJsonBytes);
  if (chat_template_ && is_there(folder / kToolTemplateFile)) {
    chat_template_ = with_tool_use(*chat_template_, read_file(folder / kToolTemplateFile, kMaxJsonBytes));
  }
}

const json& TokenizerSettings::at(std::string_view key) const { return member(config_, key); }

std::string TokenizerSettings::kind(const TokenizerClassOf& class_of) const {
  if (const json& named = at("tokenizer_class"); named.is_string()) return named.get<std::string>();
  const json& type = member(model_, "model_type");
  std::string model_type = type.is_string() ? type.get<std::string>() : "";
  const std::string_view usual = class_of ? class_of(model_type) : "";
  return usual.empty() ? model_type : std::string(usual);
}

std::optional<std::string> TokenizerSettings::token(std::string_view key) const {
  const json content = content_of(at(key));
  return content.is_string() && content != json("") ? std::optional(content.get<std::string>()) : std::nullopt;
}

void TokenizerSettings::default_token(const std::string& key, std::string_view text) { config_.emplace(key, text); }

void TokenizerSettings::add_tokens(json& file) const {
  json& entries = file["added_tokens"];
  if (entries.is_null()) entries = json::array();
  if (!entries.is_array()) return;  // its reader refuses that
  AddedList list(entries, source_);

  std::map<uint64_t, json> numbered;
  for (const auto& item : at("added_tokens_decoder").items()) {
    const std::string& key = item.key();
    uint64_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc{}) {
      refuse("{} is damaged: added_tokens_decoder has the key {}, not an id", source_, quote(key));
    }
    numbered[id] = item.value();
  }
  for (const auto& item : added_.items()) {
    if (item.value().is_number_unsigned()) numbered[item.value().get<uint64_t>()] = item.key();
  }
  for (const auto& [id, token] : numbered) list.add_numbered(id, token);

  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    list.add_special(at(key));
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const json& token : at(key)) list.add_special(token);
  }
}

TokenizerInfo TokenizerSettings::info(const Tokenizer& tokenizer) const {
  const auto configured = [&](const std::string& key) {
    std::vector<int32_t> ids = ids_in(member(generation_, key + "_id"), tokenizer.size());
    const json& outer = member(model_, key + "_id");
    const json& own = outer.is_null() ? member(member(model_, "text_config"), key + "_id") : outer;
    for (const int32_t id : ids_in(own, tokenizer.size())) ids.push_back(id);
    return ids;
  };
  const auto role = [&](const std::string& key) -> std::optional<int32_t> {
    if (!config_.contains(key)) {
      const std::vector<int32_t> ids = configured(key);
      return ids.empty() ? std::nullopt : std::optional(ids.front());
    }
    const std::optional<std::string> text = token(key);
    for (int32_t id = 0; text && id < tokenizer.size(); ++id) {
      if (tokenizer.spelling(id) == *text) return id;
    }
    return std::nullopt;
  };

  TokenRoles roles{.begin = role("bos_token"), .padding = role("pad_token"), .unknown = role("unk_token")};
  std::vector<int32_t> ends = configured("eos_token");
  if (const auto own = role("eos_token")) ends.insert(ends.begin(), *own);
  std::set<int32_t> seen;
  for (const int32_t id : ends) {
    if (seen.insert(id).second) roles.ends.push_back(id);
  }
  return {std::move(roles), chat_template_, files_};
}

void save_settings(const fs::path& folder, const Tokenizer& tokenizer) {
  const auto& [roles, chat_template, files] = tokenizer.info();
  for (const auto& [name, contents] : files) {
    if (name == kConfigFile || name == kGenerationConfigFile) continue;
    // A processor would prefer its own template to one that a run has put in its place.
    if (name == kProcessorTemplateFile && !came_with_template(tokenizer.info())) continue;
    write_file(folder / name, contents);
  }

  // Without a class of its own, AutoTokenizer would go by config.json and rebuild GPT-2's around the vocabulary.
  json config = files.contains(kConfigFile) ? json::parse(files.at(kConfigFile))
                                            : json{{"tokenizer_class", "PreTrainedTokenizerFast"},
                                                   {"clean_up_tokenization_spaces", false},
                                                   {"model_input_names", json::array({"input_ids", "attention_mask"})}};
  // Older versions of transformers wrote their user's paths here.
  for (const char* key : {"name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file"}) {
    config.erase(key);
  }
  json generation =
      files.contains(kGenerationConfigFile) ? json::parse(files.at(kGenerationConfigFile)) : json::object();

  // What came from config.json is written down here, since the model gets a new one.
  const auto record = [&](const std::string& key, std::optional<int32_t> id) {
    if (!id || config.contains(key)) return;
    if (tokenizer.is_special(*id)) {
      config[key] = tokenizer.spelling(*id);
    } else {
      generation[key + "_id"] = *id;
    }
  };
  record("bos_token", roles.begin);
  record("pad_token", roles.padding);
  record("unk_token", roles.unknown);
  if (!roles.ends.empty()) {
    record("eos_token", roles.ends.front());
    if (ids_in(member(generation, "eos_token_id"), tokenizer.size()).size() != roles.ends.size()) {
      generation["eos_token_id"] = roles.ends.size() == 1 ? json(roles.ends.front()) : json(roles.ends);
    }
  }
  write_json(folder / kConfigFile, config);
  if (!generation.empty()) write_json(folder / kGenerationConfigFile, generation);
  if (chat_template && (is_there(folder / kTemplateFile) || chat_template != template_in(config, kConfigFile))) {
    write_file(folder / kTemplateFile, *chat_template);
  }
}

}  // namespace whelp
