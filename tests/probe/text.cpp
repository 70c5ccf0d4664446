// Lets the Python tests reach chat templates and the hub.
//
//   whelp_text_probe chat      reads requests as JSON Lines, and answers each with one
//   whelp_text_probe hub MODEL all|tokenizer [BYTES]      prints the folder; it cancels after that many bytes

#include <fmt/format.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <span>

#include "hub/hub.h"
#include "text/chat/template.h"

namespace whelp {
namespace {

using Json = nlohmann::ordered_json;

Json texts_of(const std::string& text, std::span<const ByteRange> ranges) {
  Json texts = Json::array();
  for (const auto [begin, end] : ranges) texts.push_back(text.substr(begin, end - begin));
  return texts;
}

Json render(const Json& request) {
  ChatTokens tokens{.ends = request.at("ends")};
  for (const auto& [name, text] : request.at("tokens").items()) tokens.named.emplace_back(name, text);
  const Json& jinja = request.at("template");
  const ChatTemplate chat_template(jinja.is_null() ? std::string(default_chat_template()) : jinja.get<std::string>(),
                                   "'probe'", tokens);

  std::vector<ChatMessage> messages;
  for (Json message : request.at("messages")) {
    ChatMessage& added = messages.emplace_back(message.at("role"));
    message.erase("role");
    if (message.at("content").is_string()) {
      added.content = message.at("content");
      message.erase("content");
    }
    if (!message.empty()) added.extra_json = message.dump();
  }
  const std::string variables = request.at("variables").empty() ? "" : request.at("variables").dump();
  const RenderedChat chat = chat_template.render(messages, {request.at("prompt"), request.at("answers"), variables});
  return {{"text", chat.text},
          {"literal", texts_of(chat.text, chat.literal)},
          {"answers", texts_of(chat.text, chat.answers)}};
}

void chat() {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << render(Json::parse(line)) << '\n';
    } catch (const InputError& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
}

void hub(std::span<const std::string> args) {
  HubSettings settings = HubSettings::from_environment();
  settings.first_pause = std::chrono::milliseconds(1);
  int64_t bytes = 0;
  const HubCallbacks callbacks{[](std::string_view notice) { std::cerr << notice << '\n'; },
                               [&](const DownloadProgress& progress) {
                                 bytes = progress.bytes;
                                 if (bytes == progress.total_bytes)
                                   std::cerr << fmt::format("got {}: {} bytes\n", progress.file, bytes);
                               },
                               [&] { return args.size() > 2 && bytes >= std::stoll(args[2]); }};
  std::cout << locate_model(args[0], args[1] == "all" ? ModelFiles::all : ModelFiles::tokenizer, callbacks, settings)
                   .string();
}

}  // namespace
}  // namespace whelp

int main(int count, char** words) try {
  const std::vector<std::string> args(words + 1, words + count);
  if (args.size() >= 3 && args[0] == "hub") {
    whelp::hub(std::span(args).subspan(1));
  } else {
    whelp::chat();
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return dynamic_cast<const whelp::InputError*>(&error) != nullptr ? 2 : 1;
}
