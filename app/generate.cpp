#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "chat_flags.h"
#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "generation_flags.h"
#include "text_printer.h"
#include "whelp/model.h"

namespace whelp::app {
namespace {

/// One for each --prompt, and at least one.
std::vector<GenerateOptions> requests_of(const Arguments& arguments) {
  GenerateOptions common = sampling_options(arguments);
  common.split_special_tokens = arguments.on("split-special-tokens");
  const bool chat = arguments.on("chat");
  for (const Flag& flag : with_chat_flags({})) {
    if (!chat && arguments.text(flag.name)) throw InputError(fmt::format("--{} is for a chat; add --chat", flag.name));
  }
  open_chat(common, arguments);

  std::vector<std::string> prompts = arguments.list("prompt");
  if (prompts.empty()) prompts.emplace_back();
  std::vector<GenerateOptions> requests;
  for (std::string& prompt : prompts) {
    GenerateOptions& request = requests.emplace_back(common);
    if (!chat) {
      request.prompt = std::move(prompt);
    } else if (prompt.empty()) {
      throw InputError("--chat needs a message; give it with --prompt");
    } else {
      request.messages.push_back({"user", std::move(prompt)});
    }
  }
  return requests;
}

/// They all decode at once, in whatever order they are read.
std::vector<GenerationStream> start_all(Model& model, const std::vector<GenerateOptions>& requests) {
  std::vector<GenerationStream> streams;
  streams.reserve(requests.size());
  for (const GenerateOptions& request : requests) {
    try {
      streams.push_back(model.stream(request));
    } catch (const InputError& error) {
      if (requests.size() == 1) throw;
      throw InputError(fmt::format("--prompt {} of {}: ", streams.size() + 1, requests.size()) + error.message());
    }
  }
  return streams;
}

void print_as_json(std::vector<GenerationStream>& streams) {
  nlohmann::ordered_json results;
  for (GenerationStream& stream : streams) {
    while (stream.next()) {
    }
    const Generation& result = stream.so_far();
    results.push_back(
        {{"text", result.text}, {"ids", result.ids}, {"tokens_per_s", result.tokens_per_s}, {"seed", result.seed}});
  }
  print_json(streams.size() == 1 ? results.front() : nlohmann::ordered_json{{"results", results}});
}

/// The lead waits for the first token, so that a failure prints nothing. Returns false if the reader has gone.
bool print_text(TextPrinter& printer, std::string lead, GenerationStream& stream) {
  while (const std::optional<std::string> piece = stream.next()) {
    if (!stream.so_far().ids.empty() && !printer.print(std::exchange(lead, "") + *piece)) return false;
  }
  return printer.print(lead) && printer.end_text();
}

ExitStatus run_generate(const Arguments& arguments) {
  const std::vector<GenerateOptions> requests = requests_of(arguments);
  const bool json = arguments.on("json");
  ModelOptions options = model_options(arguments);
  options.batch_size = std::min<int64_t>(std::ssize(requests), ModelOptions::kMostSequences);
  TextPrinter printer;
  Model model(arguments.list("MODEL").front(), device_choice(arguments), options, printer.on_notice());
  if (arguments.on("chat") && !model.info().can_chat) {
    throw InputError("the model has no chat template and no EOS token, so it cannot chat; leave --chat out");
  }

  std::vector<GenerationStream> streams = start_all(model, requests);
  if (json) {
    print_as_json(streams);
    return kDone;
  }
  for (size_t i = 0; i < streams.size(); ++i) {
    const std::string heading =
        streams.size() == 1 ? "" : fmt::format("{}==> {} of {} <==\n", i == 0 ? "" : "\n", i + 1, streams.size());
    if (!print_text(printer, heading + requests[i].prompt, streams[i])) break;
  }
  return kDone;
}

}  // namespace

Command generate_command() {
  return {.name = "generate",
          .summary = "Continue a prompt with a trained model",
          .positionals = {{"MODEL", kModelHelp}},
          .flags = with_device_flags(with_model_flags(with_sampling_flags(with_chat_flags({
              {"prompt", "TEXT", "The text to continue; by default a new line. Several decode in one batch"},
              {"chat", "", "Answer the prompt as a user's message, through the model's chat template"},
              {"split-special-tokens", "", "Keep text that spells a special token as text"},
          })))),
          .examples = {R"(whelp generate run --prompt "ROMEO:" --max-tokens 300)",
                       R"(whelp generate run --prompt "ROMEO:" --prompt "JULIET:" --quant int8 --json)",
                       R"(whelp generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt "Why is the sky blue?")"},
          .run = run_generate};
}

}  // namespace whelp::app
