#include "data/rows/rows.h"

#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.h"
#include "core/mentions.h"
#include "io/ascii.h"
#include "io/messages.h"

namespace whelp {
namespace {

using simdjson::dom::element;

/// The keys that make a shape.
struct Shape {
  std::string_view first;
  std::string_view second;
};

/// In the order of preference: a row that has its parts and a 'text' made from them is read by its parts.
constexpr auto kShapes = std::to_array<Shape>({{"messages", "messages"},
                                               {"conversations", "conversations"},
                                               {"prompt", "completion"},
                                               {"instruction", "output"},
                                               {"text", "text"}});
constexpr auto kOptionalKeys = std::to_array<std::string_view>({"system", "input", "context", "history", "tools",
                                                                "functions", "chat_template_kwargs", "label", "chosen",
                                                                "rejected", "train", "masked", "weight"});

/// The one that the option `columns` names, or else the first that fits.
template <typename Has>
const Shape* find_shape(const Has& has, const RowOptions& options) {
  const auto is_named = [&](std::string_view key) {
    const auto found = options.columns.find(std::string(key));
    return found != options.columns.end() && !found->second.empty();
  };
  const auto fits = [&](const Shape& shape) { return has(shape.first) && has(shape.second); };
  const auto* shape =
      std::ranges::find_if(kShapes, [&](const Shape& each) { return is_named(each.first) || is_named(each.second); });
  if (shape == kShapes.end()) shape = std::ranges::find_if(kShapes, fits);
  return shape != kShapes.end() && fits(*shape) ? shape : nullptr;
}

/// The plain name of the column that is read as this key. Empty if there is none.
std::string column_for(std::string_view key, const RowOptions& options) {
  for (const auto& [named, column] : options.columns) {
    if (named == key) return plain_key(column);
  }
  const auto takes_it = [&](const auto& pair) { return plain_key(pair.second) == key; };
  return std::ranges::any_of(options.columns, takes_it) ? "" : std::string(key);
}

/// The result lasts until this thread's next call. Setting up a parser takes longer than a short row does.
simdjson::simdjson_result<element> parse(std::string_view json) {
  thread_local simdjson::dom::parser parser;
  return parser.parse(json.data(), json.size());
}

bool is_empty_string(element value) { return value.is_string() && std::string_view(value).empty(); }

std::string quoted_names(const auto& names) {
  constexpr size_t kShown = 40;
  std::vector<std::string> shown;
  for (const auto& name : names) {
    if (shown.size() < kShown) shown.push_back(quote(name, 40));
  }
  return fmt::format("{}{}", fmt::join(shown, ", "), names.size() > kShown ? " and more" : "");
}

/// A row's values by their keys, which remembers what was read. A null is absent, as in data sets with a schema.
class Columns {
 public:
  Columns(element row, const RowOptions& options) : options_(options) {
    if (!row.is_object()) refuse("the row is not an object; {}", accepted_rows());
    for (const auto [name, value] : simdjson::dom::object(row)) {
      if (!value.is_null()) columns_.push_back({name, plain_key(name), value});
    }
  }

  [[nodiscard]] bool has(std::string_view key) { return find(key) != nullptr; }
  [[nodiscard]] bool has_list(std::string_view key) { return has(key) && find(key)->value.is_array(); }

  /// Nothing for a table's empty field, too.
  std::optional<element> read(std::string_view key) {
    Column* column = find(key);
    if (column == nullptr || is_empty_string(column->value)) return std::nullopt;
    column->is_read = true;
    return column->value;
  }

  // These are empty if the key is absent.

  std::string text(std::string_view key) {
    const std::optional<element> value = read(key);
    if (!value) return "";
    if (value->is_string()) return std::string(std::string_view(*value));
    const bool is_answer = key == "completion" || key == "output";
    if (!is_answer || !value->is_number())
      refuse("'{}' must be a string, not {}", key, quote(simdjson::minify(*value), 40));
    return simdjson::minify(*value);
  }

  std::string json(std::string_view key) {
    const std::optional<element> value = read(key);
    return value ? simdjson::minify(*value) : "";
  }

  /// The JSON, which does not count as read.
  std::string peek(std::string_view key) { return has(key) ? simdjson::minify(find(key)->value) : ""; }

  /// Those that the option `columns` names, and the row lacks.
  std::vector<std::string> missing() {
    std::vector<std::string> names;
    for (const auto& [key, column] : options_.columns) {
      if (!column.empty() && !has(key)) names.push_back(column);
    }
    return names;
  }

  [[nodiscard]] std::vector<std::string> unread() const {
    std::vector<std::string> names;
    for (const Column& column : columns_) {
      if (!column.is_read && !is_empty_string(column.value)) names.emplace_back(column.name);
    }
    return names;
  }

