#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "setting_flags.h"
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
                            .chat_template = arguments.path("chat-template").value_or(""),
                            .against = arguments.path("against").value_or("")};
  const bool json = arguments.on("json");
  Model model(arguments.list("MODEL").front(), device_choice(arguments),
              {.quant = arguments.text("quant").value_or("")}, print_notice);
  const Evaluation result = model.eval(options);
  if (json) {
    nlohmann::ordered_json report{{"loss", result.loss},
                                  {"perplexity", result.perplexity()},
                                  {"tokens", result.tokens},
                                  {"bits_per_byte", result.bits_per_byte}};
    if (result.state_bytes > 0) report["state_bytes"] = result.state_bytes;
    if (const auto& apart = result.divergence) {
      report.update({{"kl_divergence", apart->kl},
                     {"kl_stderr", apart->kl_stderr},
                     {"top_agreement", apart->top_agreement},
                     {"reference_loss", apart->reference_loss}});
    }
    print_json(report);
  } else {
    print_result(fmt::format("loss           {:.4f}\nperplexity     {:.2f}\ntokens         {}\nbits per byte  {:.4f}\n",
                             result.loss, result.perplexity(), with_commas(result.tokens), result.bits_per_byte));
    if (result.state_bytes > 0) print_result(fmt::format("state bytes    {}\n", with_commas(result.state_bytes)));
    if (const auto& apart = result.divergence) {
      print_result(fmt::format("KL divergence  {:.5f} ± {:.5f}\nsame top token {:.2f}%\nreference loss {:.4f}\n",
                               apart->kl, apart->kl_stderr, 100 * apart->top_agreement, apart->reference_loss));
    }
  }
  return kDone;
}

}  // namespace

Command eval_command() {
  std::vector<Flag> flags{
      {"context", "N",
       "Tokens in each window; by default the model's context, up to 2048 or what 99% of the rows need"},
      {"against", "MODEL", "Also give the KL divergence from this model, and how often their top tokens agree"},
      {"batch-size", "N", "Windows that are evaluated at once; by default a number that fits"},
      {"quant", "FORMAT", "Quantize the matrices as they are loaded: int8, or blocks such as q4_k_m"},
      {"state", "NAME", "f32 or int8: score each window in chunks, carrying a state of this form", kRecurrentGroup},
      {"chunk", "N", "With --state, the tokens in each chunk [64]", kRecurrentGroup}};
  const std::vector<SettingInfo> reading =
      settings_named({"format", "encoding", "raw", "split_special_tokens", "columns", "system", "chat_template"});
  return {.name = "eval",
          .summary = "Score a text with a trained model: its loss and perplexity",
          .positionals = {{"MODEL", kModelHelp}, {.name = "DATA", .help = kDataHelp, .repeatable = true}},
          .flags = with_device_flags(with_setting_flags(std::move(flags), reading)),
          .examples = {"whelp eval run held-out.txt --json", "whelp eval model.gguf held-out.txt --against run"},
          .run = run_eval};
}

}  // namespace whelp::app
