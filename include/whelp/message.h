#pragma once

#include <string>
#include <string_view>

namespace whelp {

struct Message {
  /// "system", "user", "assistant", "tool", a common synonym, or any other that the model's chat template names.
  std::string role;
  std::string content;
  /// Empty, or a JSON object with the message's other keys, such as "tool_calls" or "reasoning_content".
  std::string extra_json;
};

/// Reads a message in JSON as training does: roles and their synonyms, text parts, tool calls. Throws InputError.
Message parse_message(std::string_view json);

}  // namespace whelp
