#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "whelp/tokenizer.h"

namespace whelp::app {
namespace {

ExitStatus run_tokenize(const Arguments& arguments) {
  const TokenizeOptions options{.file = arguments.list("FILE").front(),
                                .split_special_tokens = arguments.on("split-special-tokens"),
                                .bare = arguments.on("bare"),
                                .out = arguments.path("out").value_or(""),
                                .force = arguments.on("force"),
                                .threads = device_choice(arguments).threads};
  const bool json = arguments.on("json");
  const Tokenized result = tokenize_file(arguments.list("MODEL").front(), options, print_notice);
  if (options.out.empty()) {
    // As a JSON value, the ids would take four times the memory.
    print_result(json ? fmt::format("{{\"ids\":[{}],\"tokens\":{}}}\n", fmt::join(result.ids, ","), result.tokens)
                      : fmt::format("{}\n", fmt::join(result.ids, " ")));
  } else if (json) {
    print_json({{"path", options.out.string()}, {"tokens", result.tokens}});
  } else {
    print_result(fmt::format("path    {}\ntokens  {}\n", options.out.string(), with_commas(result.tokens)));
  }
  return kDone;
}

}  // namespace

Command tokenize_command() {
  return {.name = "tokenize",
          .summary = "Turn a text into a model's token ids",
          .positionals = {{"MODEL", "A folder with a tokenizer, a GGUF file, or a name on the Hugging Face hub"},
                          {"FILE", "A text, whose bytes are taken as they are, or - for standard input"}},
          .flags = {{"split-special-tokens", "", "Keep text that spells a special token as text"},
                    {"bare", "", "Leave out the tokens that the tokenizer puts before and after a text"},
                    {"out", "PATH", "Write a token file, in llm.c's format, in place of printing the ids"},
                    {"force", "", "Replace a file that is already at --out"},
                    {"threads", "N", "CPU threads; 0 means all cores"}},
          .examples = {"whelp tokenize run prompt.txt --json",
                       "whelp tokenize openai-community/gpt2 corpus.txt --out corpus.bin"},
          .run = run_tokenize};
}

}  // namespace whelp::app
