#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace whelp {

struct ChatMessage {
  std::string role;
  std::string content;
  /// Empty, or a JSON object with the message's other keys, such as "tool_calls". A "content" in it, which may be null
  /// or a list, replaces the one above.
  std::string extra_json;
};

/// From `begin` up to but not including `end`.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  bool operator==(const ByteRange&) const = default;
};

/// Ranges are in order, not empty, and do not overlap.
struct RenderedChat {
  /// It has every special token that the model expects, so a tokenizer must add none.
  std::string text;
  /// What came from the messages, of any role, and not from the template. A special token spelled there stays text.
  std::vector<ByteRange> literal;
  /// Each assistant turn, from where a prompt for it would end through its end-of-turn token.
  std::vector<ByteRange> answers;
};

struct ChatTokens {
  /// The template's variables for special tokens, as in {"eos_token", "</s>"}. Leave out those that the model lacks.
  std::vector<std::pair<std::string, std::string>> named;
  /// The texts of the tokens that end a turn.
  std::vector<std::string> ends;
};

struct ChatOptions {
  bool add_generation_prompt = false;
  /// Fills RenderedChat::answers.
  bool find_answers = false;
  /// Empty, or a JSON object of more variables for the template, such as "tools" or "enable_thinking".
  std::string_view variables_json;
};

/// A model's Jinja chat template, rendered as transformers renders it. Copies are cheap, and any number of threads may
/// render at once.
class ChatTemplate {
 public:
  /// `source` names the template in a refusal, and comes quoted.
  ChatTemplate(std::string_view jinja, std::string_view source, const ChatTokens& tokens);

  /// Refuses, with the template's line, what the template rejects or what passes a limit. The caller adds which
  /// conversation it was.
  [[nodiscard]] RenderedChat render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;

  /// What the template closes an answer with, as in "<|im_end|>"; empty if nothing. It ends a turn even if it is not
  /// among ChatTokens::ends, so generation should stop there too.
  [[nodiscard]] const std::string& end_of_turn() const;

 private:
  class Renderer;
  std::shared_ptr<const Renderer> renderer_;
};

/// For a model that has no template. It needs "eos_token", which ends each turn, and spells roles as ordinary text.
std::string_view default_chat_template();

}  // namespace whelp
