#include "data/corpus/former_rows.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "data/rows/rows.h"
#include "text/chat/encoding.h"

// These rules are frozen, with their faults.

namespace whelp {
namespace {

using Json = nlohmann::ordered_json;

/// By plain keys, and without nulls.
Json members_of(const Json& object) {
  Json members = Json::object();
  for (const auto& item : object.items()) {
    if (!item.value().is_null()) members[plain_key(item.key())] = item.value();
  }
  return members;
}

std::string role_of(const std::string& name) {
  const std::string role = plain_key(name);
  if (role == "user" || role == "human") return "user";
  for (const std::string_view synonym : {"assistant", "gpt", "chatgpt", "bot", "model", "function_call"}) {
    if (role == synonym) return "assistant";
  }
  if (role == "tool" || role == "observation") return "tool";
  return role == "system" ? role : name;
}

ChatMessage message_of(const Json& object) {
  const Json members = members_of(object);
  if (members.contains("from") && members.contains("value")) return {role_of(members["from"]), members["value"]};
  ChatMessage message{role_of(members.at("role"))};
  Json others = Json::object();
  for (const auto& item : object.items()) {
    const std::string key = plain_key(item.key());
    if (key == "content" && item.value().is_string()) {
      message.content = item.value();
    } else if (key == "content" || (key != "role" && !item.value().is_null())) {
      others[item.key()] = item.value();
    }
  }
  if (!others.empty()) message.extra_json = others.dump();
  return message;
}

Json list_in(const Json& row, const char* key) {
  return row.contains(key) && row[key].is_array() ? row[key] : Json::array();
}

/// `shape` is the row's main key.
std::vector<ChatMessage> chat_of(const Json& row, const char* shape) {
  std::vector<ChatMessage> chat;
  if (std::string_view(shape) == "instruction") {
    for (const Json& turn : list_in(row, "history")) {
      chat.insert(chat.end(), {{"user", turn.at(0)}, {"assistant", turn.at(1)}});
    }
    const std::string instruction = row["instruction"];
    const std::string input = row.value("input", "");
    chat.push_back({"user", instruction + (instruction.empty() || input.empty() ? "" : "\n\n") + input});
    chat.push_back({"assistant", row["output"]});
  } else {
    for (const Json& message : list_in(row, shape)) chat.push_back(message_of(message));
  }
  if (std::string_view(shape) == "prompt") {
    for (const Json& message : list_in(row, "completion")) chat.push_back(message_of(message));
  }
  if (std::string system = row.value("system", ""); !system.empty() && !chat.empty() && chat[0].role != "system") {
    chat.insert(chat.begin(), {"system", std::move(system)});
  }
  return chat;
}

class FormerEncoder {
 public:
  FormerEncoder(const Tokenizer& tokenizer, std::string jinja, bool special_tokens)
      : tokenizer_(tokenizer), jinja_(std::move(jinja)), special_tokens_(special_tokens) {}

  std::vector<int32_t> encode(const Json& row) {
    if (row.contains("messages")) return encode_chat(row, "messages");
    if (row.contains("conversations")) return encode_chat(row, "conversations");
    if (row.contains("prompt") && row.contains("completion")) {
      return row["prompt"].is_array() ? encode_chat(row, "prompt") : encode_text(row["prompt"], row["completion"]);
    }
    if (row.contains("instruction") && row.contains("output")) return encode_chat(row, "instruction");
    return encode_text("", row.at("text"));
  }

 private:
  [[nodiscard]] std::vector<int32_t> encode_text(const std::string& prompt, const std::string& rest) const {
    if (rest.empty()) return {};
    const TokenRoles& roles = tokenizer_.roles();
    const std::string text = prompt + rest + (roles.ends.empty() && rest.back() != '\n' ? "\n" : "");
    std::vector<int32_t> ids = tokenizer_.encode(text, {.special_tokens = special_tokens_, .threads = 1}).span().ids();
    const bool has_end = !ids.empty() && std::ranges::count(roles.ends, ids.back()) > 0;
    if (ids.empty() || roles.first != std::vector{ids.front()}) {
      ids.insert(ids.begin(), roles.first.begin(), roles.first.end());
    }
    if (!roles.ends.empty() && !has_end) ids.push_back(roles.ends.front());
    return ids.size() < 2 ? std::vector<int32_t>{} : ids;
  }

  std::vector<int32_t> encode_chat(const Json& row, const char* shape) {
    const std::vector<ChatMessage> chat = chat_of(row, shape);
    const auto is_answer = [](const ChatMessage& message) {
      return message.role == "assistant" && !(message.content.empty() && message.extra_json.empty());
    };
    if (std::ranges::none_of(chat, is_answer)) return {};
    Json variables{{"date_string", "26 Jul 2024"}};
    if (const Json tools = row.value("tools", Json("")); tools != Json("")) {
      variables["tools"] = tools.is_string() ? Json::parse(tools.get<std::string>()) : tools;
    }
    if (!template_) template_ = chat_template_of(tokenizer_, jinja_);
    return encode_rendered(template_->render(chat, {.variables_json = variables.dump()}), tokenizer_).ids;
  }

  const Tokenizer& tokenizer_;
  std::string jinja_;
  bool special_tokens_;
  std::optional<ChatTemplate> template_;
};

}  // namespace

std::optional<TokenArray> former_tokens(const Corpus& corpus, const Tokenizer& tokenizer,
                                        const std::string& chat_template) {
  FormerEncoder encoder(tokenizer, chat_template, corpus.options().special_tokens);
  TokenArray tokens(tokenizer.size());
  Notes unheard;
  try {
    corpus.read_records(
        [&](const Record& record) { tokens.append(encoder.encode(members_of(Json::parse(record.json)))); }, unheard);
  } catch (const InputError&) {
    return std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
  return tokens;
}

}  // namespace whelp
