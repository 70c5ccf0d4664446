#include "spelling.h"

#include <fmt/format.h>

#include <algorithm>

namespace whelp::app {
namespace {

std::string spell(const OptionMention& option) {
  using enum OptionMention::Form;
  const std::string flag = flag_name(option.name);
  if (option.form == name || option.form == on) return "--" + flag;
  // This one switch has its flag for turning it off.
  if (option.form == off) return flag == "restart" ? "--no-restart" : fmt::format("--{}=false", flag);
  return fmt::format("--{} {}", flag, option.value);
}

std::string spell(const CommandMention& command) {
  std::string words = command.path.empty() ? command.name : fmt::format("{} {}", command.name, command.path);
  for (const OptionMention& option : command.options) words += ' ' + spell(option);
  return fmt::format("`whelp {}`", words);
}

std::string spell(Term term) {
  switch (term) {
    case Term::data: return "DATA";
    case Term::data_sources: return "files, folders, or - for standard input";
    case Term::invocation: break;
  }
  return "command";
}

}  // namespace

std::string flag_name(std::string option) {
  std::ranges::replace(option, '_', '-');
  return option;
}

std::string spelled(const Phrase& message) {
  return message.spelled([](const auto& mention) { return spell(mention); });
}

}  // namespace whelp::app
