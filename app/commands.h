#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

// Commands describe themselves with these types, so that only command_line.cpp has to compile the parser.

namespace whelp::app {

enum ExitStatus : uint8_t { kDone = 0, kFailed = 1, kBadInput = 2, kInterrupted = 130 };

struct Flag {
  /// Without the dashes in front, as in "batch-size".
  std::string name;
  /// What --help calls its value, as in "N". Empty for a switch, which takes none.
  std::string placeholder;
  std::string help;
  /// Its heading in --help.
  std::string group = "Options";
};

struct Positional {
  /// In capitals, as in "MODEL".
  std::string name;
  std::string help;
  bool required = true;
  bool repeatable = false;
};

/// Of the commands that run a model.
constexpr const char* kModelHelp =
    "A folder, such as the --out of a run, a GGUF or packed file, or a name on the Hugging Face hub";

constexpr const char* kDataHelp =
    "Files of text, rows or tokens, folders, hf://datasets/org/name, or - for standard input";

/// The heading of the flags that are for a model with a state, such as BDH.
constexpr const char* kRecurrentGroup = "Recurrent models";

/// What was typed, by the names of flags and positionals. Of a repeated flag, list() gives every value and the others
/// the last. They refuse a value of another type by name.
class Arguments {
 public:
  explicit Arguments(std::map<std::string, std::vector<std::string>> values) : values_(std::move(values)) {}

  [[nodiscard]] std::vector<std::string> list(const std::string& name) const;
  [[nodiscard]] std::optional<std::string> text(const std::string& name) const;
  [[nodiscard]] std::optional<int64_t> integer(const std::string& name) const;
  [[nodiscard]] std::optional<int64_t> integer(const std::string& name, int64_t least, int64_t most) const;
  /// Never NaN or infinite.
  [[nodiscard]] std::optional<double> number(const std::string& name) const;
  /// Refuses what a shell variable that is not set would leave: an empty text, or the next flag.
  [[nodiscard]] std::optional<std::string> path(const std::string& name) const;
  /// A switch was given, and not as --name=false.
  [[nodiscard]] bool on(const std::string& name) const;

 private:
  std::map<std::string, std::vector<std::string>> values_;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Positional> positionals;
  /// Every command has the switch "json" too.
  std::vector<Flag> flags;
  std::vector<std::string> examples;
  /// Failures are thrown: an InputError becomes kBadInput, and any other kFailed.
  ExitStatus (*run)(const Arguments& arguments) = nullptr;
};

Command train_command();
Command data_command();
Command generate_command();
Command chat_command();
Command serve_command();
Command eval_command();
Command tokenize_command();
Command export_command();
Command bench_command();
Command devices_command();

/// Runs the command that the words after the program's name ask for, or prints the help or the version.
ExitStatus run_command_line(const std::vector<Command>& commands, const std::vector<std::string>& words);

}  // namespace whelp::app
