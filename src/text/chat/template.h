#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/chat/message.h"
#include "text/chat/rendered_chat.h"
#include "whelp/phrase.h"

namespace whelp {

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
  /// What `strftime_now` prints; see time_of.
  std::string_view date;
  /// The text stops where the last message does, for the model to go on with it.
  bool continue_final_message = false;
};

/// A model's Jinja chat template, rendered as transformers renders it. Copies are cheap, and any number of threads may
/// render at once.
class ChatTemplate {
 public:
  /// `source` names the template in a refusal, and comes quoted.
  ChatTemplate(std::string_view jinja, Phrase source, const ChatTokens& tokens);

  /// Refuses, with the template's line, what the template rejects or what passes a limit. The caller adds which
  /// conversation it was.
  [[nodiscard]] RenderedChat render(std::span<const ChatMessage> messages, const ChatOptions& options = {}) const;

  /// What the template closes an answer with, as in "<|im_end|>"; empty if nothing. It ends a turn even if it is not
  /// among ChatTokens::ends, so generation should stop there too.
  [[nodiscard]] const std::string& end_of_turn() const;

  /// Whether the template spells this token, or builds it from a role.
  [[nodiscard]] bool writes(std::string_view token) const;
  /// Whether it has a case for a role of this name.
  [[nodiscard]] bool names_role(std::string_view role) const;

 private:
  class Renderer;
  std::shared_ptr<const Renderer> renderer_;
};

/// For a model that has no template. It needs "eos_token", which ends each turn, and spells roles as ordinary text.
std::string_view default_chat_template();

}  // namespace whelp
