#include "core/mentions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>
#include <vector>

namespace whelp {
namespace {

using Form = OptionMention::Form;

/// Starts what serialize() writes: fields of the form "SIZE:BYTES", with text and mentions in turn.
constexpr char kSerialized = '\x1f';

std::string plainly(const OptionMention& option) {
  switch (option.form) {
    case Form::name: return fmt::format("`{}`", option.name);
    case Form::on: return option.name + " = true";
    case Form::off: return option.name + " = false";
    case Form::text: return fmt::format("{} = {:?}", option.name, option.value);
    case Form::token: break;
  }
  return fmt::format("{} = {}", option.name, option.value);
}

std::string plainly(const CommandMention& command) {
  std::vector<std::string> arguments;
  if (!command.path.empty()) arguments.push_back(fmt::format("{:?}", command.path));
  for (const OptionMention& option : command.options) arguments.push_back(plainly(option));
  return fmt::format("{}({})", command.name, fmt::join(arguments, ", "));
}

std::string plainly(Term term) {
  return term == Term::data ? "`data`" : term == Term::invocation ? "call" : "files, folders, or - for standard input";
}

std::string field(std::string_view bytes) { return fmt::format("{}:{}", bytes.size(), bytes); }

std::optional<std::string_view> take_field(std::string_view& bytes) {
  size_t size = 0;
  const auto [end, error] = std::from_chars(bytes.data(), bytes.data() + bytes.size(), size);
  const auto start = static_cast<size_t>(end - bytes.data()) + 1;
  if (error != std::errc{} || start > bytes.size() || *end != ':' || size > bytes.size() - start) return std::nullopt;
  const std::string_view taken = bytes.substr(start, size);
  bytes.remove_prefix(start + size);
  return taken;
}

// A mention is rows of three fields: a command's row, if it is one, and then those of its options.
std::string rows_of(const OptionMention& option) {
  return field(fmt::to_string(fmt::underlying(option.form))) + field(option.name) + field(option.value);
}

std::string rows_of(const CommandMention& command) {
  std::string rows = field("command") + field(command.name) + field(command.path);
  for (const OptionMention& option : command.options) rows += rows_of(option);
  return rows;
}

std::string rows_of(Term term) { return field("term") + field(fmt::to_string(fmt::underlying(term))) + field(""); }

template <typename Enum>
Enum from_digit(std::string_view digit, Enum last) {
  return std::min(static_cast<Enum>(digit.empty() ? 0 : digit.front() - '0'), last);
}

std::optional<Mention> mention_from(std::string_view rows) {
  std::optional<CommandMention> command;
  while (const std::optional kind = take_field(rows)) {
    const std::string name(take_field(rows).value_or(""));
    const std::string value(take_field(rows).value_or(""));
    if (kind == "term") return from_digit(name, Term::invocation);
    if (kind == "command") {
      command = {name, value};
      continue;
    }
    OptionMention option{name, from_digit(*kind, Form::token), value};
    if (!command) return option;
    command->options.push_back(option);
  }
  return command;
}

}  // namespace

Phrase phrase_of(Mention mention) {
  std::string text = std::visit([](const auto& it) { return plainly(it); }, mention);
  return {std::move(mention), std::move(text)};
}

Phrase option(std::string_view name) { return phrase_of(OptionMention{std::string(name)}); }

Phrase option(std::string_view name, std::string_view text) {
  return phrase_of(OptionMention{std::string(name), Form::text, std::string(text)});
}

Phrase option(std::string_view name, Placeholder placeholder) {
  return phrase_of(OptionMention{std::string(name), Form::token, std::string(placeholder.name)});
}

Phrase command(std::string_view name, std::initializer_list<Phrase> options) { return command(name, "", options); }

Phrase command(std::string_view name, std::string_view path, std::initializer_list<Phrase> options) {
  CommandMention mention{std::string(name), std::string(path)};
  for (const Phrase& option : options) mention.options.push_back(std::get<OptionMention>(option.spans().at(0).mention));
  return phrase_of(std::move(mention));
}

Phrase data_argument() { return phrase_of(Term::data); }
Phrase data_sources() { return phrase_of(Term::data_sources); }
Phrase invocation() { return phrase_of(Term::invocation); }

Phrase joined(std::span<const Phrase> phrases, std::string_view separator) {
  Phrase result;
  for (const Phrase& next : phrases) result += &next == phrases.data() ? next : Phrase(separator) + next;
  return result;
}

std::string serialize(const Phrase& phrase) {
  const std::string_view text = phrase.text();
  if (phrase.spans().empty() && !text.starts_with(kSerialized)) return phrase.text();
  std::string bytes(1, kSerialized);
  size_t done = 0;
  for (const Phrase::Span& span : phrase.spans()) {
    bytes += field(text.substr(done, span.offset - done));
    bytes += field(std::visit([](const auto& it) { return rows_of(it); }, span.mention));
    done = span.offset + span.size;
  }
  return bytes + field(text.substr(done));
}

Phrase deserialize_phrase(std::string_view bytes) {
  if (!bytes.starts_with(kSerialized)) return bytes;
  Phrase result;
  std::string_view rest = bytes.substr(1);
  while (const std::optional text = take_field(rest)) {
    result += *text;
    if (rest.empty()) return result;
    std::optional mention = mention_from(take_field(rest).value_or(""));
    if (!mention) break;
    result += phrase_of(std::move(*mention));
  }
  return bytes;
}

}  // namespace whelp
