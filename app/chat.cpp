#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <ranges>
#include <tuple>
#include <utility>

#include "chat_flags.h"
#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "generation_flags.h"
#include "system.h"
#include "text_printer.h"
#include "whelp/model.h"

namespace whelp::app {
namespace {

constexpr size_t kMostLineBytes = 1 << 22;

/// The messages so far, kept within the model's context.
class Conversation {
 public:
  /// The messages of `opening` stay for good. What would make every turn fail is refused now.
  Conversation(Model& model, GenerateOptions opening) : model_(model), opening_(std::move(opening)) {
    if (!model.info().can_chat) {
      throw InputError("the model has no chat template and no EOS token, so it cannot chat; use `whelp generate`");
    }
    std::ignore = model.encode(request("", 0));
  }

  /// It changes nothing if it refuses the question.
  GenerationStream ask(const std::string& question) {
    const size_t dropped = turns_to_drop(question);
    GenerationStream answer = model_.stream(request(question, dropped));
    if (dropped > 0) {
      print_notice(fmt::format("to stay within its context of {} tokens, the model forgets the oldest {}",
                               with_commas(model_.info().context),
                               dropped == 1 ? "turn" : fmt::format("{} turns", dropped)));
      turns_.erase(turns_.begin(), turns_.begin() + static_cast<ptrdiff_t>(dropped));
    }
    return answer;
  }

  void add_turn(std::string question, std::string answer) {
    turns_.push_back({std::move(question), std::move(answer)});
  }
  void clear() {
    turns_.clear();
    seed_ = fresh_seed();
  }

 private:
  struct Turn {
    std::string question;
    std::string answer;
  };

  [[nodiscard]] GenerateOptions request(const std::string& question, size_t dropped) const {
    GenerateOptions options = opening_;
    options.seed = opening_.seed.value_or(seed_);
    for (size_t i = dropped; i < turns_.size(); ++i) {
      options.messages.push_back({"user", turns_[i].question});
      options.messages.push_back({"assistant", turns_[i].answer});
    }
    options.messages.push_back({"user", question});
    return options;
  }

  /// Dropping a turn spoils the cache, so enough go at once to leave half of the context free.
  [[nodiscard]] size_t turns_to_drop(const std::string& question) const {
    const int64_t context = model_.info().context;
    const int64_t answer_room = std::min(opening_.max_tokens, context / 4);
    const auto tokens = [&](size_t dropped) -> int64_t {
      try {
        return std::ssize(model_.encode(request(question, dropped)));
      } catch (const ContextExceeded&) {
        return context + 1;
      }
    };
    if (!opening_.restart || tokens(0) + answer_room <= context) return 0;
    const auto counts = std::views::iota(size_t{0}, turns_.size());
    return std::ranges::partition_point(counts, [&](size_t dropped) { return tokens(dropped) > context / 2; }) -
           counts.begin();
  }

  Model& model_;
  GenerateOptions opening_;
  std::vector<Turn> turns_;
  /// One for all turns, so that --seed can repeat a whole conversation.
  uint64_t seed_ = fresh_seed();
};

/// Without its end. Nothing at the end of the input.
std::optional<std::string> read_line() {
  std::string line;
  for (int byte = std::getchar(); byte != '\n'; byte = std::getchar()) {
    if (byte == EOF) {
      if (std::ferror(stdin) != 0) throw Error("cannot read standard input");
      if (line.empty()) return std::nullopt;
      break;
    }
    if (line.size() == kMostLineBytes) {
      throw InputError(fmt::format("a message is a line of at most {} MiB", kMostLineBytes >> 20));
    }
    line += static_cast<char>(byte);
  }
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

/// Ctrl-C gives up the line that is being typed.
std::optional<std::string> read_typed_line() {
  for (;;) {
    forget_interrupt();
    std::clearerr(stdin);
    print_prompt("\n> ");
    if (wait_for_input()) break;
    print_line("\nCtrl-D or /exit leaves.");
  }
  std::optional<std::string> line = read_line();
  if (!line) print_line("");
  return line;
}

/// As "/help" does, and "/usr/bin is what?" does not.
bool looks_like_a_command(std::string_view line) {
  return line.starts_with('/') && std::ranges::all_of(line.substr(1), [](char c) { return c >= 'a' && c <= 'z'; });
}

/// Until it ends, or Ctrl-C ends it. Returns false if the reader has gone.
bool print_answer(GenerationStream& answer, TextPrinter& printer, bool json) {
  while (!interrupted()) {
    const std::optional<std::string> piece = answer.next();
    if (!piece) break;
    if (!json && !printer.print(*piece)) return false;
  }
  if (!json) return printer.end_text();
  const Generation& said = answer.so_far();
  return print_json({{"text", said.text},
                     {"ids", said.ids},
                     {"tokens_per_s", said.tokens_per_s},
                     {"prompt_tokens", said.prompt_tokens},
                     {"reused_tokens", said.reused_tokens},
                     {"seed", said.seed},
                     {"finish_reason", finish_reason(said.finish)}});
}

ExitStatus run_chat(const Arguments& arguments) {
  GenerateOptions opening = sampling_options(arguments);
  open_chat(opening, arguments);
  const bool json = arguments.on("json");
  TextPrinter printer;
  Model model(arguments.list("MODEL").front(), device_choice(arguments), model_options(arguments), printer.on_notice());
  Conversation conversation(model, std::move(opening));

  const bool typed = is_terminal(stdin);
  if (typed) {
    defer_ctrl_c();
    print_line("Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves.");
  }
  ExitStatus status = kDone;
  while (const std::optional<std::string> line = typed ? read_typed_line() : read_line()) {
    if (*line == "/exit") break;
    if (line->find_first_not_of(" \t") == std::string::npos) continue;
    if (*line == "/clear") {
      conversation.clear();
      print_notice("the chat starts again");
      continue;
    }
    try {
      if (looks_like_a_command(*line)) throw InputError("the commands are /clear and /exit");
      GenerationStream answer = conversation.ask(*line);
      if (!print_answer(answer, printer, json)) break;
      conversation.add_turn(*line, answer.so_far().text);
    } catch (const InputError& error) {
      print_error(error.message());
      if (!typed) status = kBadInput;  // a script does not see the message
    }
  }
  return status;
}

}  // namespace

Command chat_command() {
  return {.name = "chat",
          .summary = "Talk with a model in the terminal",
          .positionals = {{"MODEL", kModelHelp}},
          .flags = with_device_flags(with_model_flags(with_sampling_flags(with_chat_flags({})))),
          .examples = {"whelp chat HuggingFaceTB/SmolLM2-135M-Instruct",
                       R"(whelp chat run --system "Answer in verse." --json < questions.txt)"},
          .run = run_chat};
}

}  // namespace whelp::app
