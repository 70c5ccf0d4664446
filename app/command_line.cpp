#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iterator>

#include "commands.h"
#include "console.h"
#include "whelp/error.h"

namespace whelp::app {
namespace {

void add_command(CLI::App& program, const Command& command) {
  CLI::App* parser = program.add_subcommand(command.name, command.summary)->group("Commands");
  for (const Positional& positional : command.positionals) {
    CLI::Option* option =
        parser->add_option(positional.name)->description(positional.help)->required(positional.required);
    if (positional.repeatable) option->expected(1, -1)->allow_extra_args()->take_all();
  }
  parser->get_help_ptr()->group("Options");
  parser->add_flag("--json")->description("Print the result as one JSON object")->take_all();
  for (const Flag& flag : command.flags) {
    const std::string name = "--" + flag.name;
    CLI::Option* option =
        flag.placeholder.empty() ? parser->add_flag(name) : parser->add_option(name)->type_name(flag.placeholder);
    option->description(flag.help)->group(flag.group)->take_all();
  }
  if (!command.examples.empty()) parser->footer(fmt::format("Examples:\n  {}", fmt::join(command.examples, "\n  ")));
}

bool takes_value(const std::vector<Command>& commands, std::string_view name) {
  return std::ranges::any_of(commands, [&](const Command& command) {
    return std::ranges::any_of(command.flags,
                               [&](const Flag& flag) { return flag.name == name && !flag.placeholder.empty(); });
  });
}

/// CLI11 would take a path such as "[2024]" for a list, and drop its brackets.
std::string as_positional(const std::string& word) {
  return word.starts_with('[') && word.ends_with(']') ? "./" + word : word;
}

/// Spells each flag's name with dashes, and gives its value, which stays as typed, a word of its own.
std::vector<std::string> normalize(const std::vector<Command>& commands, const std::vector<std::string>& words) {
  std::vector<std::string> result;
  auto word = words.begin();
  for (; word != words.end() && *word != "--"; ++word) {
    if (!word->starts_with("--")) {
      result.push_back(as_positional(*word));
      continue;
    }
    const size_t equals = std::min(word->find('='), word->size());
    std::string name = word->substr(0, equals);
    std::ranges::replace(name, '_', '-');
    if (!takes_value(commands, name.substr(2))) {
      result.push_back(name + word->substr(equals));
    } else if (equals < word->size()) {
      result.insert(result.end(), {name, word->substr(equals + 1)});
    } else {
      result.push_back(name);
      if (word + 1 != words.end()) result.push_back(*++word);
    }
  }
  std::transform(word, words.end(), std::back_inserter(result), as_positional);
  return result;
}

Arguments arguments_of(const CLI::App& parser) {
  std::map<std::string, std::vector<std::string>> values;
  for (const CLI::Option* option : parser.get_options()) values[option->get_single_name()] = option->results();
  return Arguments(std::move(values));
}

}  // namespace

ExitStatus run_command_line(const std::vector<Command>& commands, const std::vector<std::string>& words) {
  CLI::App program("Trains and runs small language models.", "whelp");
  program.set_help_flag("-h,--help", "Print this help");
  program.set_version_flag("--version", "whelp " WHELP_VERSION, "Print the version");
  program.require_subcommand(0, 1);
  program.footer("`whelp COMMAND --help` lists a command's options.");
  const auto formatter = program.get_formatter();
  formatter->column_width(32);
  formatter->right_column_width(86);
  formatter->enable_footer_formatting(false);
  formatter->label("SUBCOMMAND", "COMMAND");
  formatter->label("POSITIONALS", "Arguments");
  program.get_help_ptr()->group("Options");
  program.get_version_ptr()->group("Options");
  program.option_defaults()->group("Options");
  for (const Command& command : commands) add_command(program, command);

  std::vector<std::string> reversed = normalize(commands, words);
  std::ranges::reverse(reversed);
  try {
    program.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    print_result(program.help());
    return kDone;
  } catch (const CLI::CallForVersion& version) {
    print_result(fmt::format("{}\n", version.what()));
    return kDone;
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> named = program.get_subcommands();
    throw InputError(
        fmt::format("{}; see `whelp {}--help`", error.what(), named.empty() ? "" : named[0]->get_name() + " "));
  }

  for (const Command& command : commands) {
    if (program.got_subcommand(command.name)) return command.run(arguments_of(*program.get_subcommand(command.name)));
  }
  print_line(program.help());
  return kBadInput;
}

}  // namespace whelp::app
