#include "text/chat/format.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "text/chat/encoding.h"

namespace whelp {
namespace {

/// A chat that is split is rendered once for each answer, so its cost grows with the square of its length.
constexpr size_t kMaxSplitBytes = size_t{256} << 20;

bool has_role(const TokenRoles& roles, int32_t id) {
  return id == roles.begin || id == roles.padding || id == roles.unknown || std::ranges::count(roles.ends, id) > 0 ||
         std::ranges::count(roles.first, id) > 0;
}

/// Training can be given a template; a model that only runs takes its template from its folder.
enum class Use : uint8_t { kTraining, kGeneration };

[[noreturn]] void refuse_omission(const Omission& omission, std::span<const ChatMessage> messages, Use use) {
  std::string part = quote(omission.key);
  if (omission.message) {
    part =
        fmt::format("the {} of message {} ({})", part, *omission.message + 1, quote(messages[*omission.message].role));
  }
  refuse("the chat template leaves out {}, so the model would not {} it; remove it, or {} a template that shows it",
         part, use == Use::kTraining && omission.message && messages[*omission.message].is_answer() ? "learn" : "see",
         use == Use::kTraining ? phrase("give {} with", option("chat_template", Placeholder{"FILE"}))
                               : "save as the model's chat_template.jinja");
}

bool is_of_answer(const Omission& omission, std::span<const ChatMessage> messages) {
  return omission.message && messages[*omission.message].is_answer();
}

/// Earlier answers may lack their reasoning, as the template decides. Nothing else that matters may be lacking.
void check_context(const RenderedChat& chat, std::span<const ChatMessage> messages, Use use) {
  // Messages come first: that a call would be lost says more than that the tools would.
  for (const bool of_messages : {true, false}) {
    for (const Omission& omission : chat.omissions) {
      if (omission.is_minor || omission.message.has_value() != of_messages) continue;
      const bool is_earlier_answer = is_of_answer(omission, messages) && omission.message != messages.size() - 1;
      if (!is_earlier_answer || omission.key == "tool_calls") refuse_omission(omission, messages, use);
    }
  }
}

/// Null if the rendering has all that matters of the message.
const Omission* omission_from(const RenderedChat& chat, size_t message) {
  const auto found = std::ranges::find_if(
      chat.omissions, [&](const Omission& each) { return !each.is_minor && each.message == message; });
  return found == chat.omissions.end() ? nullptr : &*found;
}

void add_notice(ChatExamples& examples, std::string notice) {
  if (std::ranges::count(examples.notices, notice) == 0) examples.notices.push_back(std::move(notice));
}

}  // namespace

ChatFormat::ChatFormat(const Tokenizer& tokenizer, const ChatFormatOptions& options)
    : tokenizer_(tokenizer), template_(chat_template_of(tokenizer, options.chat_template)), date_(options.date) {
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (!tokenizer.is_special(id)) continue;
    if (has_role(tokenizer.roles(), id) || template_.writes(tokenizer.spelling(id))) {
      control_tokens_.push_back(id);
    } else if (options.special_tokens) {
      ordinary_tokens_.push_back(id);
    }
  }
}

void ChatFormat::check_roles(std::span<const ChatMessage> messages) const {
  constexpr std::array<std::string_view, 4> kRoles{"system", "user", "assistant", "tool"};
  for (size_t i = 0; i < messages.size(); ++i) {
    const std::string& role = messages[i].role;
    if (std::ranges::count(kRoles, role) > 0 || template_.names_role(role)) continue;
    refuse("message {} has the role {}, which the chat template does not know; use system, user, assistant or tool",
           i + 1, quote(role, 40));
  }
}

RenderedChat ChatFormat::prompt(std::span<const ChatMessage> messages, std::string_view variables_json) const {
  check_roles(messages);
  if (!messages.empty() && messages.back().is_answer() && messages.back().is_empty()) {
    messages = messages.first(messages.size() - 1);
  }
  const bool continues = !messages.empty() && messages.back().is_answer();
  if (continues && messages.back().calls_tools()) {
    refuse("the last message calls a tool, so there is nothing to continue; add the tool's result as a message");
  }
  RenderedChat chat = template_.render(messages, {.add_generation_prompt = !continues,
                                                  .variables_json = variables_json,
                                                  .date = date_,
                                                  .continue_final_message = continues});
  // Clients send a variable such as "enable_thinking" to any model.
  std::erase_if(chat.omissions, [](const Omission& each) { return !each.message && each.key != "tools"; });
  check_context(chat, messages, Use::kGeneration);
  return chat;
}

