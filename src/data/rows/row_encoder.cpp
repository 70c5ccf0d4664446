#include "data/rows/row_encoder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "core/mentions.h"
#include "io/checksum.h"
#include "io/messages.h"
#include "text/jinja/dates.h"
#include "text/jinja/text.h"

namespace whelp {
namespace {

/// Goes up whenever some row gets other ids, labels or notices than before.
constexpr int kReadingVersion = 3;

/// The first token that reaches past this byte. One that holds both a prompt's end and an answer's start is labelled.
int64_t first_token_after(const Encoding& encoding, size_t byte, size_t text_bytes) {
  const auto& offsets = encoding.offsets;
  auto next = std::ranges::lower_bound(offsets, byte);
  if (next != offsets.begin() && (next == offsets.end() ? text_bytes : *next) > byte) --next;
  return next - offsets.begin();
}

EncodedRow labelled(const RenderedChat& chat, Encoding encoding) {
  EncodedRow encoded{.is_chat = true};
  for (const ByteRange& answer : chat.answers) {
    const int64_t begin = std::max(first_token_after(encoding, answer.begin, chat.text.size()),
                                   encoded.answers.empty() ? 1 : encoded.answers.back());
    const int64_t end = std::ranges::lower_bound(encoding.offsets, answer.end) - encoding.offsets.begin();
    if (begin < end) encoded.answers.insert(encoded.answers.end(), {begin, end});
  }
  encoded.ids = std::move(encoding.ids);
  return encoded;
}

uint64_t content_hash(const Row& row) {
  std::string content;
  const auto add = [&](std::string_view part) { content.append(part) += '\0'; };
  add(row.kind == Row::Kind::kDocument ? row.text : row.variables_json);
  for (const ChatMessage& message : row.kind == Row::Kind::kChat ? row.messages : row.as_chat) {
    add(message.role);
    add(message.content);
    add(message.extra_json);
  }
  return hash_of(content);
}

}  // namespace

RowEncoder::RowEncoder(const Tokenizer& tokenizer, bool special_tokens, RowOptions options)
    : tokenizer_(tokenizer), special_tokens_(special_tokens), options_(std::move(options)) {
  // All rows get one date, also across midnight.
  if (options_.date.empty()) options_.date = today();
  if (tokenizer.roles().ends.empty()) {
    no_template_ =
        phrase("a chat needs a token that ends each turn, and this tokenizer has none; give {}, or a pretrained {}",
               option("tokenizer", "bpe:N"), option("model"));
    return;
  }
  try {
    chat_.emplace(tokenizer, ChatFormatOptions{options_.chat_template, options_.date, special_tokens});
  } catch (const InputError& error) {
    no_template_ = error.message();
  }
  if (!special_tokens) return;
  for (const int32_t id : tokenizer.roles().ends) ends_.emplace_back(tokenizer.bytes(id));
  if (chat_ && chat_->is_rendered(chat_->end_of_turn())) ends_.push_back(chat_->end_of_turn());
}

RowReading RowEncoder::read(std::string_view json) const {
  Row row = parse_row(json, options_);
  RowReading reading{.hash = content_hash(row), .unread_columns = std::move(row.unread_columns)};
  for (const std::string& column : row.missing_columns) {
    reading.notices.push_back(phrase("there is no {}, which {} names", quote(column), option("columns")));
  }
  const bool has_template = !options_.bare && (options_.chat_template || tokenizer_.chat_template());
  if (row.kind == Row::Kind::kChat) {
    if (options_.bare) {
      refuse("the row is a chat, which needs a template; leave out {}", option("chat_template", kNoChatTemplate));
    }
    add_chat(std::move(row.messages), row.variables_json, reading);
  } else if (row.kind == Row::Kind::kDocument || !has_template) {
    add_text(row, reading);
  } else if (special_tokens_ && chat_ && chat_->is_rendered(row.prompt)) {
    reading.notices.emplace_back(
        "the prompt starts with a control token, so it counts as rendered and is trained as it is");
    add_text(row, reading);
  } else {
    // The template ends the turn.
    row.as_chat.back().content.resize(row.text.size() - spelled_end(row.text));
    add_chat(std::move(row.as_chat), {}, reading);
  }

  // Nothing predicts a first token.
  std::erase_if(reading.examples,
                [](const EncodedRow& each) { return each.answers.empty() || each.answers.back() < 2; });
  if (reading.examples.empty()) {
    reading.skipped = row.kind == Row::Kind::kDocument ? "it has no text to learn"
                                                       : "it has no answer to learn, or only empty or masked ones";
  }
  return reading;
}

std::string RowEncoder::cache_key() const {
  const std::optional<std::string>& own = options_.chat_template ? options_.chat_template : tokenizer_.chat_template();
  const std::string jinja = own.value_or(std::string(default_chat_template()));
  const bool prints_date = jinja.find("strftime_now") != std::string::npos;
  return fmt::format("{} {} {} {} {:?} {} {:?} {:?}", kReadingVersion, special_tokens_, options_.bare, own.has_value(),
                     jinja, options_.columns, options_.system, prints_date ? options_.date : "");
}

size_t RowEncoder::spelled_end(std::string_view text) const {
  const std::string_view stripped = jinja::stripped(text, jinja::Side::right);
  for (const std::string& end : ends_) {
    if (!end.empty() && stripped.ends_with(end)) return text.size() - stripped.size() + end.size();
    if (!end.empty() && text.ends_with(end)) return end.size();
  }
  return 0;
}

void RowEncoder::add_text(const Row& row, RowReading& reading) const {
  if (row.text.empty()) return;
  const TokenRoles& roles = tokenizer_.roles();
  const std::string text = roles.ends.empty() && row.text.back() != '\n' ? row.text + '\n' : row.text;
  reading.lost_bytes = tokenizer_.lost_bytes(row.prompt) + tokenizer_.lost_bytes(text);

  // The prompt is encoded alone, as it will be in generation: no token may join its end to the completion's start.
  EncodeOptions options{.special_tokens = special_tokens_, .threads = 1};
  std::vector<int32_t> ids = tokenizer_.encode(row.prompt, options).span().ids();
  int64_t answer = std::ssize(ids);
  options.continues = !row.prompt.empty();
  std::ranges::copy(tokenizer_.encode(text, options).span().ids(), std::back_inserter(ids));

  // A text may spell its own first and last token.
  if (ids.empty() || roles.first != std::vector{ids.front()}) {
    ids.insert(ids.begin(), roles.first.begin(), roles.first.end());
    answer += std::ssize(roles.first);
  }
  const bool has_end = spelled_end(text) > 0 || (!ids.empty() && std::ranges::count(roles.ends, ids.back()) > 0);
  if (!roles.ends.empty() && !has_end) ids.push_back(roles.ends.front());

  answer = row.kind == Row::Kind::kDocument ? 0 : std::max<int64_t>(answer, 1);
  if (const int64_t end = std::ssize(ids); answer < end) reading.examples.push_back({std::move(ids), {answer, end}});
}

void RowEncoder::add_chat(std::vector<ChatMessage> messages, std::string_view variables_json,
                          RowReading& reading) const {
  if (!chat_) refuse("{}", no_template_);
  ChatExamples examples = chat_->examples(std::move(messages), variables_json);
  std::ranges::move(examples.notices, std::back_inserter(reading.notices));
  for (const RenderedChat& chat : examples.chats) {
    reading.lost_bytes += tokenizer_.lost_bytes(chat.text);
    reading.examples.push_back(labelled(chat, chat_->encode(chat)));
  }
}

}  // namespace whelp
