#include "infer/prompt.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "infer/prompt_length.h"
#include "io/messages.h"
#include "text/unicode/utf8.h"
#include "weights/generation_config.h"

namespace whelp {
namespace {

using Ids = std::vector<int32_t>;

/// A model predicts only from a token: the tokenizer's first, or else a line end, or failing that token 0.
Ids start_of_text(const Tokenizer& tokenizer) {
  if (!tokenizer.roles().first.empty()) return tokenizer.roles().first;
  try {
    Ids ids = tokenizer.encode("\n").span().ids();
    return ids.empty() ? Ids{0} : ids;
  } catch (const UnknownText&) {
    return {0};
  }
}

/// The text goes on, so it does not get the tokens that close one.
Ids encode_text(const GenerateOptions& options, const Tokenizer& tokenizer) {
  try {
    check_prompt_length(options.prompt, tokenizer, options.max_prompt_tokens);
    Ids ids = tokenizer.encode(options.prompt, {.special_tokens = !options.split_special_tokens}).span().ids();
    const Ids& first = tokenizer.roles().first;
    const bool has_first = std::ranges::mismatch(first, ids).in1 == first.end();
    if (!ids.empty() && !has_first) ids.insert(ids.begin(), first.begin(), first.end());
    return ids;
  } catch (const UnknownText& unknown) {
    refuse("the prompt, {}; leave it out", unknown.what());
  }
}

Ids encode_chat(const RenderedChat& chat, const ChatFormat& format) {
  try {
    return format.encode(chat).ids;
  } catch (const UnknownText& unknown) {
    refuse("in the chat, {}; leave it out", unknown.cause());
  }
}

void report_lost_bytes(std::string_view text, const Tokenizer& tokenizer, const NoticeCallback& on_notice) {
  if (const int64_t lost = tokenizer.lost_bytes(text); lost > 0) notify(on_notice, "{}", lost_bytes_notice(lost));
}

std::vector<ChatMessage> chat_of(const GenerateOptions& options) {
  std::vector<ChatMessage> messages;
  for (const auto& [role, content, extra_json] : options.messages) {
    if (find_invalid_utf8(role) || find_invalid_utf8(content)) {
      refuse("message {}, of the role {}, is not valid UTF-8", messages.size() + 1, quote(role));
    }
    messages.push_back({usual_role(role), content, extra_json});
  }
  return messages;
}

}  // namespace

PromptBuilder::PromptBuilder(const Tokenizer& tokenizer, const NoticeCallback& on_notice)
    : tokenizer_(&tokenizer), sampling_(sampling_defaults(tokenizer, on_notice)) {}

const ChatFormat& PromptBuilder::chat_format(bool special_tokens) const {
  const std::scoped_lock lock(mutex_);
  std::optional<ChatFormat>& format = chat_formats_.at(special_tokens ? 0 : 1);
  return format ? *format : format.emplace(*tokenizer_, ChatFormatOptions{.special_tokens = special_tokens});
}

void PromptBuilder::add_chat(const GenerateOptions& options, const NoticeCallback& on_notice, Prompt& prompt) const {
  const Tokenizer& tokenizer = *tokenizer_;
  const std::vector<ChatMessage> messages = chat_of(options);
  if (!tokenizer.chat_template()) {
    if (tokenizer.roles().ends.empty()) {
      refuse("the model has no chat template and no EOS token, so it cannot chat; it can continue a prompt");
    }
    notify(on_notice, "the model has no chat template, so it gets whelp's plain one");
  }
  const ChatFormat& chat = chat_format(!options.split_special_tokens);
  const RenderedChat rendered = chat.prompt(messages, options.template_variables_json);
  check_prompt_length(rendered.text, tokenizer, options.max_prompt_tokens);
  report_lost_bytes(rendered.text, tokenizer, on_notice);
  prompt.tokens = encode_chat(rendered, chat);
  prompt.continues_message = messages.back().is_answer() && !messages.back().is_empty();
  if (prompt.tokens.empty()) refuse("the model's chat template gives no text for this message");

  if (chat.end_of_turn().empty()) return;
  if (const Ids end = encode_chat({.text = chat.end_of_turn()}, chat); end.size() == 1) {
    prompt.ends.push_back(end.front());
  } else {
    prompt.stops.push_back(chat.end_of_turn());
  }
}

Prompt PromptBuilder::build(const GenerateOptions& options, const NoticeCallback& on_notice) const {
  const Tokenizer& tokenizer = *tokenizer_;
  Prompt prompt{.ends = tokenizer.roles().ends, .stops = options.stop, .sampling = sampling_};
  if (std::ranges::count(std::array{options.prompt.empty(), options.prompt_ids.empty(), options.messages.empty()},
                         false) > 1) {
    refuse("give a prompt, its ids or messages, but only one of them");
  }
  if (!options.messages.empty()) {
    add_chat(options, on_notice, prompt);
    return prompt;
  }
  for (const int32_t id : options.prompt_ids) {
    if (id < 0 || id >= tokenizer.size())
      refuse("the prompt has the id {}, but ids end at {}", id, tokenizer.size() - 1);
  }
  prompt.tokens = options.prompt_ids.empty() ? encode_text(options, tokenizer) : options.prompt_ids;
  report_lost_bytes(options.prompt, tokenizer, on_notice);
  if (prompt.tokens.empty()) {
    prompt.tokens = start_of_text(tokenizer);
    notify(on_notice, "the prompt is empty, so the model starts from {}", quote(tokenizer.bytes(prompt.tokens.back())));
  }
  return prompt;
}

}  // namespace whelp
