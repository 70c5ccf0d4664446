#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "whelp/model.h"

namespace whelp::app {
namespace {

GenerateOptions generate_options(const Arguments& arguments) {
  const int64_t seed = arguments.integer("seed").value_or(0);
  if (seed < 0) throw InputError(fmt::format("--seed takes a whole number from 0 up, not {}", seed));
  const GenerateOptions defaults;
  return {.prompt = arguments.text("prompt").value_or(""),
          .max_tokens = arguments.integer("max-tokens").value_or(defaults.max_tokens),
          .temperature = arguments.number("temperature").value_or(defaults.temperature),
          .top_k = arguments.integer("top-k").value_or(defaults.top_k),
          .top_p = arguments.number("top-p").value_or(defaults.top_p),
          .seed = static_cast<uint64_t>(seed),
          .stop = arguments.list("stop"),
          .chat = arguments.on("chat"),
          .system = arguments.text("system"),
          .split_special_tokens = arguments.on("split-special-tokens"),
          .state = arguments.text("state").value_or(""),
          .dense = arguments.on("dense"),
          .restart = !arguments.on("no-restart")};
}

ExitStatus run_generate(const Arguments& arguments) {
  const GenerateOptions options = generate_options(arguments);
  const bool json = arguments.on("json");
  bool streaming = false;
  std::vector<std::string> late_notices;  // they would land in the middle of the text
  Model model(arguments.list("MODEL").front(), device_choice(arguments), [&](std::string_view notice) {
    if (streaming) {
      late_notices.emplace_back(notice);
    } else {
      print_notice(notice);
    }
  });

  if (json) {
    const Generation result = model.generate(options);
    print_json({{"text", result.text}, {"ids", result.ids}, {"tokens_per_s", result.tokens_per_s}});
    return kDone;
  }
  // The prompt waits for the first token, so that a refusal prints nothing.
  const auto stream = [&](std::string_view text) {
    const bool echoes = !std::exchange(streaming, true) && !options.chat;
    return print_result((echoes ? options.prompt : "") + std::string(text));
  };
  model.generate(options, stream);
  stream("\n");
  for (const std::string& notice : late_notices) print_notice(notice);
  return kDone;
}

}  // namespace

Command generate_command() {
  const GenerateOptions defaults;
  return {.name = "generate",
          .summary = "Continue a prompt with a trained model",
          .positionals = {{"MODEL",
                           "A folder, such as the --out of a run, a name on the Hugging Face hub, or a packed file"}},
          .flags = with_device_flags({
              {"prompt", "TEXT", "The text to continue; by default a new line"},
              {"chat", "", "Answer the prompt as a user's message, through the model's chat template"},
              {"system", "TEXT", "With --chat, a system message"},
              {"split-special-tokens", "", "Keep text that spells a special token as text"},
              {"max-tokens", "N", fmt::format("The most tokens to draw [{}]", defaults.max_tokens)},
              {"temperature", "X",
               fmt::format("Higher is more varied; 0 takes the likeliest token [{}]", defaults.temperature)},
              {"top-k", "N", "Draw among this many of the likeliest tokens; 0 means all"},
              {"top-p", "X", "Draw among the fewest tokens whose probabilities add up to this [1]"},
              {"seed", "N", "The same seed gives the same text [0]"},
              {"stop", "TEXT", "End just before this text; may be given more than once"},
              {"state", "NAME", "f32, or int8 to pack the recurrent state [f32]", "BDH"},
              {"no-restart", "", "Keep the state past the context that the model was trained with", "BDH"},
              {"dense", "", "Read every neuron, and not only those that fire: slower, as a check", "BDH"},
          }),
          .examples = {R"(whelp generate run --prompt "ROMEO:" --max-tokens 300)",
                       R"(whelp generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt "Why is the sky blue?")"},
          .run = run_generate};
}

}  // namespace whelp::app
