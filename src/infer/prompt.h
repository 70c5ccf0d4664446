#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/format.h"
#include "text/tokenizer.h"
#include "whelp/generation.h"
#include "whelp/options.h"

namespace whelp {

/// What a generation starts from, and what ends it.
struct Prompt {
  /// One or more.
  std::vector<int32_t> tokens;
  std::vector<int32_t> ends;
  std::vector<std::string> stops;
  /// The chat ends in a message of the assistant, which the model goes on with.
  bool continues_message = false;
  /// The model's own, for what the options leave open.
  SamplingDefaults sampling;
};

/// Turns texts, ids and chats into the prompts of one model. Threads may share it.
class PromptBuilder {
 public:
  /// The tokenizer outlives this. `on_notice` hears of what whelp cannot follow in generation_config.json.
  explicit PromptBuilder(const Tokenizer& tokenizer, const NoticeCallback& on_notice = {});

  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  [[nodiscard]] const SamplingDefaults& sampling() const { return sampling_; }

  /// Refuses text that the tokenizer or the chat template does.
  [[nodiscard]] Prompt build(const GenerateOptions& options, const NoticeCallback& on_notice = {}) const;

 private:
  void add_chat(const GenerateOptions& options, const NoticeCallback& on_notice, Prompt& prompt) const;
  [[nodiscard]] const ChatFormat& chat_format(bool special_tokens) const;

  const Tokenizer* tokenizer_;
  SamplingDefaults sampling_;
  /// With and without special tokens. They wait for the first chat, so that a bad template never stops a plain text.
  mutable std::array<std::optional<ChatFormat>, 2> chat_formats_;
  mutable std::mutex mutex_;
};

}  // namespace whelp
