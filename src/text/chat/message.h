#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Messages and tools as data sets and clients write them, brought into the one form that templates expect. In their
// JSON, a key whose value is null is absent.

namespace whelp {

struct ChatMessage {
  std::string role;
  std::string content;
  /// Empty, or a JSON object with the message's other keys, such as "tool_calls". A "content" in it, which may be null
  /// or a list, replaces the one above.
  std::string extra_json;
  /// What its "train", "masked" or "weight" says, if it has one. An answer with false is masked.
  std::optional<bool> learned;

  [[nodiscard]] bool is_answer() const { return role == "assistant"; }
  [[nodiscard]] bool is_empty() const { return content.empty() && extra_json.empty(); }
  [[nodiscard]] bool calls_tools() const;
  [[nodiscard]] bool is_labelled() const { return is_answer() && learned.value_or(true); }
};

/// "system", "user", "assistant" or "tool" for these and their synonyms, in any letter case; else the name as it is.
std::string usual_role(std::string_view name);

/// From an object with "role" and "content", or ShareGPT's "from" and "value".
ChatMessage read_message(std::string_view json);
/// From a list of such objects, or a string that holds one. `key` names the list in a refusal.
std::vector<ChatMessage> read_messages(std::string_view json, std::string_view key);

/// What a row gives the template besides its messages. Each is JSON, perhaps inside a string, or is empty.
struct RowVariables {
  std::string tools;
  /// A tool that is a bare function gets OpenAI's wrapping.
  bool wrap_functions = false;
  std::string chat_template_kwargs;
};
/// For ChatOptions::variables_json.
std::string read_variables(const RowVariables& given);

}  // namespace whelp
