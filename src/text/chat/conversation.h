#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/message.h"
#include "text/chat/rendered_chat.h"
#include "text/chat/template_words.h"
#include "text/jinja/value.h"

namespace whelp {

/// A chat as templates see it. Each of its strings is marked, so a rendering tells what has become of it.
class Conversation {
 public:
  /// The arguments outlive it.
  Conversation(std::span<const ChatMessage> messages, std::string_view variables_json, std::string_view date = {});

  [[nodiscard]] std::span<const ChatMessage> messages() const { return messages_; }
  [[nodiscard]] const jinja::Items& values() const { return values_; }
  [[nodiscard]] const jinja::Entries& variables() const { return variables_; }
  [[nodiscard]] std::string_view date() const { return date_; }
  /// That it takes to read it.
  [[nodiscard]] size_t steps() const { return steps_; }

  /// Those of a rendering that come from messages, each with the index of its message for an origin.
  [[nodiscard]] std::vector<jinja::Mark> message_marks(const jinja::Text& rendered) const;

  /// What a rendering lacks, in whole or in part. With `answers`, what a labelled message has outside them is lacking.
  [[nodiscard]] std::vector<Omission> omissions(const jinja::Text& rendered, const std::vector<ByteRange>* answers,
                                                const TemplateWords& words) const;

 private:
  /// The origin of a mark is the index of its part.
  struct Part {
    /// What it is if it does not show.
    Omission omission;
    /// Undefined if it need not show.
    jinja::Value text;
  };

  void add_message(size_t index);
  jinja::Value marked(const jinja::Value& value, const Omission& place, std::string_view field, bool in_arguments);
  jinja::Value add_part(std::string_view text, const Omission& place, bool must_show);

  std::span<const ChatMessage> messages_;
  std::string_view date_;
  size_t steps_;
  std::vector<Part> parts_;
  /// The keys of messages that hold no string, and so leave no mark.
  std::vector<Omission> unmarked_;
  jinja::Items values_;
  jinja::Entries variables_;
};

}  // namespace whelp
