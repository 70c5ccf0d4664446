#include "text/chat/conversation.h"

#include <algorithm>

#include "text/jinja/conversion.h"

namespace whelp {
namespace {

using jinja::Entries;
using jinja::Mark;
using jinja::Text;
using jinja::Value;

/// Templates build special tokens from roles, as in '<|' + role + '|>', so a plain role counts as their own text.
bool is_plain(std::string_view role) {
  return std::ranges::all_of(role, [](char c) { return c == '_' || ((c | 32) >= 'a' && (c | 32) <= 'z'); });
}

/// Each part holds its key, so a very long one is cut to what a message can show.
std::string short_key(const Value& key) { return std::string(key.text().view().substr(0, 64)); }

bool lies_within(const Mark& mark, const std::vector<ByteRange>& ranges) {
  const auto range = std::ranges::upper_bound(ranges, mark.begin, {}, &ByteRange::end);
  return range != ranges.end() && range->begin <= mark.begin && mark.end <= range->end;
}

}  // namespace

Conversation::Conversation(std::span<const ChatMessage> messages, std::string_view variables_json,
                           std::string_view date)
    : messages_(messages), date_(date), steps_(variables_json.size()) {
  for (size_t i = 0; i < messages.size(); ++i) add_message(i);
  if (!variables_json.empty()) variables_ = jinja::parse_entries(variables_json);
  for (auto& [name, value] : variables_) {
    // A variable may only steer the template, and a tool's schema may be spelled in another language.
    value = marked(value, {.key = short_key(name), .is_minor = true}, "", false);
  }
}

void Conversation::add_message(size_t index) {
  const ChatMessage& message = messages_[index];
  Entries extra = message.extra_json.empty() ? Entries() : jinja::parse_entries(message.extra_json);
  Value role = is_plain(message.role) ? Value::of(message.role) : add_part(message.role, {index}, false);
  Entries entries{{Value::of("role"), std::move(role)},
                  {Value::of("content"), add_part(message.content, {index, "content"}, true)}};
  for (const auto& [name, value] : extra) {
    const std::string key = short_key(name);
    if (key == "role") continue;
    // These only tie a result to its call, which their order does too.
    const Omission place{index, key, message.role == "tool" && (key == "tool_call_id" || key == "name" || key == "id")};
    const size_t earlier_parts = parts_.size();
    Value member = marked(value, place, key, false);
    const auto must_show = [](const Part& part) { return !part.text.is_nothing(); };
    if (!value.is_nothing() && std::ranges::none_of(std::span(parts_).subspan(earlier_parts), must_show)) {
      unmarked_.push_back(place);
    }
    if (key == "content") {
      entries[1].second = std::move(member);
    } else {
      entries.emplace_back(add_part(name.text().view(), place, false), std::move(member));
    }
  }
  values_.emplace_back(std::move(entries));
  steps_ += 16 + jinja::Budget::steps_for(message.content.size()) + message.extra_json.size();
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as values nest
Value Conversation::marked(const Value& value, const Omission& place, std::string_view field, bool in_arguments) {
  if (const auto* list = value.as<jinja::List>()) {
    jinja::Items items;
    for (const Value& item : list->items) items.push_back(marked(item, place, field, in_arguments));
    return items;
  }
  if (const auto* dict = value.as<jinja::Dict>()) {
    Entries entries;
    for (const auto& [key, member] : dict->entries) {
      const std::string_view name = key.text().view();
      Value marked_key = add_part(name, place, in_arguments);
      entries.emplace_back(std::move(marked_key), marked(member, place, name, in_arguments || name == "arguments"));
    }
    return entries;
  }
  if (!value.is<jinja::String>()) return value;
  const std::string_view text = value.text().view();
  const bool describes_call = place.key == "tool_calls" && !in_arguments;
  if (field == "type" && (describes_call || place.key == "tools")) return add_part(text, place, false);
  if (field == "id" && describes_call) return add_part(text, {place.message, "id", true}, true);
  if (field == "name" && place.key == "tools") return add_part(text, {place.message, place.key}, true);
  return add_part(text, place, true);
}

Value Conversation::add_part(std::string_view text, const Omission& place, bool must_show) {
  Value value = Text(std::string(text), parts_.size());
  parts_.push_back({place, must_show ? value : Value()});
  return value;
}

std::vector<Mark> Conversation::message_marks(const Text& rendered) const {
  std::vector<Mark> marks;
  for (const Mark& mark : rendered.marks()) {
    if (const auto message = parts_[mark.origin].omission.message) marks.push_back({mark.begin, mark.end, *message});
  }
  return marks;
}

std::vector<Omission> Conversation::omissions(const Text& rendered, const std::vector<ByteRange>* answers,
                                              const TemplateWords& words) const {
  std::vector<bool> is_whole(parts_.size());
  std::vector<size_t> shown(parts_.size());
  for (const Mark& mark : rendered.marks()) {
    const auto& [place, text] = parts_[mark.origin];
    if (text.is_nothing() || is_whole[mark.origin]) continue;
    const bool needs_labels = answers != nullptr && place.message && messages_[*place.message].is_labelled();
    if (needs_labels && !lies_within(mark, *answers)) continue;
    const std::string_view piece = rendered.view().substr(mark.begin, mark.end - mark.begin);
    is_whole[mark.origin] = piece == text.text().view();
    if (!is_whole[mark.origin]) shown[mark.origin] += words.substance(piece);
  }

  std::vector<Omission> found;
  for (const auto& [name, value] : variables_) {
    if (!words.has_name(name.text().view())) found.push_back({.key = short_key(name)});
  }
  for (const Omission& place : unmarked_) {
    if (!words.has_key(place.key)) found.push_back(place);
  }
  for (size_t i = 0; i < parts_.size(); ++i) {
    const auto& [place, text] = parts_[i];
    if (!text.is_nothing() && !is_whole[i] && shown[i] < words.substance(text.text().view())) found.push_back(place);
  }
  return found;
}

}  // namespace whelp
