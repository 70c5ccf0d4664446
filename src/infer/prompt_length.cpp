#include "infer/prompt_length.h"

#include <fmt/format.h>

#include "text/unicode/utf8.h"
#include "whelp/generation.h"

namespace whelp {
namespace {

[[noreturn]] void refuse_length(int64_t most_tokens) {
  throw ContextExceeded(
      fmt::format("the prompt takes far more than the {} tokens that the context holds; shorten it", most_tokens));
}

}  // namespace

void check_prompt_length(std::string_view text, const Tokenizer& tokenizer, std::optional<int64_t> most_tokens) {
  constexpr size_t kPieceBytes = 16 << 10;
  if (!most_tokens) return;
  // Each cut may add a few tokens to the count, but far too few to double it.
  for (int64_t tokens = 0; text.size() > kPieceBytes;) {
    const size_t cut = last_character_start(text.substr(0, kPieceBytes));
    try {
      tokens += tokenizer.encode(text.substr(0, cut), {.threads = 1}).span().size();
    } catch (const UnknownText&) {
      return;  // the caller's own attempt says where
    }
    if (tokens / 2 > *most_tokens) refuse_length(*most_tokens);
    text.remove_prefix(cut);
  }
}

void check_chat_length(std::span<const Message> messages, const Tokenizer& tokenizer, int64_t most_tokens) {
  if (std::ssize(messages) > most_tokens) refuse_length(most_tokens);
  for (const Message& message : messages) {
    // A template may leave out the reasoning of an earlier answer.
    if (message.role == "user" || message.role == "system")
      check_prompt_length(message.content, tokenizer, most_tokens);
  }
}

}  // namespace whelp