RenderedChat ChatFormat::labelled(std::span<const ChatMessage> messages, std::string_view variables_json) const {
  RenderedChat chat =
      template_.render(messages, {.find_answers = true, .variables_json = variables_json, .date = date_});
  check_context(chat, messages, Use::kTraining);
  return chat;
}

ChatExamples ChatFormat::examples(std::vector<ChatMessage> messages, std::string_view variables_json) const {
  check_roles(messages);
  ChatExamples examples;
  for (ChatMessage& message : messages) {
    if (message.is_labelled() && message.is_empty()) {
      message.learned = false;
      add_notice(examples, "an empty answer is masked");
    } else if (!message.is_answer() && message.learned == true) {
      add_notice(examples, "only the assistant's messages are learned, though another asks to be");
    }
  }
  if (std::ranges::none_of(messages, &ChatMessage::is_labelled)) return {};

  RenderedChat whole = labelled(messages, variables_json);
  for (const Omission& omission : whole.omissions) {
    if (!omission.is_minor) continue;
    add_notice(examples,
               fmt::format("the chat template leaves out {} {}",
                           omission.message ? "a tool call's or result's" : "some text of", quote(omission.key)));
  }
  if (std::ranges::all_of(whole.omissions, &Omission::is_minor)) {
    examples.chats.push_back(std::move(whole));
  } else {
    split(messages, variables_json, std::move(whole), examples);
  }
  std::erase_if(examples.chats, [](const RenderedChat& chat) { return chat.answers.empty(); });
  return examples;
}

/// From the last answer to the first, each joins the latest example that starts just as its own rendering does.
void ChatFormat::split(std::vector<ChatMessage>& messages, std::string_view variables_json, RenderedChat whole,
                       ChatExamples& examples) const {
  const auto answers = static_cast<size_t>(std::ranges::count_if(messages, &ChatMessage::is_answer));
  size_t bytes = whole.text.size();
  for (const ChatMessage& message : messages)
    bytes += message.extra_json.size() + (message.is_answer() ? message.content.size() : 0);
  if (answers * bytes > kMaxSplitBytes) {
    refuse(
        "the chat template drops parts of earlier answers, so each of {} needs an example of its own, which would "
        "take more than {} MiB; split the chat into shorter ones",
        answers, kMaxSplitBytes >> 20);
  }

  struct Example {
    size_t length;
    std::vector<size_t> answers;
  };
  std::vector<Example> planned{{messages.size(), {}}};
  RenderedChat current = std::move(whole);
  for (size_t i = messages.size(); i-- > 0;) {
    const Omission* lacking = omission_from(current, i);
    if (!messages[i].is_labelled() && lacking == nullptr) continue;
    RenderedChat own = labelled(std::span(messages).first(i + 1), variables_json);
    if (!messages[i].is_labelled()) {
      add_notice(examples, fmt::format("the chat template leaves out some {} of a masked answer", quote(lacking->key)));
      continue;
    }
    const size_t end = own.answers.empty() ? own.text.size() : own.answers.back().end;
    if (lacking != nullptr || !current.text.starts_with(std::string_view(own.text).substr(0, end))) {
      planned.push_back({i + 1, {}});
      current = std::move(own);
    }
    planned.back().answers.push_back(i);
  }

  if (planned.front().answers.empty())
    add_notice(examples, "the 'messages' after the last labelled answer teach nothing, and are left out");
  for (const auto& [length, learned] : std::views::reverse(planned)) {
    if (learned.empty()) continue;
    for (ChatMessage& message : messages) message.learned = false;
    for (const size_t answer : learned) messages[answer].learned = true;
    examples.chats.push_back(labelled(std::span(messages).first(length), variables_json));
  }
}

Encoding ChatFormat::encode(const RenderedChat& chat) const {
  return encode_rendered(chat, tokenizer_, ordinary_tokens_);
}

bool ChatFormat::is_rendered(std::string_view text) const {
  return std::ranges::any_of(control_tokens_, [&](int32_t id) { return text.starts_with(tokenizer_.spelling(id)); });
}

}  // namespace whelp
