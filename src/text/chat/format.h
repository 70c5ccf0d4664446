#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/template.h"
#include "text/tokenizer.h"

namespace whelp {

struct ChatFormatOptions {
  /// Jinja, in place of the tokenizer's template.
  std::optional<std::string> chat_template;
  /// See ChatOptions.
  std::string date;
  /// A message may spell the special tokens that are not control tokens.
  bool special_tokens = true;
};

/// The renderings that teach a chat's answers.
struct ChatExamples {
  /// In the order of their answers, of which each has one or more.
  std::vector<RenderedChat> chats;
  /// What they leave out, in words that do not depend on the chat.
  std::vector<std::string> notices;
};

/// From a chat to tokens. Training and generation share it, so a model is asked as it was taught. It looks for every
/// part of a chat in the rendering, and refuses by name what the template has dropped. Threads may share one.
class ChatFormat {
 public:
  /// The tokenizer outlives it.
  explicit ChatFormat(const Tokenizer& tokenizer, const ChatFormatOptions& options = {});

  /// Asks for the next answer or, if the last message is an answer, for the rest of that.
  [[nodiscard]] RenderedChat prompt(std::span<const ChatMessage> messages, std::string_view variables_json) const;

  /// One rendering, as in transformers, unless the template shows an answer whole only while it is recent, as those do
  /// that drop earlier reasoning. Then each answer is learned in the context that it has at inference.
  [[nodiscard]] ChatExamples examples(std::vector<ChatMessage> messages, std::string_view variables_json) const;

  /// Offsets are in `chat.text`. Throws UnknownText.
  [[nodiscard]] Encoding encode(const RenderedChat& chat) const;

  /// Whether a text opens with a control token, as one does that was rendered beforehand.
  [[nodiscard]] bool is_rendered(std::string_view text) const;
  [[nodiscard]] const std::string& end_of_turn() const { return template_.end_of_turn(); }

 private:
  void check_roles(std::span<const ChatMessage> messages) const;
  [[nodiscard]] RenderedChat labelled(std::span<const ChatMessage> messages, std::string_view variables_json) const;
  void split(std::vector<ChatMessage>& messages, std::string_view variables_json, RenderedChat whole,
             ChatExamples& examples) const;

  const Tokenizer& tokenizer_;
  ChatTemplate template_;
  std::string date_;
  /// The special tokens that the template writes or that have a role, such as EOS. In a message they stay text.
  std::vector<int32_t> control_tokens_;
  std::vector<int32_t> ordinary_tokens_;
};

}  // namespace whelp