  [[noreturn]] void refuse_shape() {
    std::vector<std::string_view> names;
    names.reserve(columns_.size());
    for (const Column& column : columns_) names.push_back(column.name);
    const std::string found = names.empty() ? "no key with a value" : quoted_names(names);
    if (const auto absent = missing(); !absent.empty()) {
      refuse("{} names {}, but the row has {}", option("columns"), quoted_names(absent), found);
    }
    refuse("the row has {}, but {}", found, accepted_rows());
  }

 private:
  struct Column {
    std::string_view name;
    std::string plain_name;
    element value;
    bool is_read = false;
  };

  Column* find(std::string_view key) {
    const std::string name = column_for(key, options_);
    const auto found = std::ranges::find(columns_, name, &Column::plain_name);
    if (name.empty() || found == columns_.end()) return nullptr;
    if (std::ranges::count(columns_, name, &Column::plain_name) > 1)
      refuse("{} is there twice; remove one", quote(name));
    return &*found;
  }

  const RowOptions& options_;
  std::vector<Column> columns_;
};

void check_keys(const RowOptions& options) {
  for (const auto& [key, column] : options.columns) {
    const auto has_it = [&](const Shape& shape) { return shape.first == key || shape.second == key; };
    if (std::ranges::any_of(kShapes, has_it) || std::ranges::count(kOptionalKeys, key) > 0) continue;
    refuse(
        "{} has the key {}, which no row has; write KEY=COLUMN, where KEY is text, prompt, completion, "
        "messages, conversations, instruction, output, {}",
        option("columns"), quote(key), fmt::join(kOptionalKeys, ", "));
  }
}

void refuse_pairs(Columns& columns, const RowOptions& options) {
  // Who names 'chosen' as the answer has said what to learn.
  const auto is_chosen = [](const auto& pair) { return plain_key(pair.second) == "chosen"; };
  if (std::ranges::any_of(options.columns, is_chosen)) return;
  for (const std::string_view key : {"chosen", "rejected"}) {
    if (!columns.read(key)) continue;
    refuse(
        "the row has '{}', a preference for the DPO objective, which supervised fine-tuning (SFT) does not read; to "
        "learn the chosen answers alone, give {}, or messages=chosen if they are whole chats",
        key, option("columns", "completion=chosen"));
  }
}

/// What a column says, if that is yes or no. Any other is just another column.
std::optional<bool> read_flag(Columns& columns, std::string_view key) {
  std::string text = columns.peek(key);
  std::erase(text, '"');
  text = plain_key(text);
  const bool is_true = text == "true" || text == "1" || text == "1.0";
  if (!is_true && text != "false" && text != "0" && text != "0.0" && text != "-1") return std::nullopt;
  columns.read(key);
  return is_true;
}

void refuse_masked_row(Columns& columns) {
  for (const std::string_view key : {"train", "masked", "weight"}) {
    const std::optional<bool> flag = read_flag(columns, key);
    if (!flag || *flag != (key == "masked")) continue;
    refuse(
        "the row's '{}' is {}, but only a message can be masked; remove such rows, or give {} if the "
        "column means something else",
        key, columns.peek(key), option("columns", fmt::format("{}=", key)));
  }
}

void refuse_bad_label(Columns& columns) {
  if (read_flag(columns, "label").value_or(true)) return;
  refuse(
      "the row's 'label' is {}, which marks a bad answer for the KTO objective, but supervised fine-tuning (SFT) would "
      "learn it; remove such rows, or give {} if the column means something else",
      columns.peek("label"), option("columns", "label="));
}

std::string paragraphs(std::initializer_list<std::string_view> parts) {
  std::string text;
  for (const std::string_view part : parts) {
    if (!text.empty() && !part.empty()) text += "\n\n";
    text += part;
  }
  return text;
}

std::string read_question(Columns& columns, std::string_view key) {
  return paragraphs({columns.text("context"), columns.text(key), columns.text("input")});
}

std::vector<ChatMessage> read_chat(Columns& columns, std::string_view key) {
  const std::string json = columns.json(key);
  return json.empty() ? std::vector<ChatMessage>() : read_messages(json, key);
}

std::vector<ChatMessage> read_history(Columns& columns) {
  std::vector<ChatMessage> messages;
  std::optional<element> history = columns.read("history");
  simdjson::dom::parser parser;
  if (element inner; history && history->is_string() &&
                     parser.parse(std::string(std::string_view(*history))).get(inner) == simdjson::SUCCESS) {
    history = inner;
  }
  if (!history) return messages;
  if (!history->is_array()) refuse("'history' must be a JSON list, not {}", quote(simdjson::minify(*history), 40));
  for (const element turn : simdjson::dom::array(*history)) {
    if (!turn.at(0).is_string() || !turn.at(1).is_string() || turn.at(2).error() == simdjson::SUCCESS) {
      refuse("'history' must hold pairs of strings");
    }
    messages.push_back({"user", std::string(std::string_view(turn.at(0)))});
    messages.push_back({"assistant", std::string(std::string_view(turn.at(1)))});
  }
  return messages;
}

/// A question and its answer, each a text or a list of messages. The answers within such a question are context.
std::vector<ChatMessage> read_exchange(Columns& columns, const Shape& shape) {
  std::vector<ChatMessage> messages;
  if (columns.has_list(shape.first)) {
    messages = read_chat(columns, shape.first);
    for (ChatMessage& message : messages) message.learned = false;
  } else {
    messages = read_history(columns);
    messages.push_back({"user", read_question(columns, shape.first)});
  }
  if (columns.has_list(shape.second)) {
    std::ranges::move(read_chat(columns, shape.second), std::back_inserter(messages));
  } else {
    messages.push_back({"assistant", columns.text(shape.second)});
  }
  return messages;
}

void add_system(std::vector<ChatMessage>& messages, std::string_view own, std::string_view otherwise) {
  if (!messages.empty() && messages.front().role == "system") {
    std::string& content = messages.front().content;
    if (content != own) content = paragraphs({own, content});
  } else if (!own.empty() || !otherwise.empty()) {
    messages.insert(messages.begin(), {"system", std::string(own.empty() ? otherwise : own)});
  }
}

Row read_dialogue(Columns& columns, const Shape& shape, const RowOptions& options) {
  refuse_bad_label(columns);
  refuse_masked_row(columns);
  Row row{.kind = Row::Kind::kChat};
  row.messages = shape.first == shape.second ? read_chat(columns, shape.first) : read_exchange(columns, shape);
  const bool is_one_exchange = row.messages.size() == 2;
  add_system(row.messages, columns.text("system"), options.system);
  const bool has_tools = columns.has("tools");
  row.variables_json = read_variables({.tools = columns.json(has_tools ? "tools" : "functions"),
                                       .wrap_functions = shape.first == "conversations" || !has_tools,
                                       .chat_template_kwargs = columns.json("chat_template_kwargs")});

  const bool is_text = !columns.has_list(shape.first) && !columns.has_list(shape.second);
  if (shape.first == "prompt" && is_text && is_one_exchange && row.variables_json.empty()) {
    row.kind = Row::Kind::kCompletion;
    row.as_chat = std::exchange(row.messages, {});
    row.text = row.as_chat.back().content;
    for (const ChatMessage& given : std::span(row.as_chat).first(row.as_chat.size() - 1)) {
      row.prompt = paragraphs({row.prompt, given.content});
    }
  }
  return row;
}

}  // namespace

Row parse_row(std::string_view json, const RowOptions& options) {
  check_keys(options);
  element value;
  if (const simdjson::error_code error = parse(json).get(value); error != simdjson::SUCCESS) {
    const std::string_view message = simdjson::error_message(error);
    refuse("not valid JSON ({}); mend the row, or remove it", message.substr(message.find(' ') + 1));
  }
  Columns columns(value, options);
  refuse_pairs(columns, options);
  const Shape* shape = find_shape([&](std::string_view key) { return columns.has(key); }, options);
  if (shape == nullptr) columns.refuse_shape();
  if (shape->first == "text" && !options.system.empty()) {
    refuse("the row is a document, which has no place for {}; leave the option out", option("system"));
  }
  Row row = shape->first == "text" ? Row{.text = columns.text("text")} : read_dialogue(columns, *shape, options);
  row.unread_columns = columns.unread();
  row.missing_columns = columns.missing();
  return row;
}

bool has_row_shape(std::span<const std::string> keys, const RowOptions& options) {
  check_keys(options);
  const auto has = [&](std::string_view key) {
    const std::string column = column_for(key, options);
    return !column.empty() && std::ranges::count(keys, column) > 0;
  };
  // A table of preferences holds rows too, which are then refused for what they are.
  return find_shape(has, options) != nullptr || (has("chosen") && has("rejected"));
}

Phrase accepted_rows() {
  return phrase(
      "a row has 'text'; or 'prompt' and 'completion'; or 'messages', each with 'role' and 'content'; or Alpaca's "
      "'instruction', 'output' and perhaps 'input'; or ShareGPT's 'conversations', each with 'from' and 'value'. "
      "{} reads other names as these, as in {}",
      option("columns"), option("columns", "prompt=question,completion=answer"));
}

Phrase unread_columns_notice(const std::set<std::string>& columns) {
  return phrase("{} not read: {}; {} reads a column as part of the row",
                columns.size() == 1 ? "this column is" : "these columns are", quoted_names(columns),
                option("columns", "KEY=COLUMN"));
}

std::string plain_key(std::string_view name) { return lower_case(trimmed(name, " ")); }

bool is_json(std::string_view text) { return parse(text).error() == simdjson::SUCCESS; }

}  // namespace whelp
