#include "spelling.h"

#include <fmt/format.h>

#include <string>

#include "conversions.h"

namespace whelp::python {
namespace {

std::string spell(const OptionMention& option) {
  using enum OptionMention::Form;
  switch (option.form) {
    case name: return fmt::format("`{}`", option.name);
    case on: return option.name + "=True";
    case off: return option.name + "=False";
    case text: return fmt::format("{}={:?}", option.name, option.value);
    case token: break;
  }
  return fmt::format("{}={}", option.name, option.value);
}

std::string spell(const CommandMention& command) {
  // Only the command line writes token files.
  if (command.name == "tokenize") return "`whelp tokenize`";
  if (command.name == "eval") return "Model.eval()";
  if (command.options.size() == 1 && command.options[0].name == "help")
    return fmt::format("help(whelp.{})", command.name);
  std::string arguments = command.path.empty() ? "" : fmt::format("{:?}", command.path);
  if (arguments.empty() && !command.options.empty()) arguments = "...";
  for (const OptionMention& option : command.options) arguments += ", " + spell(option);
  return fmt::format("whelp.{}({})", command.name, arguments);
}

std::string spell(Term term) {
  switch (term) {
    case Term::data: return "`data`";
    case Term::data_sources: return "a path, or an iterable of paths, texts, chats or rows";
    case Term::invocation: break;
  }
  return "call";
}

}  // namespace

nb::str spelled(const Phrase& message) {
  return to_str(message.spelled([](const auto& mention) { return spell(mention); }));
}

}  // namespace whelp::python
