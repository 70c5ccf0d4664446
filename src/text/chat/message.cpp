#include "text/chat/message.h"

#include <algorithm>
#include <array>

#include "io/ascii.h"
#include "io/messages.h"
#include "text/jinja/conversion.h"

namespace whelp {
namespace {

using jinja::Dict;
using jinja::Entries;
using jinja::Items;
using jinja::List;
using jinja::String;
using jinja::Value;

std::string json_of(const Value& value) {
  jinja::Budget budget(jinja::kMaxTextBytes);
  return jinja::to_json(value, {}, budget).take();
}

std::string shown(const Value& value) { return quote(json_of(value), 60); }

/// Formats with a schema, such as Parquet, give every object the keys of all others, at any depth.
Value without_nulls(const Value& value) {  // NOLINT(misc-no-recursion): as deep as values nest
  if (const auto* list = value.as<List>()) {
    Items items;
    for (const Value& item : list->items) items.push_back(without_nulls(item));
    return items;
  }
  if (!value.is<Dict>()) return value;
  Entries entries;
  for (const auto& [key, member] : value.as<Dict>()->entries) {
    if (!member.is_nothing()) entries.emplace_back(key, without_nulls(member));
  }
  return entries;
}

Value parsed(std::string_view json, std::string_view key) {
  std::optional<Value> value = jinja::parse_json(json);
  if (!value) refuse("'{}' must hold JSON, not {}", key, quote(json, 60));
  return *std::move(value);
}

/// Many data sets keep a list or an object as a string of JSON.
Value unquoted(const Value& value, std::string_view key) {
  return value.is<String>() ? parsed(value.text().view(), key) : value;
}

Value read_json(std::string_view json, std::string_view key) { return without_nulls(unquoted(parsed(json, key), key)); }

/// A single thing counts as a list of one.
Items items_of(const Value& value) { return value.is<List>() ? value.as<List>()->items : Items{value}; }

Entries entries_of(const Value& value, std::string_view what) {
  if (!value.is<Dict>()) refuse("{} must be a JSON object, not {}", what, shown(value));
  return value.as<Dict>()->entries;
}

bool is_blank(const Value& value) {
  if (value.is<String>()) return jinja::stripped(value.text().view()).empty();
  return (value.is<List>() || value.is<Dict>()) && !value.is_true();
}

std::string plain(std::string_view name) { return lower_case(jinja::stripped(name)); }

Value* find_entry(Entries& entries, std::string_view key) {
  const auto found = std::ranges::find(entries, key, [](const auto& entry) { return entry.first.text().view(); });
  return found == entries.end() ? nullptr : &found->second;
}

/// Removes the entry that has one of these keys, in any letter case.
std::optional<Value> take(Entries& entries, std::initializer_list<std::string_view> keys) {
  std::optional<Value> taken;
  std::erase_if(entries, [&](const auto& entry) {
    if (std::ranges::count(keys, plain(entry.first.text().view())) == 0) return false;
    if (taken) refuse("{} repeats what another key says; remove one", quote(entry.first.text().view()));
    taken = entry.second;
    return true;
  });
  return taken;
}

std::string text_of_part(const Value& part) {
  if (part.is<String>()) return std::string(part.text().view());
  Entries entries = entries_of(part, "a part of 'content'");
  if (const std::optional<Value> type = take(entries, {"type"})) {
    const std::string_view name = type->is<String>() ? type->text().view() : "";
    if (name != "text" && name != "input_text" && name != "output_text") {
      refuse("'content' has a part of the type {}, but the model reads only text; remove the part", shown(*type));
    }
  }
  const std::optional<Value> text = take(entries, {"text"});
  for (const auto& [key, value] : entries) {
    if (!is_blank(value)) refuse("nothing reads {} in a part of 'content'; remove it", quote(key.text().view()));
  }
  if (!text || !text->is<String>()) refuse("a part of 'content' needs a 'text' that is a string");
  return std::string(text->text().view());
}

bool is_list_of_parts(const Value& content) {
  return content.is<List>() && std::ranges::any_of(content.as<List>()->items, [](const Value& item) {
           if (!item.is<Dict>()) return false;
           Entries entries = item.as<Dict>()->entries;
           return find_entry(entries, "type") != nullptr && (entries.size() <= 2 || find_entry(entries, "text"));
         });
}

std::string text_of(const Value& content, std::string_view role) {
  if (content.is<String>()) return std::string(content.text().view());
  if (role == "tool" && !is_list_of_parts(content)) return json_of(content);
  if (!content.is<List>()) refuse("'content' must be a string or a list of text parts, not {}", shown(content));
  std::string text;
  for (const Value& part : content.as<List>()->items) text += text_of_part(part);
  return text;
}

/// As {"type": "function", "function": {...}}, whether it came so or as the inner object alone.
Entries wrapped_function(Entries entries) {
  if (find_entry(entries, "function") != nullptr) return entries;
  Entries outer;
  if (std::optional<Value> id = take(entries, {"id"})) outer.emplace_back(Value::of("id"), *std::move(id));
  outer.emplace_back(Value::of("type"), take(entries, {"type"}).value_or(Value::of("function")));
  outer.emplace_back(Value::of("function"), std::move(entries));
  return outer;
}

/// Templates encode the arguments themselves, so they must get an object, not OpenAI's string.
Value read_call(const Value& given) {
  Entries call = wrapped_function(entries_of(unquoted(given, "tool_calls"), "a tool call"));
  Value& place = *find_entry(call, "function");
  Entries function = entries_of(place, "a tool call's 'function'");
  const Value* name = find_entry(function, "name");
  if (name == nullptr || !name->is<String>() || is_blank(*name)) refuse("the tool call {} has no 'name'", shown(given));
  if (find_entry(function, "arguments") == nullptr) {
    Value arguments = take(function, {"parameters"}).value_or(Entries());
    function.emplace_back(Value::of("arguments"), std::move(arguments));
  }
  Value& arguments = *find_entry(function, "arguments");
  arguments = is_blank(arguments) ? Entries() : entries_of(unquoted(arguments, "arguments"), "'arguments'");
  place = std::move(function);
  return call;
}

std::optional<bool> take_mask(Entries& entries) {
  std::optional<bool> learned;
  for (const std::string_view key : {"train", "masked", "weight"}) {
    std::optional<Value> value = take(entries, {key});
    if (!value) continue;
    if (value->is<String>()) value = jinja::parse_json(plain(value->text().view())).value_or(*value);
    if (!value->is_number() || (value->number() != 0 && value->number() != 1)) {
      refuse("'{}' is {}, but an answer is either learned or masked; make it {}", key, shown(*value),
             key == "weight" ? "1 or 0" : "true or false");
    }
    learned = learned.value_or(true) && value->is_true() != (key == "masked");
  }
  return learned;
}

ChatMessage message_from(const Value& given) {
  Entries entries = entries_of(given, "a message");
  const std::optional<Value> role = take(entries, {"role", "from"});
  std::optional<Value> content = take(entries, {"content", "value"});
  std::optional<Value> calls = take(entries, {"tool_calls", "function_call"});
  ChatMessage message{.learned = take_mask(entries)};
  if (role && role->is<String>()) message.role = usual_role(role->text().view());
  if (message.role.empty() || (!content && !message.is_answer())) {
    refuse("a message needs a 'role' and a 'content', or ShareGPT's 'from' and 'value', but is {}", shown(given));
  }
  const std::string kind = plain(role->text().view());
  if ((kind == "function_call" || kind == "tool_call") && content && !calls) {
    calls = unquoted(*std::exchange(content, std::nullopt), kind);
  }
  if (content) message.content = text_of(*content, message.role);

  std::erase_if(entries, [](const auto& entry) { return is_blank(entry.second); });
  Items read_calls;
  if (calls && !is_blank(*calls)) {
    for (const Value& call : items_of(unquoted(*calls, "tool_calls"))) read_calls.push_back(read_call(call));
  }
  if (!read_calls.empty()) entries.emplace_back(Value::of("tool_calls"), std::move(read_calls));
  if (!entries.empty()) message.extra_json = json_of(std::move(entries));
  return message;
}

}  // namespace

bool ChatMessage::calls_tools() const {
  Entries extra = extra_json.empty() ? Entries() : jinja::parse_entries(extra_json);
  const Value* calls = find_entry(extra, "tool_calls");
  return calls != nullptr && calls->is_true();
}

std::string usual_role(std::string_view name) {
  using Synonym = std::pair<std::string_view, std::string_view>;
  constexpr auto kRoles = std::to_array<Synonym>({{"system", "system"},
                                                  {"developer", "system"},
                                                  {"user", "user"},
                                                  {"human", "user"},
                                                  {"prompter", "user"},
                                                  {"assistant", "assistant"},
                                                  {"gpt", "assistant"},
                                                  {"chatgpt", "assistant"},
                                                  {"bot", "assistant"},
                                                  {"model", "assistant"},
                                                  {"ai", "assistant"},
                                                  {"function_call", "assistant"},
                                                  {"tool_call", "assistant"},
                                                  {"tool", "tool"},
                                                  {"observation", "tool"},
                                                  {"function", "tool"},
                                                  {"ipython", "tool"},
                                                  {"function_response", "tool"},
                                                  {"tool_response", "tool"}});
  const auto* const found = std::ranges::find(kRoles, plain(name), &Synonym::first);
  return std::string(found == kRoles.end() ? name : found->second);
}

ChatMessage read_message(std::string_view json) { return message_from(without_nulls(parsed(json, "messages"))); }

std::vector<ChatMessage> read_messages(std::string_view json, std::string_view key) {
  const Value list = read_json(json, key);
  if (!list.is<List>()) refuse("'{}' must be a JSON list, not {}", key, shown(list));
  std::vector<ChatMessage> messages;
  for (const Value& item : list.as<List>()->items) {
    try {
      messages.push_back(message_from(item));
    } catch (const InputError& error) {
      refuse("in message {}, {}", messages.size() + 1, error);
    }
  }
  return messages;
}

std::string read_variables(const RowVariables& given) {
  Entries variables;
  if (!given.chat_template_kwargs.empty()) {
    variables = entries_of(read_json(given.chat_template_kwargs, "chat_template_kwargs"), "'chat_template_kwargs'");
  }
  Items tools;
  if (const Value list = given.tools.empty() ? Value() : read_json(given.tools, "tools"); !list.is_nothing()) {
    for (const Value& item : items_of(list)) {
      Entries tool = entries_of(unquoted(item, "tools"), "a tool");
      tools.emplace_back(given.wrap_functions ? wrapped_function(std::move(tool)) : std::move(tool));
    }
  }
  if (!tools.empty()) variables.emplace_back(Value::of("tools"), std::move(tools));
  return variables.empty() ? "" : json_of(std::move(variables));
}

}  // namespace whelp
