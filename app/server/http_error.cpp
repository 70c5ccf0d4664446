#include "server/http_error.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "spelling.h"

namespace whelp::app {
namespace {

constexpr std::array<std::string_view, 8> kRequestKeys{"max_tokens", "temperature",        "top_k", "top_p",
                                                       "min_p",      "repetition_penalty", "seed",  "stop"};

std::string spell(const Mention& mention) {
  const auto* option = std::get_if<OptionMention>(&mention);
  if (option == nullptr || std::ranges::count(kRequestKeys, option->name) == 0) return spelled({mention, ""});
  if (option->form == OptionMention::Form::text) return fmt::format("{:?}: {:?}", option->name, option->value);
  return fmt::format("{:?}{}{}", option->name, option->value.empty() ? "" : ": ", option->value);
}

}  // namespace

std::string excerpt(std::string_view text) {
  constexpr size_t kMostBytes = 80;
  return fmt::format("{:?}{}", text.substr(0, kMostBytes), text.size() > kMostBytes ? "..." : "");
}

std::string spelled_for_client(const Phrase& message) { return message.spelled(spell); }

}  // namespace whelp::app
