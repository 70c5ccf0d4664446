#include "data/rows.h"

#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "formats/ascii.h"
#include "formats/messages.h"

namespace whelp {
namespace {

using simdjson::dom::element;

/// The result lasts until this thread's next call. Setting up a parser takes longer than a short row does.
simdjson::simdjson_result<element> parse(std::string_view json) {
  thread_local simdjson::dom::parser parser;
  return parser.parse(json.data(), json.size());
}

/// An object by plain keys. A key whose value is null is missing, as in data sets whose rows share all keys.
class Members {
 public:
  Members(element value, std::string_view what) {
    if (!value.is_object()) refuse("{} is not an object; {}", what, kAcceptedRows);
    for (const auto [key, member] : simdjson::dom::object(value)) {
      if (member.is_null()) continue;
      keys_.push_back(plain_key(key));
      values_.push_back(member);
    }
  }

  [[nodiscard]] const std::vector<std::string>& keys() const { return keys_; }

  [[nodiscard]] std::optional<element> find(std::string_view key) const {
    const auto found = std::ranges::find(keys_, key);
    if (found == keys_.end()) return std::nullopt;
    if (std::find(found + 1, keys_.end(), key) != keys_.end()) refuse("'{}' is there twice; remove one", key);
    return values_[found - keys_.begin()];
  }

  /// Empty if it is missing.
  [[nodiscard]] std::string text(std::string_view key) const {
    const std::optional<element> value = find(key);
    if (!value) return "";
    if (!value->is_string()) refuse("'{}' must be a string, not {}", key, quote(simdjson::minify(*value), 40));
    return std::string(std::string_view(*value));
  }

  /// Empty if it is missing, or is a table's empty field.
  [[nodiscard]] std::vector<element> list(std::string_view key) const {
    const std::optional<element> value = find(key);
    if (!value || (value->is_string() && std::string_view(*value).empty())) return {};
    if (!value->is_array()) refuse("'{}' must be a JSON list, not {}", key, quote(simdjson::minify(*value), 40));
    std::vector<element> items;
    for (const element item : simdjson::dom::array(*value)) items.push_back(item);
    return items;
  }

  [[nodiscard]] bool has_list(std::string_view key) const {
    const std::optional<element> value = find(key);
    return value && value->is_array();
  }

  [[nodiscard]] std::string described() const {
    constexpr size_t kShown = 8;
    std::vector<std::string> shown;
    for (size_t i = 0; i < std::min(keys_.size(), kShown); ++i) shown.push_back(quote(keys_[i], 40));
    if (shown.empty()) return "no key with a value";
    return fmt::format("{}{}", fmt::join(shown, ", "), keys_.size() > kShown ? " and more" : "");
  }

