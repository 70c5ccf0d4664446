#include "text/chat/encoding.h"

#include "core/mentions.h"

namespace whelp {

ChatTemplate chat_template_of(const Tokenizer& tokenizer, const std::optional<std::string>& given) {
  const TokenRoles& roles = tokenizer.roles();
  ChatTokens tokens;
  for (const int32_t id : roles.ends) tokens.ends.emplace_back(tokenizer.spelling(id));
  if (!tokens.ends.empty()) tokens.named.emplace_back("eos_token", tokens.ends.front());
  for (const auto& [name, id] :
       {std::pair{"bos_token", roles.begin}, {"pad_token", roles.padding}, {"unk_token", roles.unknown}}) {
    if (id) tokens.named.emplace_back(name, tokenizer.spelling(*id));
  }
  if (given) return {*given, option("chat_template"), tokens};
  if (const auto& own = tokenizer.chat_template()) return {*own, "the model", tokens};
  return {default_chat_template(), "whelp (the model has none)", tokens};
}

Encoding encode_rendered(const RenderedChat& chat, const Tokenizer& tokenizer,
                         std::span<const int32_t> ordinary_tokens) {
  const std::string_view text = chat.text;
  std::vector<TextSpan> spans;
  size_t done = 0;
  for (const auto [begin, end] : chat.literal) {
    spans.push_back({text.substr(done, begin - done)});
    spans.push_back({.text = text.substr(begin, end - begin), .literal = true});
    done = end;
  }
  spans.push_back({text.substr(done)});
  // A chat is short, and a data set's chats are already spread over the cores.
  return tokenizer.encode_spans(spans, {.threads = 1, .ordinary_tokens = ordinary_tokens});
}

}  // namespace whelp
