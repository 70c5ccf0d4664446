#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "whelp/model.h"

namespace whelp::app {
namespace {

ExitStatus run_eval(const Arguments& arguments) {
  const std::vector<std::string> data = arguments.list("DATA");
  const EvalOptions options{.data = {data.begin(), data.end()},
                            .text = {arguments.text("encoding").value_or(""), arguments.on("raw")},
                            .context = arguments.integer("context").value_or(0),
                            .batch_size = arguments.integer("batch-size").value_or(0),
                            .state = arguments.text("state").value_or(""),
                            .chunk = arguments.integer("chunk").value_or(0),
                            .format = arguments.text("format").value_or("auto"),
                            .split_special_tokens = arguments.on("split-special-tokens"),
                            .columns = arguments.text("columns").value_or(""),
                            .system = arguments.text("system").value_or(""),
                            .chat_template = arguments.path("chat-template").value_or("")};
  const bool json = arguments.on("json");
  Model model(arguments.list("MODEL").front(), device_choice(arguments),
              {.quant = arguments.text("quant").value_or("")}, print_notice);
  const Evaluation result = model.eval(options);
  if (json) {
    nlohmann::ordered_json report{
        {"loss", result.loss}, {"tokens", result.tokens}, {"bits_per_byte", result.bits_per_byte}};
    if (result.state_bytes > 0) report["state_bytes"] = result.state_bytes;
    print_json(report);
  } else {
    print_result(fmt::format("loss           {:.4f}\ntokens         {}\nbits per byte  {:.4f}\n", result.loss,
                             with_commas(result.tokens), result.bits_per_byte));
    if (result.state_bytes > 0) print_result(fmt::format("state bytes    {}\n", with_commas(result.state_bytes)));
  }
  return kDone;
}

}  // namespace

Command eval_command() {
  return {.name = "eval",
          .summary = "Score a text with a trained model",
          .positionals = {{"MODEL", kModelHelp}, {.name = "DATA", .help = kDataHelp, .repeatable = true}},
          .flags = with_device_flags({
              {"context", "N",
               "Tokens in each window; by default the model's context, up to 2048 or what 99% of the rows need"},
              {"batch-size", "N", "Windows that are scored at once; by default a number that fits"},
              {"quant", "FORMAT", "int8: round the matrices to 8 bits as they are loaded"},
              {"encoding", "NAME", "Of the files: utf-8, utf-16le, utf-16be, windows-1252 or latin-1"},
              {"format", "NAME",
               "Of the files: text, json, csv, tsv, quoted, unquoted, parquet or tokens; by default their names tell"},
              {"split-special-tokens", "", "Keep text that spells a special token as text"},
              {"columns", "PAIRS", "Which columns of the rows to read, as in prompt=question,completion=answer"},
              {"system", "TEXT", "A system message for each row that has none"},
              {"chat-template", "FILE", "A Jinja file in place of the model's template; none leaves prompts bare"},
              {"raw", "", "Keep byte-order marks and line ends as they are"},
              {"state", "NAME", "f32 or int8: score each window in chunks, carrying a state of this form", "BDH"},
              {"chunk", "N", "With --state, the tokens in each chunk [64]", "BDH"},
          }),
          .examples = {"whelp eval run held-out.txt --json"},
          .run = run_eval};
}

}  // namespace whelp::app