 private:
  std::vector<std::string> keys_;
  std::vector<element> values_;
};

std::string usual_role(const std::string& name) {
  const std::string role = plain_key(name);
  if (role == "user" || role == "human") return "user";
  if (role == "assistant" || role == "gpt" || role == "chatgpt" || role == "bot" || role == "model" ||
      role == "function_call")
    return "assistant";
  if (role == "tool" || role == "observation") return "tool";
  return role == "system" ? role : name;
}

/// What a template may want beyond a role and a text, such as tool calls, or content in parts.
std::string other_members(element message) {
  std::string json;
  for (const simdjson::dom::key_value_pair member : simdjson::dom::object(message)) {
    const std::string key = plain_key(member.key);
    if (key == "role" || (key == "content" ? member.value.is_string() : member.value.is_null())) continue;
    json += (json.empty() ? '{' : ',') + simdjson::minify(member);
  }
  return json.empty() ? json : json + '}';
}

ChatMessage read_message(element value) {
  const Members message(value, "a message");
  if (const auto weight = message.find("weight"); weight && weight->is_number() && weight->get_double().value() != 1) {
    refuse("a message has a weight of {}, but every answer is scored alike; remove the weight or the turn",
           simdjson::minify(*weight));
  }
  if (message.find("from") && message.find("value")) return {usual_role(message.text("from")), message.text("value")};
  if (!message.find("role") || !(message.find("content") || message.find("tool_calls"))) {
    refuse("a message has {}; {}", message.described(), kAcceptedRows);
  }
  return {usual_role(message.text("role")), message.has_list("content") ? "" : message.text("content"),
          other_members(value)};
}

void add_messages(Row& row, const Members& members, std::string_view key) {
  for (const element message : members.list(key)) row.messages.push_back(read_message(message));
}

void add_alpaca(Row& row, const Members& members) {
  for (const element turn : members.list("history")) {
    if (!turn.at(0).is_string() || !turn.at(1).is_string()) refuse("'history' must hold pairs of strings");
    row.messages.push_back({"user", std::string(std::string_view(turn.at(0)))});
    row.messages.push_back({"assistant", std::string(std::string_view(turn.at(1)))});
  }
  std::string question = members.text("instruction");
  const std::string input = members.text("input");
  question += question.empty() || input.empty() ? input : "\n\n" + input;
  row.messages.push_back({"user", std::move(question)});
  row.messages.push_back({"assistant", members.text("output")});
}

/// Some data sets keep their tools as a string of JSON. Llama 3's templates print the day unless they are given one,
/// and a run must have the same tokens when it resumes tomorrow.
std::string template_variables(const Members& members) {
  const std::string tools =
      members.has_list("tools") ? simdjson::minify(*members.find("tools")) : members.text("tools");
  return fmt::format(R"({{"date_string":"26 Jul 2024"{}{}}})", tools.empty() ? "" : R"(,"tools":)", tools);
}

Row read_chat(const Members& members, std::string_view shape) {
  Row row{.kind = Row::Kind::kChat, .variables_json = template_variables(members)};
  if (shape == "instruction") {
    add_alpaca(row, members);
  } else {
    add_messages(row, members, shape);
  }
  if (shape == "prompt") {
    row.given_answers = std::ranges::count(row.messages, "assistant", &ChatMessage::role);
    add_messages(row, members, "completion");
  }
  if (std::string system = members.text("system"); !system.empty() && !row.messages.empty()) {
    if (row.messages[0].role != "system") row.messages.insert(row.messages.begin(), {"system", std::move(system)});
  }
  return row;
}

}  // namespace

Row parse_row(std::string_view json) {
  element value;
  if (const simdjson::error_code error = parse(json).get(value); error != simdjson::SUCCESS) {
    const std::string_view message = simdjson::error_message(error);
    refuse("not valid JSON ({}); mend the row, or remove it", message.substr(message.find(' ') + 1));
  }
  const Members members(value, "the row");
  const std::vector<std::string_view> keys = keys_of_shape(members.keys());
  if (keys.empty()) refuse("the row has {}, but {}", members.described(), kAcceptedRows);
  if (keys[0] == "text") return {.text = members.text("text")};
  if (keys[0] != "prompt" || members.has_list("prompt")) return read_chat(members, keys[0]);
  return {Row::Kind::kCompletion, members.text("prompt"), members.text("completion")};
}

bool is_json(std::string_view text) { return parse(text).error() == simdjson::SUCCESS; }

std::string plain_key(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of(' '), name.size()));
  return lower_case(name.substr(0, name.find_last_not_of(' ') + 1));
}

std::vector<std::string_view> keys_of_shape(std::span<const std::string> keys) {
  const auto has = [&](std::string_view key) { return std::ranges::find(keys, key) != keys.end(); };
  // A row that has its parts and a 'text' made from them is read by its parts.
  if (has("messages")) return {"messages", "system", "tools"};
  if (has("conversations")) return {"conversations", "system", "tools"};
  if (has("prompt") && has("completion")) return {"prompt", "completion"};
  if (has("instruction") && has("output")) return {"instruction", "input", "output", "system", "history"};
  if (has("text")) return {"text"};
  return {};
}

bool holds_list(std::string_view key) {
  return key == "messages" || key == "conversations" || key == "history" || key == "tools";
}

}  // namespace whelp
